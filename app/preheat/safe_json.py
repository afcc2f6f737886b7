"""Parses JSON from strangers into values that are safe to walk and to encode."""

import json
import re
from typing import Any

import numpy as np

MAX_DEPTH = 64

_NOT_STRUCTURE = bytes(byte for byte in range(256) if byte not in b'"[]{}')
# Escaped, and raw, by their first bytes, which are found many times faster than a pattern.
_SURROGATES = {b"\\": re.compile(rb"\\u[dD][89a-fA-F]"), b"\xed": re.compile(rb"\xed[\xa0-\xbf]")}


def parse_json(data: bytes | str) -> Any:
    """Half a surrogate pair becomes U+FFFD. Raises `ValueError`, with a message for the sender."""
    text = data if isinstance(data, str) else data.decode(json.detect_encoding(data), "surrogatepass")
    utf8 = text.encode("utf-8", "surrogatepass")
    if _depth(utf8) > MAX_DEPTH:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    value = json.loads(text, strict=False)  # a line break typed inside a string is text
    if any(first in utf8 and pattern.search(utf8) for first, pattern in _SURROGATES.items()):
        units = json.dumps(value, ensure_ascii=False).encode("utf-16", "surrogatepass")
        value = json.loads(units.decode("utf-16", "replace"))
    return value


def _depth(utf8: bytes) -> int:
    if utf8.count(b"[") + utf8.count(b"{") <= MAX_DEPTH:
        return 0
    unescaped = utf8.replace(b"\\\\", b"").replace(b'\\"', b"")
    marks = np.frombuffer(unescaped.translate(None, _NOT_STRUCTURE), np.uint8)
    is_quote = marks == ord('"')
    brackets = marks[~(np.logical_xor.accumulate(is_quote) | is_quote)]
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    return int(np.cumsum(opens.astype(np.int8) * 2 - 1, dtype=np.int32).max(initial=0))
