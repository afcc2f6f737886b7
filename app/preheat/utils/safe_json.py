"""Reads JSON from strangers within limits, and handles large texts without holding up other threads.

`json.loads` and `json.dumps` keep the interpreter's lock until they are done, so running them in a thread would not
spare the event loop. For large texts, the functions here give the lock up many times a second.
"""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

MAX_DEPTH = 64
MAX_ITEMS = 300_000
"""This counts strings, keys, arrays and objects, each of which takes far more memory than its bytes."""
MAX_VALUES = 2_000_000
"""This counts numbers too, of which a prompt of token ids has many."""
LARGE_BYTES = 1 << 18
"""A text of this size or less is parsed or written in a few milliseconds, whatever it holds."""

_PIECE_BYTES = 1 << 16
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{},')
_SURROGATE = re.compile("[\ud800-\udfff]")


def parse_json(data: bytes | str) -> Any:
    """Half a surrogate pair becomes U+FFFD. Raises `ValueError`, with a message for the sender."""
    text = data if isinstance(data, str) else _decode(data)
    may_be_over_a_limit = len(text) > MAX_ITEMS or text.count("[") + text.count("{") > MAX_DEPTH
    if may_be_over_a_limit and _Tally().add(text) > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    value = load_json(text)
    may_have_surrogates = not text.isascii() or "\\ud" in text or "\\uD" in text
    return _without_surrogates(value) if may_have_surrogates else value


def check_together(texts: Sequence[str]) -> None:
    """Raises `ValueError` if these JSON texts, taken together, are over a limit on their items or values."""
    if sum(map(len, texts)) > MAX_ITEMS:
        tally = _Tally()
        for text in texts:
            tally.add(text)


def load_json(text: bytes | str) -> Any:
    """Parses with no limits. A line break typed inside a string is text."""
    if len(text) <= LARGE_BYTES:
        return json.loads(text, strict=False)
    # Other threads can run at each call of a function that is written in Python.
    return json.loads(
        text,
        strict=False,
        parse_int=lambda digits: int(digits),
        parse_float=lambda digits: float(digits),
        object_hook=lambda members: members,
    )


def dump_large_json(value: object, *, ensure_ascii: bool = True, allow_nan: bool = True) -> bytes:
    """Writes compact JSON. It is slower than `json.dumps`, and lets other threads run meanwhile."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, allow_nan=allow_nan, separators=(",", ":"))
    content = bytearray()
    for piece in encoder.iterencode(value):
        content += piece.encode()
    return bytes(content)


def _decode(data: bytes) -> str:
    pieces = (data[start : start + _PIECE_BYTES] for start in range(0, len(data), _PIECE_BYTES))
    return "".join(codecs.iterdecode(pieces, json.detect_encoding(data), "surrogatepass"))


def _without_surrogates(value: Any) -> Any:
    if isinstance(value, str):
        if value.isascii():
            return value
        pieces = (value[start : start + _PIECE_BYTES] for start in range(0, len(value), _PIECE_BYTES))
        return "".join(map(_mended, pieces))
    if isinstance(value, list):
        return [_without_surrogates(item) for item in value]
    if isinstance(value, dict):
        return {_without_surrogates(key): _without_surrogates(item) for key, item in value.items()}
    return value


def _mended(text: str) -> str:
    """Joins the halves of a pair that were encoded one by one, and replaces a half that is alone."""
    if not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class _Tally:
    """Counts items and values by their punctuation, so that nothing is built of a text that is over a limit."""

    def __init__(self) -> None:
        self._items = 0
        self._commas = 0

    def add(self, text: str) -> int:
        """Returns the text's depth. Raises `ValueError` once the total is over a limit."""
        depth = deepest = quotes = 0
        for piece in _pieces(text):
            unescaped = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
            is_quote = marks == ord('"')
            is_in_string = np.logical_xor.accumulate(is_quote) ^ bool(quotes % 2)
            outside_strings = marks[~(is_in_string | is_quote)]
            brackets = outside_strings[outside_strings != ord(",")]
            opens = (brackets == ord("[")) | (brackets == ord("{"))
            depths = np.cumsum(opens.astype(np.int8) * 2 - 1, dtype=np.int32)
            deepest = max(deepest, depth + int(depths.max(initial=0)))
            opened = int(np.count_nonzero(opens))
            depth += 2 * opened - len(brackets)
            quotes += int(np.count_nonzero(is_quote))
            self._items += opened + int(np.count_nonzero(is_quote & is_in_string))
            self._commas += len(outside_strings) - len(brackets)
            if self._items > MAX_ITEMS:
                raise ValueError(f"it is over the limit of {MAX_ITEMS:,} strings, arrays and objects")
            if self._commas >= MAX_VALUES:
                raise ValueError(f"it is over the limit of {MAX_VALUES:,} values")
        return deepest


def _pieces(text: str) -> Iterator[bytes]:
    """Small pieces keep the memory, and each hold on the interpreter, small. None ends inside an escape."""
    start = 0
    while piece := text[start : start + _PIECE_BYTES]:
        backslashes = len(piece) - len(piece.rstrip("\\"))
        end = start + len(piece) + backslashes % 2
        yield text[start:end].encode("utf-8", "surrogatepass")
        start = end
