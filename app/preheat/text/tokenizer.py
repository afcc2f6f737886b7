"""Turns messages into a prompt in which only the template can place a special token.

A message may spell one, as in "what does <|im_end|> mean?". That must stay text, cut into the same tokens as
any other text in that place. So the tokenizer never matches special spellings. It matches secret aliases,
which replace the spellings that the template wrote, while those in messages are hidden behind other secrets:

    messages ── hide spellings ── template ── spellings to aliases, hidden ones back ── tokenizer ── aliases to ids
"""

import re
import secrets
from array import array
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tokenizers import AddedToken, DecodeStream, Tokenizer

from preheat.chat import Conversation
from preheat.errors import InvalidRequest
from preheat.text.template import ChatTemplate


class ChatTokenizer:
    """Safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate | None) -> None:
        self.template = template
        tokenizer.truncation = tokenizer.padding = None
        self._plain = tokenizer.compile()
        self.size = max(self._plain.get_vocab().values()) + 1
        self.added = self._plain.added_tokens
        special = {id_: token for id_, token in self.added.items() if token.special}

        secret = secrets.token_hex(12)
        aliases = {token.content: f"\ue000{secret}a{id_}\ue001" for id_, token in special.items()}
        self._hidden = {token.content: f"{secret}h{id_}x" for id_, token in special.items()}
        self._after_template = aliases | {hidden: spelling for spelling, hidden in self._hidden.items()}
        spellings = "|".join(map(re.escape, sorted(aliases, key=len, reverse=True))) or "(?!)"
        self._spelling = re.compile(spellings)
        self._alias = re.compile(rf"\ue000{secret}a(\d+)\ue001")
        self._any_hidden = re.compile(rf"{secret}h\d+x")

        tokenizer.add_tokens(
            [
                AddedToken(aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip, normalized=t.normalized)
                for t in special.values()
            ]
        )
        self._aliased = tokenizer.compile()
        self._true_ids = np.arange(self.size + len(special), dtype=np.uint32)
        for id_, token in special.items():
            self._true_ids[self._aliased.token_to_id(aliases[token.content])] = id_

    def render(self, conversation: Conversation) -> str:
        """The prompt, with aliases for the special tokens."""
        if self.template is None:
            raise InvalidRequest(
                "This model has no chat template. Use /v1/completions, or put a chat_template.jinja in its folder.",
                param="model",
            )
        try:
            text = self.template.render(self._hide(self.template.variables(conversation)))
        except InvalidRequest as error:  # the template's complaint may quote a message
            raise InvalidRequest(self._any_hidden.sub(self._swap, str(error)), param=error.param) from None
        return self._any_hidden.sub(self._swap, self._spelling.sub(self._swap, text))

    def spelled(self, rendered: str) -> str:
        """With spellings in place of the aliases."""
        return self._alias.sub(lambda found: self.added[int(found[1])].content, rendered)

    def encode_raw(self, text: str) -> list[int]:
        """For a prompt whose sender is its template: special spellings are their tokens."""
        return list(self._plain.encode(text).ids)

    def encode(self, text: str) -> Sequence[int]:
        """What `render` gave, or the start of it."""
        encoding = self._aliased.encode(text, add_special_tokens=False, encode_special_tokens=True)
        return array("I", self._true_ids.take(np.from_dlpack(encoding.ids_dlpack).astype(np.intp)).tobytes())

    def spellings(self) -> dict[str, int]:
        return self._plain.get_vocab()

    def token_id(self, spelling: str) -> int | None:
        return self._plain.token_to_id(spelling)

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        return self._plain.decode(tokens, skip_special_tokens=not special)

    def decode_stream(self) -> DecodeStream:
        return self._plain.decode_stream(skip_special_tokens=True)

    def _swap(self, found: re.Match[str]) -> str:
        return self._after_template[found[0]]

    def _hide_one(self, found: re.Match[str]) -> str:
        return self._hidden[found[0]]

    def _hide(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._spelling.sub(self._hide_one, value)
        if isinstance(value, list):
            return [self._hide(item) for item in value]
        if isinstance(value, Mapping):
            return {self._hide(key): self._hide(item) for key, item in value.items()}
        return value
