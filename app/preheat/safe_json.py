"""Parses JSON from strangers into values that are safe to walk and to encode."""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

MAX_DEPTH = 64
MAX_ITEMS = 300_000
"""This counts strings, keys, arrays and objects, each of which takes far more memory than its bytes."""
MAX_VALUES = 2_000_000
"""This counts numbers too, of which a prompt of token ids has many."""

_PIECE_BYTES = 1 << 16
_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{},')
# Escaped, and raw, by their first bytes, which are found many times faster than a pattern.
_SURROGATES = {b"\\": re.compile(rb"\\u[dD][89a-fA-F]"), b"\xed": re.compile(rb"\xed[\xa0-\xbf]")}


def parse_json(data: bytes | str) -> Any:
    """Half a surrogate pair becomes U+FFFD. Raises `ValueError`, with a message for the sender."""
    text = data if isinstance(data, str) else data.decode(json.detect_encoding(data), "surrogatepass")
    utf8 = text.encode("utf-8", "surrogatepass")
    _check_limits(utf8)
    value = json.loads(text, strict=False)  # a line break typed inside a string is text
    if any(first in utf8 and pattern.search(utf8) for first, pattern in _SURROGATES.items()):
        units = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")
        value = json.loads(units.decode("utf-16", "replace"))
    return value


def _check_limits(utf8: bytes) -> None:
    """It looks only at the punctuation, so that nothing is built of a text that is over a limit."""
    if len(utf8) <= MAX_ITEMS and utf8.count(b"[") + utf8.count(b"{") <= MAX_DEPTH:
        return
    depth = containers = quotes = commas = 0
    for piece in _pieces(utf8):
        unescaped = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
        is_quote = marks == ord('"')
        is_in_string = np.logical_xor.accumulate(is_quote) ^ bool(quotes % 2)
        outside_strings = marks[~(is_in_string | is_quote)]
        brackets = outside_strings[outside_strings != ord(",")]
        opens = (brackets == ord("[")) | (brackets == ord("{"))
        if depth + np.cumsum(opens.astype(np.int8) * 2 - 1, dtype=np.int32).max(initial=0) > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
        opened = int(np.count_nonzero(opens))
        depth += 2 * opened - len(brackets)
        containers += opened
        quotes += int(np.count_nonzero(is_quote))
        commas += len(outside_strings) - len(brackets)
        if containers + quotes // 2 > MAX_ITEMS:
            raise ValueError(f"it is over the limit of {MAX_ITEMS:,} strings, arrays and objects")
        if commas >= MAX_VALUES:
            raise ValueError(f"it is over the limit of {MAX_VALUES:,} values")


def _pieces(utf8: bytes) -> Iterator[bytes]:
    """Small pieces keep the memory, and each hold on the interpreter, small. None ends inside an escape."""
    start = 0
    while piece := utf8[start : start + _PIECE_BYTES]:
        backslashes = len(piece) - len(piece.rstrip(b"\\"))
        end = start + len(piece) + backslashes % 2
        yield utf8[start:end]
        start = end
