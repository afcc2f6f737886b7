"""Reads what a Hugging Face folder says about text: its tokenizer, chat template and generation defaults."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, Field, ValidationError
from tokenizers import AddedToken, Tokenizer

from preheat.chat import Conversation, Sampling
from preheat.errors import StartupError
from preheat.frontend.prompt_codec import PromptCodec, checked_array
from preheat.identity import Namespace
from preheat.text.infill import find_infill_format
from preheat.text.template import ChatTemplate
from preheat.text.token_memory import TokenMemory
from preheat.text.tokenizer import ChatTokenizer
from preheat.text.vocabulary import Vocabulary
from preheat.utils.hub import read_json
from preheat.utils.tokens import common_prefix

TEXT_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
)
"""These patterns match every file that `read_text_model` may read, so no other needs to be downloaded for it."""

_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass
class TextModel(PromptCodec):
    """The codec of a Hugging Face model, which runs in this process. It also says how replies are sampled and end."""

    tokenizer: ChatTokenizer
    end_tokens: frozenset[int]
    """Each of these tokens ends a message."""
    defaults: Sampling
    """The model's authors chose these values for what a request leaves out."""
    vocabulary: int
    """The number of tokens that both the model and the tokenizer have. Either may be padded."""
    response_template: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        self.template = self.tokenizer.template.source if self.tokenizer.template else ""
        self.token_memory = TokenMemory(self.tokenizer)
        self.infill_format = find_infill_format(self.token_of)

    @cached_property
    def byte_vocabulary(self) -> Vocabulary:
        """Gives each token's bytes, for grammars and logprobs. It is slow to build, so that waits for its first use."""
        return Vocabulary(self.tokenizer, self.end_tokens)

    def prompt(self, conversation: Conversation) -> list[int]:
        """Renders and tokenizes a conversation in one step."""
        return list(self.tokenizer.encode(self.tokenizer.render(conversation)))

    def boundaries(self, tokens: Sequence[int]) -> list[int]:
        """Returns the position at which each message of a prompt ends.

        That is after its end token, and after any line break that stands between that and the next special token.
        """
        added = self.tokenizer.added
        after_end_tokens = np.flatnonzero(np.isin(tokens, list(self.end_tokens))) + 1
        boundaries = []
        for position in after_end_tokens.tolist():
            has_line_break = (
                position + 1 < len(tokens) and tokens[position] not in added and tokens[position + 1] in added
            )
            boundaries.append(position + 1 if has_line_break else position)
        return boundaries

    def render(self, conversation: Conversation) -> str:
        return self.tokenizer.render(conversation)

    def spelled(self, rendered: str) -> str:
        return self.tokenizer.spelled(rendered)

    def encode(self, rendered: str, namespace: Namespace) -> Sequence[int]:
        return self._checked(self.token_memory.encode(rendered, namespace))

    def encode_uncached(self, rendered: str, namespace: Namespace) -> Sequence[int]:
        return self._checked(self.token_memory.encode(rendered, namespace, remember=False))

    def tokens_before(self, offset: int, rendered: str, tokens: Sequence[int], namespace: Namespace) -> int:
        """Counts back from the prompt's end where that is nearer, as it is for most of an agent's breakpoints."""
        start = self.tokenizer.segment_start(rendered, offset)
        if 2 * start < len(rendered):
            return super().tokens_before(offset, rendered, tokens, namespace)
        earlier = len(tokens) - len(self.encode_uncached(rendered[start:], namespace))
        return earlier + common_prefix(self.encode_uncached(rendered[start:offset], namespace), tokens[earlier:])

    def encode_raw(self, text: str, namespace: Namespace) -> Sequence[int]:
        return self._checked(self.tokenizer.encode_raw(text))

    def encode_text(self, text: str) -> Sequence[int]:
        return self._checked(self.tokenizer.encode(text))

    def decode(self, tokens: Sequence[int]) -> str:
        return self.tokenizer.decode(tokens, special=True)

    def token_of(self, spelling: str) -> int | None:
        token = self.tokenizer.token_id(spelling)
        return token if token is not None and token < self.vocabulary else None

    def _checked(self, tokens: Sequence[int]) -> Sequence[int]:
        """Returns the tokens, or refuses the request if the tokenizer has made one that the model lacks."""
        if self.tokenizer.size > self.vocabulary:
            return checked_array(tokens, self.vocabulary, "messages")
        return tokens


class _GenerationConfig(BaseModel):
    """The fields of generation_config.json that preheat follows."""

    eos_token_id: int | list[int] | None = None
    do_sample: bool | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: float | None = Field(None, ge=0, le=1)
    top_k: int | None = None
    min_p: float | None = Field(None, ge=0, le=1)
    repetition_penalty: float | None = Field(None, gt=0)


def read_text_model(folder: Path, vocabulary: int = 2**32) -> TextModel:
    """Reads a model's text files, or raises a `StartupError`.

    `vocabulary` is the number of tokens in its weights. Where that is not known, every token id is allowed.
    """
    tokenizer_config = read_json(folder / "special_tokens_map.json", required=False)
    tokenizer_config |= read_json(folder / "tokenizer_config.json", required=False)
    spellings = _special_spellings(tokenizer_config)
    sources = _read_template_sources(folder, tokenizer_config)
    default_source = sources.get("default") or sources.get("tool_use")
    template = ChatTemplate(default_source, spellings, sources.get("tool_use")) if default_source else None
    try:
        tokenizer = ChatTokenizer(_read_tokenizer(folder, tokenizer_config, spellings), template)
    except (OSError, ValueError) as error:
        raise StartupError(f"Cannot read {folder / 'tokenizer.json'}: {error}") from error

    generation_config = _read_generation_config(folder)
    end_tokens = _end_tokens(generation_config, tokenizer.token_id(spellings.get("eos_token", "")))
    return TextModel(
        tokenizer,
        end_tokens,
        _sampling_defaults(generation_config),
        min(vocabulary, tokenizer.size),
        tokenizer_config.get("response_template"),
    )


def read_template_for_tools(folder: Path) -> str:
    """Returns the source of the template that renders a conversation with tools, or nothing if the model has none."""
    sources = _read_template_sources(folder, read_json(folder / "tokenizer_config.json", required=False))
    return sources.get("tool_use") or sources.get("default") or ""


def _special_spellings(tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """Returns the spelling of each named special token, such as `eos_token`. A config gives a string or an object."""
    spellings = {}
    for name, token in tokenizer_config.items():
        spelling = token.get("content") if isinstance(token, dict) else token
        if name.endswith("_token") and isinstance(spelling, str):
            spellings[name] = spelling
    return spellings


def _read_template_sources(folder: Path, tokenizer_config: Mapping[str, Any]) -> dict[str, str]:
    """Returns the chat templates by name. As in transformers, Jinja files win over the two JSON files."""
    paths = {path.stem: path for path in folder.glob("additional_chat_templates/*.jinja")}
    if (folder / "chat_template.jinja").exists():
        paths["default"] = folder / "chat_template.jinja"
    if paths:
        return {name: path.read_text(encoding="utf-8-sig") for name, path in paths.items()}
    listed = tokenizer_config.get("chat_template")
    if not listed:
        listed = read_json(folder / "chat_template.json", required=False).get("chat_template")
    if isinstance(listed, list):
        return {entry["name"]: entry["template"] for entry in listed}
    if isinstance(listed, dict):
        return listed
    return {"default": listed} if isinstance(listed, str) else {}


def _read_tokenizer(folder: Path, tokenizer_config: Mapping[str, Any], spellings: Mapping[str, str]) -> Tokenizer:
    """Loads tokenizer.json, and adds the tokens that only the tokenizer's config lists, as transformers does."""
    tokenizer = Tokenizer.from_file(folder / "tokenizer.json")
    known = {token.content for token in tokenizer.compile().added_tokens.values()}
    listed_tokens = tokenizer_config.get("added_tokens_decoder", {})
    for token_id in sorted(listed_tokens, key=int):  # the tokenizer numbers them in the order of adding
        entry = listed_tokens[token_id]
        if entry["content"] not in known:
            known.add(entry["content"])
            flags = {flag: entry[flag] for flag in _ADDED_TOKEN_FLAGS if flag in entry}
            tokenizer.add_tokens([AddedToken(entry["content"], **flags)])
    tokenizer.add_special_tokens([spelling for spelling in spellings.values() if spelling and spelling not in known])
    return tokenizer


def _read_generation_config(folder: Path) -> _GenerationConfig:
    """Reads generation_config.json. A model without that file has the same fields in config.json, or its text half."""
    path = folder / "generation_config.json"
    if not path.exists():
        path = folder / "config.json"
    config = read_json(path)
    if isinstance(text_config := config.get("text_config"), dict):
        config = text_config | {key: value for key, value in config.items() if value is not None}
    try:
        return _GenerationConfig.model_validate(config)
    except ValidationError as error:
        problem = error.errors()[0]
        raise StartupError(f"In {path.name}, {problem['loc'][0]}: {problem['msg']}.") from None


def _end_tokens(generation_config: _GenerationConfig, tokenizer_end: int | None) -> frozenset[int]:
    """Returns the end tokens of the generation config together with the tokenizer's, since the two may differ."""
    configured = generation_config.eos_token_id
    candidates = [*configured, tokenizer_end] if isinstance(configured, list) else [configured, tokenizer_end]
    return frozenset(token for token in candidates if token is not None)


def _sampling_defaults(generation_config: _GenerationConfig) -> Sampling:
    defaults = generation_config.model_dump(exclude={"eos_token_id", "do_sample"})
    if generation_config.do_sample is False:
        defaults["temperature"] = 0.0
    return Sampling(**defaults)
