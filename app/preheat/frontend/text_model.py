"""Reads what a Hugging Face folder says about text: its tokenizer, chat template and generation defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError
from tokenizers import AddedToken, Tokenizer

from preheat.chat import Conversation, Sampling, check_tokens
from preheat.errors import StartupError
from preheat.frontend.prompt_codec import PromptCodec
from preheat.identity import Namespace
from preheat.text.template import ChatTemplate
from preheat.text.tokenizer import ChatTokenizer
from preheat.text.vocabulary import Vocabulary
from preheat.utils.hub import read_json

TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.*",
)


@dataclass
class TextModel(PromptCodec):
    tokenizer: ChatTokenizer
    end_tokens: frozenset[int]
    defaults: Sampling
    vocabulary: int
    """The tokens that both the model and the tokenizer have. Either may be padded."""

    def __post_init__(self) -> None:
        self.template = self.tokenizer.template.source if self.tokenizer.template else ""

    @cached_property
    def byte_vocabulary(self) -> Vocabulary:
        return Vocabulary(self.tokenizer, self.end_tokens)

    def prompt(self, conversation: Conversation) -> list[int]:
        return list(self.tokenizer.encode(self.tokenizer.render(conversation)))

    def boundaries(self, tokens: Sequence[int]) -> list[int]:
        """Where each message ends: after its end token, and any line break before the next special token."""
        ends = (np.flatnonzero(np.isin(tokens, list(self.end_tokens))) + 1).tolist()
        added = self.tokenizer.added
        return [at + (at + 1 < len(tokens) and tokens[at] not in added and tokens[at + 1] in added) for at in ends]

    def render(self, conversation: Conversation) -> str:
        return self.tokenizer.render(conversation)

    def spelled(self, rendered: str) -> str:
        return self.tokenizer.spelled(rendered)

    def encode(self, rendered: str, namespace: Namespace) -> Sequence[int]:
        return self._known(self.tokenizer.encode(rendered))

    def encode_raw(self, text: str, namespace: Namespace) -> Sequence[int]:
        return self._known(self.tokenizer.encode_raw(text))

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, special=True)

    def token_of(self, spelling: str) -> int | None:
        token = self.tokenizer.token_id(spelling)
        return token if token is not None and token < self.vocabulary else None

    def _known(self, tokens: Sequence[int]) -> Sequence[int]:
        if self.tokenizer.size > self.vocabulary:
            check_tokens(tokens, self.vocabulary, "messages")
        return tokens


class _Generation(BaseModel):
    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = None
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)


def read_text_model(folder: Path, vocabulary: int) -> TextModel:
    config = read_json(folder / "special_tokens_map.json", required=False)
    config |= read_json(folder / "tokenizer_config.json", required=False)
    spellings = {
        key: spelling
        for key, value in config.items()
        if key.endswith("_token") and isinstance(spelling := _spelling(value), str)
    }
    source = _template_source(folder, config)
    template = ChatTemplate(source, spellings) if source else None
    try:
        tokenizer = ChatTokenizer(_read_tokenizer(folder, config, spellings), template)
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {folder / 'tokenizer.json'}: {error}") from error

    path = folder / "generation_config.json"
    path = path if path.exists() else folder / "config.json"
    try:
        generation = _Generation.model_validate(read_json(path))
    except ValidationError as error:
        problem = error.errors()[0]
        raise StartupError(f"In {path.name}, {problem['loc'][0]}: {problem['msg']}.") from None
    ends = generation.eos_token_id if isinstance(generation.eos_token_id, list) else [generation.eos_token_id]
    own_end = tokenizer.token_id(spellings.get("eos_token", ""))
    defaults = generation.model_dump(exclude={"eos_token_id", "do_sample"})
    if generation.do_sample is False:
        defaults["temperature"] = 0.0
    end_tokens = frozenset(token for token in [*ends, own_end] if token is not None)
    return TextModel(tokenizer, end_tokens, Sampling(**defaults), min(vocabulary, tokenizer.size))


def _spelling(token: object) -> object:
    return token.get("content") if isinstance(token, dict) else token


def _read_tokenizer(folder: Path, config: Mapping[str, Any], spellings: Mapping[str, str]) -> Tokenizer:
    """transformers also adds the tokens that only tokenizer_config.json lists, and so must we."""
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json")
    known = {token.content for token in tokenizer.compile().added_tokens.values()}
    flags = ("single_word", "lstrip", "rstrip", "normalized", "special")
    for _, entry in sorted((int(id_), entry) for id_, entry in config.get("added_tokens_decoder", {}).items()):
        if entry["content"] not in known:
            known.add(entry["content"])
            tokenizer.add_tokens([AddedToken(entry["content"], **{f: entry[f] for f in flags if f in entry})])
    tokenizer.add_special_tokens([spelling for spelling in spellings.values() if spelling and spelling not in known])
    return tokenizer


def _template_source(folder: Path, config: Mapping[str, Any]) -> str | None:
    if (folder / "chat_template.jinja").exists():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
    source = config.get("chat_template") or read_json(folder / "chat_template.json", required=False).get(
        "chat_template"
    )
    if isinstance(source, list):
        source = next((entry["template"] for entry in source if entry["name"] == "default"), None)
    return source if isinstance(source, str) else None
