"""A vocabulary holds the bytes that each token stands for, which logprobs show and constrained decoding works on."""

import re
from collections.abc import Collection

from llguidance import LLTokenizer, TokenizerWrapper

from preheat.text.tokenizer import ChatTokenizer

# A byte-level tokenizer spells a printable byte as the character of that number. It spells the other bytes, in their
# order, as the characters from 256 on.
_PRINTABLE_BYTES = {*range(33, 127), *range(161, 173), *range(174, 256)}
_UNPRINTABLE_BYTES_BY_CHARACTER = dict(enumerate(sorted(set(range(256)) - _PRINTABLE_BYTES), start=256))
_BYTE_LEVEL_SPACE = "Ġ"

# A SentencePiece tokenizer spells a space as a low block, and has a fallback token for each byte.
_SENTENCEPIECE_SPACE = "▁"
_BYTE_FALLBACK_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

DUMMY_PREFIX = "\x02"
"""This character merges with nothing. Put before a text, it takes the space that some tokenizers add at the start."""


class Vocabulary:
    """A vocabulary takes up to a second to build.

    It is also the tokenizer that llguidance wraps. That library calls it, and reads `tokens`, `special_token_ids`,
    `bos_token_id` and `eos_token_id` by those names.
    """

    bos_token_id = None

    def __init__(self, tokenizer: ChatTokenizer, end_tokens: Collection[int]) -> None:
        self.tokens = _bytes_of_every_token(tokenizer)
        """This list has each token's bytes, at the token's id."""
        self.special_tokens = {token.content: token_id for token_id, token in tokenizer.added.items() if token.special}
        """This maps each special token's spelling to its id."""
        self.special_token_ids = list(self.special_tokens.values())
        self.eos_token_id = min(end_tokens, default=0)
        self._tokenizer = tokenizer
        self._dummy_prefix_tokens = len(tokenizer.encode(DUMMY_PREFIX))
        self.llguidance_tokenizer = LLTokenizer(TokenizerWrapper(self), eos_token=sorted(end_tokens) or None)

    def __call__(self, text: str) -> list[int]:
        """Tokenizes text from the middle of a reply, so that its tokens' bytes are exactly those of the text."""
        return list(self._tokenizer.encode(DUMMY_PREFIX + text)[self._dummy_prefix_tokens :])


def _bytes_of_every_token(tokenizer: ChatTokenizer) -> list[bytes]:
    ids_by_spelling = tokenizer.spellings()
    space_id = ids_by_spelling.get(_BYTE_LEVEL_SPACE)
    # Other tokenizers may have that character as a letter. It is decoded twice, since a first space may be dropped.
    is_byte_level = space_id is not None and tokenizer.decode([space_id, space_id]).isspace()
    to_bytes = _byte_level_bytes if is_byte_level else _sentencepiece_bytes
    tokens = [b""] * tokenizer.size
    for spelling, token_id in ids_by_spelling.items():
        tokens[token_id] = spelling.encode() if token_id in tokenizer.added else to_bytes(spelling)
    return tokens


def _byte_level_bytes(spelling: str) -> bytes:
    return spelling.translate(_UNPRINTABLE_BYTES_BY_CHARACTER).encode("latin-1", errors="replace")


def _sentencepiece_bytes(spelling: str) -> bytes:
    if fallback := _BYTE_FALLBACK_TOKEN.fullmatch(spelling):
        return bytes.fromhex(fallback[1])
    return spelling.replace(_SENTENCEPIECE_SPACE, " ").encode()
