"""The bytes that each token stands for, which logprobs show and constrained decoding works on."""

import re
from collections.abc import Collection

from llguidance import LLTokenizer, TokenizerWrapper

from preheat.text.tokenizer import ChatTokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
_LEAD = "\x02"  # it joins nothing, and takes the space that some tokenizers put before a text
# Byte-level tokenizers spell a byte as the character of that number if it is printable, and else as one from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNSPELL = dict(enumerate(sorted(set(range(256)) - set(_PRINTABLE)), 256))


class Vocabulary:
    """It takes up to a second to make. llguidance reads its attributes by these names, and calls it."""

    bos_token_id = None

    def __init__(self, tokenizer: ChatTokenizer, end_tokens: Collection[int]) -> None:
        self.special = {token.content: id_ for id_, token in tokenizer.added.items() if token.special}
        self.special_token_ids = list(self.special.values())
        self.eos_token_id = min(end_tokens, default=0)
        self.tokens = [b""] * tokenizer.size
        spellings = tokenizer.spellings()
        is_byte_level = "Ġ" in spellings and tokenizer.decode([spellings["Ġ"]] * 2).isspace()
        for spelling, id_ in spellings.items():
            self.tokens[id_] = spelling.encode() if id_ in tokenizer.added else _bytes(spelling, is_byte_level)
        self._tokenizer = tokenizer
        self._lead = len(tokenizer.encode(_LEAD))
        self.guide = LLTokenizer(TokenizerWrapper(self), eos_token=sorted(end_tokens) or None)

    def __call__(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(_LEAD + text)[self._lead :])


def _bytes(spelling: str, is_byte_level: bool) -> bytes:
    if is_byte_level:
        return spelling.translate(_UNSPELL).encode("latin-1", errors="replace")
    byte = _BYTE_TOKEN.fullmatch(spelling)
    return bytes.fromhex(byte[1]) if byte else spelling.replace("▁", " ").encode()
