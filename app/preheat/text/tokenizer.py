"""The chat tokenizer turns messages into a prompt in which only the template can place a special token.

A message may spell a special token, as in "what does <|im_end|> mean?". That must stay text, cut into the same tokens
as any other text in that place. So the tokenizer never matches a special token's spelling. Each special token has two
secret stand-ins, which no client can guess:

    its placeholder   replaces the spelling in messages while the template runs, and is changed back afterwards
    its alias         replaces the spelling where the template wrote it, and is what the tokenizer matches

    messages ── to placeholders ── template ── spellings to aliases, placeholders back ── tokenizer ── aliases to ids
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

_MATCHES_NOTHING = "(?!)"


class ChatTokenizer:
    """This joins a model's tokenizer and its chat template. It is safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate | None) -> None:
        """This changes `tokenizer`, which the caller must not use afterwards."""
        self.template = template
        tokenizer.truncation = None
        tokenizer.padding = None
        self._plain = tokenizer.compile()
        self.size = max(self._plain.get_vocab().values()) + 1
        """Every token's id is below this."""
        self.added = self._plain.added_tokens
        """These tokens, by their ids, are matched whole before the rest of a text is cut. Some are special."""

        special_tokens = {token_id: token for token_id, token in self.added.items() if token.special}
        self._stand_ins = _StandIns({token.content: token_id for token_id, token in special_tokens.items()})
        aliases = self._stand_ins.aliases
        tokenizer.add_tokens(
            [
                AddedToken(
                    aliases[token.content], lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
                )
                for token in special_tokens.values()
            ]
        )
        self._aliased = tokenizer.compile()
        self._true_ids = np.arange(self.size + len(special_tokens), dtype=np.uint32)
        """This maps an alias's id to that of its special token, and any other id to itself."""
        for token_id, token in special_tokens.items():
            self._true_ids[self._aliased.token_to_id(aliases[token.content])] = token_id

    def render(self, conversation: Conversation) -> str:
        """Returns the prompt's text, with aliases for the special tokens that the template placed."""
        if self.template is None:
            raise InvalidRequest(
                "This model has no chat template. Use /v1/completions, or put a chat_template.jinja in its folder.",
                param="model",
            )
        stand_ins = self._stand_ins
        try:
            text = self.template.render(stand_ins.spellings_to_placeholders(self.template.variables(conversation)))
        except InvalidRequest as error:  # the template's complaint may quote a message, and must not leak the secret
            raise InvalidRequest(stand_ins.placeholders_to_spellings(str(error)), param=error.param) from None
        return stand_ins.placeholders_to_spellings(stand_ins.spellings_to_aliases(text))

    def spelled(self, rendered: str) -> str:
        """Returns a text from `render` as a person would read it, with spellings in place of the aliases."""
        return self._stand_ins.aliases_to_spellings(rendered)

    def encode(self, text: str) -> Sequence[int]:
        """Tokenizes a text from `render`, or the start of one. Only an alias becomes a special token."""
        encoding = self._aliased.encode(text, add_special_tokens=False, encode_special_tokens=True)
        aliased_ids = np.from_dlpack(encoding.ids_dlpack).astype(np.intp)
        return array("I", self._true_ids.take(aliased_ids).tobytes())

    def encode_raw(self, text: str) -> list[int]:
        """Tokenizes a completion's prompt. Its sender does the template's job, so spellings become special tokens."""
        return list(self._plain.encode(text).ids)

    def spellings(self) -> dict[str, int]:
        """Returns every token's id, by its spelling in the tokenizer's file."""
        return self._plain.get_vocab()

    def token_id(self, spelling: str) -> int | None:
        """Returns the id of the token with this spelling, or None if no single token has it."""
        return self._plain.token_to_id(spelling)

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        """Returns the tokens' text. Special tokens are left out, unless `special` is true."""
        return self._plain.decode(tokens, skip_special_tokens=not special)

    def decode_stream(self) -> DecodeStream:
        """Returns a decoder that takes one token at a time, and leaves out special tokens."""
        return self._plain.decode_stream(skip_special_tokens=True)


class _StandIns:
    """This holds each special token's placeholder and alias, and exchanges them with the token's spelling in texts."""

    def __init__(self, ids_by_spelling: Mapping[str, int]) -> None:
        secret = secrets.token_hex(12)
        # A placeholder is letters and digits, which a template's JSON and escaping leave as they are.
        self._placeholders = {spelling: f"{secret}h{token_id}x" for spelling, token_id in ids_by_spelling.items()}
        self._any_placeholder = re.compile(rf"{secret}h\d+x")
        self.aliases = {spelling: f"\ue000{secret}a{token_id}\ue001" for spelling, token_id in ids_by_spelling.items()}
        self._any_alias = re.compile(rf"\ue000{secret}a\d+\ue001")
        self._spellings = {placeholder: spelling for spelling, placeholder in self._placeholders.items()}
        self._spellings |= {alias: spelling for spelling, alias in self.aliases.items()}
        longest_first = sorted(ids_by_spelling, key=len, reverse=True)  # one spelling may start another
        self._any_spelling = re.compile("|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING)

    def spellings_to_placeholders(self, value: Any) -> Any:
        """Returns a copy of a JSON value, with no special token's spelling in any of its strings or keys."""
        if isinstance(value, str):
            return self._any_spelling.sub(self._placeholder_for, value)
        if isinstance(value, list):
            return [self.spellings_to_placeholders(item) for item in value]
        if isinstance(value, Mapping):
            return {
                self.spellings_to_placeholders(key): self.spellings_to_placeholders(item) for key, item in value.items()
            }
        return value

    def spellings_to_aliases(self, text: str) -> str:
        return self._any_spelling.sub(self._alias_for, text)

    def placeholders_to_spellings(self, text: str) -> str:
        return self._any_placeholder.sub(self._spelling_for, text)

    def aliases_to_spellings(self, text: str) -> str:
        return self._any_alias.sub(self._spelling_for, text)

    def _placeholder_for(self, spelling: re.Match[str]) -> str:
        return self._placeholders[spelling[0]]

    def _alias_for(self, spelling: re.Match[str]) -> str:
        return self.aliases[spelling[0]]

    def _spelling_for(self, stand_in: re.Match[str]) -> str:
        return self._spellings[stand_in[0]]
