"""Finds a model's fill-in-the-middle (FIM) tokens, and builds the prompt that asks for the text at a cursor."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from preheat.text.vocabulary import DUMMY_PREFIX


class _Spellings(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None
    is_suffix_first: bool = False


_FAMILIES = (
    _Spellings("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),  # Qwen, CodeGemma, Granite 4
    _Spellings("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),  # StarCoder, Granite Code, Stable Code
    _Spellings("<fim-prefix>", "<fim-suffix>", "<fim-middle>"),  # SantaCoder
    _Spellings("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001  # DeepSeek
    _Spellings("▁<PRE>", "▁<SUF>", "▁<MID>"),  # CodeLlama
    _Spellings("<PRE>", "<SUF>", "<MID>"),
    _Spellings("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Spellings("<|prefix|>", "<|suffix|>", "<|middle|>"),  # Falcon-H1
    _Spellings("[PREFIX]", "[SUFFIX]", None, is_suffix_first=True),  # Codestral
    _Spellings("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", is_suffix_first=True),  # Seed-Coder
)
# A middle may end with the end of its document, with padding, or with the start of another file or repository.
_END_SPELLINGS = (
    *("<|endoftext|>", "<|end_of_text|>", "<eos>", "▁<EOT>", "<EOT>", "<|EOT|>"),
    *("<|fim_pad|>", "<fim_pad>", "<fim-pad>", "[MIDDLE]"),
    *("<|file_sep|>", "<file_sep>", "<|file_separator|>", "<filename>", "<|repo_name|>", "<repo_name>", "<reponame>"),
)

SPELLINGS = frozenset(_END_SPELLINGS).union(
    spelling for family in _FAMILIES for spelling in (family.prefix, family.suffix, family.middle) if spelling
)
"""These are all the spellings that are looked up in a vocabulary."""

TokenOf = Callable[[str], int | None]


class TextCodec(Protocol):
    def encode_text(self, text: str) -> Sequence[int]: ...

    def decode(self, tokens: Sequence[int]) -> str: ...


class InfillPrompt(NamedTuple):
    tokens: list[int]
    cursor: int
    """The text before the cursor ends after this many tokens."""


@dataclass(frozen=True)
class InfillFormat:
    """Holds the tokens that open the text before the cursor, the text after it, and the reply."""

    prefix: int
    suffix: int
    middle: int | None
    is_suffix_first: bool = False
    other_end_tokens: frozenset[int] = frozenset()

    @property
    def end_tokens(self) -> frozenset[int]:
        """Each of these ends a middle, beside the model's usual end tokens."""
        return self.other_end_tokens | {self.prefix, self.suffix, *self._closing}

    @property
    def _closing(self) -> list[int]:
        return [] if self.middle is None else [self.middle]

    def prompt(self, start: Sequence[int], before: str, after: str, codec: TextCodec) -> InfillPrompt:
        """Returns the prompt for the text between two others. `start` has the tokens with which every text begins."""
        prefix = [self.prefix, *self._without_markers(codec.encode_text(before), codec)]
        suffix = [self.suffix, *self._without_markers(_encode_continuation(after, codec), codec)]
        if self.is_suffix_first:
            return InfillPrompt([*start, *suffix, *prefix, *self._closing], len(start) + len(suffix) + len(prefix))
        return InfillPrompt([*start, *prefix, *suffix, *self._closing], len(start) + len(prefix))

    def ends_in_suffix(self, tokens: Sequence[int]) -> bool:
        """Says whether the start of a prompt reaches into the text after the cursor, and no further."""
        return self.suffix in tokens and not (self.is_suffix_first and self.prefix in tokens)

    def _without_markers(self, tokens: Sequence[int], codec: TextCodec) -> list[int]:
        """Spells out any of the format's tokens that code has named. Qwen's are not special, and so match in text."""
        spelled_out = {}
        for marker in self.end_tokens.intersection(tokens):
            characters = codec.decode([marker])
            spelled_out[marker] = [token for each in characters for token in _encode_continuation(each, codec)]
        return [each for token in tokens for each in spelled_out.get(token, (token,))]


def find_infill_format(token_of: TokenOf) -> InfillFormat | None:
    """Recognizes the format by the spellings in a vocabulary, or returns None if that has no such tokens."""
    for family in _FAMILIES:
        prefix, suffix = token_of(family.prefix), token_of(family.suffix)
        middle = token_of(family.middle) if family.middle else None
        if prefix is not None and suffix is not None and (middle is not None or family.middle is None):
            return InfillFormat(prefix, suffix, middle, family.is_suffix_first, find_end_tokens(token_of))
    return None


def find_end_tokens(token_of: TokenOf) -> frozenset[int]:
    """Returns those of a vocabulary's tokens that end a middle in any format."""
    return frozenset(token for token in map(token_of, _END_SPELLINGS) if token is not None)


def _encode_continuation(text: str, codec: TextCodec) -> Sequence[int]:
    """Tokenizes a text without the space that a SentencePiece tokenizer puts before it."""
    dummy_length = len(codec.encode_text(DUMMY_PREFIX))
    adds_space = dummy_length > 1
    return codec.encode_text(DUMMY_PREFIX + text)[dummy_length:] if adds_space else codec.encode_text(text)
