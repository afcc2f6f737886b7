"""The chat tokenizer turns messages into a prompt in which only the template can place a special token.

A message may spell a special token, as in "what does <|im_end|> mean?". That must stay text, cut into the same tokens
as any other text in that place. So the tokenizer never matches a special token's spelling. Each special token has two
secret stand-ins, which no client can guess:

    its placeholder   replaces the spelling in messages while the template runs, and is changed back afterwards
    its alias         replaces the spelling where the template wrote it, and is what the tokenizer matches

    messages ── to placeholders ── template ── spellings to aliases, placeholders back ── tokenizer ── aliases to ids

The tokenizer first of all cuts a text at its aliases. A *segment* runs from one alias up to the next, and so has the
same tokens alone as in the whole prompt. An alias that takes up white space before it, or is normalized, opens none.
"""

import marshal
import re
import secrets
from array import array
from collections.abc import Mapping, Sequence
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tokenizers import AddedToken, CompiledTokenizer, DecodeStream, Tokenizer

from preheat.chat import Conversation
from preheat.errors import InvalidRequest
from preheat.text.template import ChatTemplate
from preheat.utils.tokens import TOKEN_BYTES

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
        self._stand_ins = _StandIns(special_tokens)
        aliases = self._stand_ins.aliases
        self._aliased = _with_aliases(tokenizer, {aliases[token.content]: token for token in special_tokens.values()})
        alias_ids = {token.content: token_id for token_id, token in self._aliased.added_tokens.items()}
        self._true_ids = np.arange(self.size + len(special_tokens), dtype=np.uint32)
        """This maps an alias's id to that of its special token, and any other id to itself."""
        self._opens_segment = np.zeros(len(self._true_ids), bool)
        """This is true at the id of each alias before which a prompt may be cut."""
        for token_id, token in special_tokens.items():
            alias_id = alias_ids[aliases[token.content]]
            self._true_ids[alias_id] = token_id
            self._opens_segment[alias_id] = _opens_segment(token)

    def render(self, conversation: Conversation) -> str:
        """Returns the prompt's text, with aliases for the special tokens that the template placed."""
        if self.template is None:
            raise InvalidRequest(
                "This model has no chat template. Use /v1/completions, or put a chat_template.jinja in its folder.",
                param="model",
            )
        stand_ins = self._stand_ins
        variables = self.template.variables(conversation)
        if not stand_ins.may_have_spelling(variables):
            return stand_ins.spellings_to_aliases(self.template.render(variables))
        try:
            text = self.template.render(stand_ins.spellings_to_placeholders(variables))
        except InvalidRequest as error:  # the template's complaint may quote a message, and must not leak the secret
            raise InvalidRequest(stand_ins.placeholders_to_spellings(str(error)), param=error.param) from None
        return stand_ins.placeholders_to_spellings(stand_ins.spellings_to_aliases(text))

    def spelled(self, rendered: str) -> str:
        """Returns a text from `render` as a person would read it, with spellings in place of the aliases."""
        return self._stand_ins.aliases_to_spellings(rendered)

    def encode(self, text: str) -> Sequence[int]:
        """Tokenizes a text from `render`, or the start of one. Only an alias becomes a special token."""
        return array("I", self._true_ids.take(self._aliased_ids(text)).tobytes())

    def segments(self, text: str) -> list[str]:
        """Cuts a text from `render` before its special tokens, into segments whose tokens depend on no other."""
        return self._stand_ins.split(text)

    def segment_start(self, text: str, offset: int) -> int:
        """Returns where a segment of a text from `render` starts, at this offset or as little as possible before it."""
        return self._stand_ins.segment_start(text, offset)

    def encode_segments(self, segments: Sequence[str]) -> list[bytes]:
        """Tokenizes any of one text's segments, given in their order, and returns each one's tokens as packed bytes."""
        aliased_ids = self._aliased_ids("".join(segments))
        packed = self._true_ids.take(aliased_ids).tobytes()
        starts = (TOKEN_BYTES * self._opens_segment.take(aliased_ids).nonzero()[0]).tolist()
        if len(starts) < len(segments):  # a text's first segment need not open with a special token
            starts.insert(0, 0)
        return [packed[start:end] for start, end in pairwise([*starts, len(packed)])]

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

    def _aliased_ids(self, text: str) -> NDArray[np.int64]:
        encoding = self._aliased.encode(text, add_special_tokens=False, encode_special_tokens=True)
        return np.from_dlpack(encoding.ids_dlpack)  # type: ignore[return-value]


def _with_aliases(tokenizer: Tokenizer, tokens_by_alias: Mapping[str, AddedToken]) -> CompiledTokenizer:
    """Adds each special token's alias, which is matched as that token is, and compiles the tokenizer."""

    def compiled(*, may_normalize: bool) -> CompiledTokenizer:
        for alias, token in tokens_by_alias.items():
            normalized = token.normalized and may_normalize
            tokenizer.add_tokens([AddedToken(alias, lstrip=token.lstrip, rstrip=token.rstrip, normalized=normalized)])
        return tokenizer.compile()

    aliased = compiled(may_normalize=True)
    # A normalizer that prepends a space keeps a normalized alias from matching after a word. No alias may stay text.
    last_ids = (aliased.encode(f"a{alias}", add_special_tokens=False).ids[-1] for alias in tokens_by_alias)
    return aliased if set(last_ids) <= aliased.added_tokens.keys() else compiled(may_normalize=False)


def _opens_segment(token: AddedToken) -> bool:
    """Says whether the tokenizer cuts a text before this special token first of all, and leaves what precedes it."""
    return not (token.normalized or token.lstrip)


class _StandIns:
    """This holds each special token's placeholder and alias, and exchanges them with the token's spelling in texts."""

    def __init__(self, special_tokens: Mapping[int, AddedToken]) -> None:
        ids_by_spelling = {token.content: token_id for token_id, token in special_tokens.items()}
        secret = secrets.token_hex(12)
        # A placeholder is letters and digits, which a template's JSON and escaping leave as they are.
        self._placeholders = {spelling: f"{secret}h{token_id}x" for spelling, token_id in ids_by_spelling.items()}
        self._any_placeholder = re.compile(rf"{secret}h\d+x")
        # An alias is ASCII, since one wider character would double the size of the whole prompt's string.
        self.aliases = {
            token.content: f"\x02{secret}{'s' if _opens_segment(token) else 'a'}{token_id}x\x03"
            for token_id, token in special_tokens.items()
        }
        self._any_alias = re.compile(rf"\x02{secret}[as]\d+x\x03")
        self._segment_opening = f"\x02{secret}s"
        self._spellings = {placeholder: spelling for spelling, placeholder in self._placeholders.items()}
        self._spellings |= {alias: spelling for spelling, alias in self.aliases.items()}
        longest_first = sorted(ids_by_spelling, key=len, reverse=True)  # one spelling may start another
        self._any_spelling = re.compile("|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING)
        # A search is many times as fast if all that it looks for starts with the same character.
        self._spelling_searches = [
            re.compile(b"|".join(re.escape(spelling.encode()) for spelling in spellings))
            for _, spellings in groupby(sorted(ids_by_spelling), lambda spelling: spelling[:1])
        ]

    def split(self, text: str) -> list[str]:
        """Cuts a text before each alias that opens a segment."""
        first, *later = text.split(self._segment_opening)
        segments = [first, *[self._segment_opening + rest for rest in later]]
        if later and "\x03" not in later[-1]:  # the text stops inside an alias, which is then none
            segments[-2:] = ["".join(segments[-2:])]
        return segments if segments[0] else segments[1:]

    def segment_start(self, text: str, offset: int) -> int:
        return max(text.rfind(self._segment_opening, 0, offset), 0)

    def may_have_spelling(self, value: Any) -> bool:
        """Returns False only if none of a JSON value's strings and keys spells a special token."""
        serialized = marshal.dumps(value)  # this has each string as its UTF-8, and is far quicker than a walk in Python
        return any(pattern.search(serialized) for pattern in self._spelling_searches)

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
