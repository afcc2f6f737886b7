"""These functions parse untrusted JSON within limits, and handle large texts without holding up other threads.

`json.loads` and `json.dumps` keep the global interpreter lock (GIL) until they are done, so running them in a thread
would not spare the event loop. For large texts, the functions here release the GIL many times a second.
"""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from preheat.utils.units import KIB

MAX_DEPTH = 64
"""At most this many arrays and objects may lie inside one another."""
MAX_ITEMS = 300_000
"""This limit counts strings, keys, arrays and objects, each of which takes far more memory than its bytes."""
MAX_VALUES = 2_000_000
"""This limit counts numbers too, of which a prompt of token ids has many."""
LARGE_BYTES = 256 * KIB
"""A text of this size or less is parsed or written in a few milliseconds, whatever it holds."""

_PIECE_BYTES = 64 * KIB
"""A large text is worked on in pieces of this size, which bounds the memory used and each hold on the GIL."""
_ALL_BUT_PUNCTUATION = bytes(byte for byte in range(256) if byte not in b'"[]{},')
_SURROGATE = re.compile("[\ud800-\udfff]")


def parse_json(data: bytes | str) -> Any:
    """Parses untrusted JSON, in any Unicode encoding. Half a surrogate pair becomes U+FFFD.

    If the text is invalid or over a limit, this raises `ValueError` with a message for the text's sender.
    """
    text = data if isinstance(data, str) else _decode(data)
    may_be_over_a_limit = len(text) > MAX_ITEMS or text.count("[") + text.count("{") > MAX_DEPTH
    if may_be_over_a_limit:
        depth = _StructureCounter().add(text)
        if depth > MAX_DEPTH:
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")
    value = load_json(text)
    may_have_surrogates = not text.isascii() or "\\ud" in text or "\\uD" in text
    return _without_surrogates(value) if may_have_surrogates else value


def check_together(texts: Sequence[str]) -> None:
    """Raises `ValueError` if these JSON texts, taken together, are over the limit on items or on values."""
    if sum(map(len, texts)) > MAX_ITEMS:
        counter = _StructureCounter()
        for text in texts:
            counter.add(text)


def load_json(text: bytes | str) -> Any:
    """Parses JSON with no limits. It allows a raw line break inside a string, which standard JSON does not."""
    if len(text) <= LARGE_BYTES:
        return json.loads(text, strict=False)
    # These hooks change no value. They are written in Python, so other threads can take the GIL at each call.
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
    """Returns a copy of a JSON value in which every string and key can be encoded as UTF-8."""
    if isinstance(value, str):
        if value.isascii():
            return value
        pieces = (value[start : start + _PIECE_BYTES] for start in range(0, len(value), _PIECE_BYTES))
        return "".join(map(_repair_surrogates, pieces))
    if isinstance(value, list):
        return [_without_surrogates(item) for item in value]
    if isinstance(value, dict):
        return {_without_surrogates(key): _without_surrogates(item) for key, item in value.items()}
    return value


def _repair_surrogates(text: str) -> str:
    """Joins the halves of a surrogate pair that were encoded one by one, and replaces a half that is alone."""
    if not _SURROGATE.search(text):
        return text
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


class _StructureCounter:
    """This counts items and values by their punctuation alone, so a text that is over a limit is never parsed."""

    def __init__(self) -> None:
        self._items = 0
        self._commas = 0

    def add(self, text: str) -> int:
        """Adds a text to the counts, and returns its greatest depth. Raises `ValueError` once a count is too high."""
        depth = 0
        greatest_depth = 0
        quotes_so_far = 0
        for piece in _split_outside_escapes(text):
            # Without escaped backslashes and quotes, every quote that is left opens or closes a string.
            unescaped = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
            punctuation = np.frombuffer(unescaped.translate(None, _ALL_BUT_PUNCTUATION), np.uint8)
            is_quote = punctuation == ord('"')
            starts_in_string = quotes_so_far % 2 == 1
            is_in_string = np.logical_xor.accumulate(is_quote) ^ starts_in_string  # true at an opening quote too
            quotes_so_far += int(np.count_nonzero(is_quote))
            strings_opened = int(np.count_nonzero(is_quote & is_in_string))

            outside_strings = punctuation[~(is_in_string | is_quote)]
            brackets = outside_strings[outside_strings != ord(",")]
            is_opening = (brackets == ord("[")) | (brackets == ord("{"))
            brackets_opened = int(np.count_nonzero(is_opening))
            brackets_closed = len(brackets) - brackets_opened

            depth_steps = is_opening.astype(np.int8) * 2 - 1  # 1 at an opening bracket, and -1 at a closing one
            greatest_rise = int(np.cumsum(depth_steps, dtype=np.int32).max(initial=0))
            greatest_depth = max(greatest_depth, depth + greatest_rise)
            depth += brackets_opened - brackets_closed

            self._items += strings_opened + brackets_opened
            self._commas += len(outside_strings) - len(brackets)
            self._check_limits()
        return greatest_depth

    def _check_limits(self) -> None:
        if self._items > MAX_ITEMS:
            raise ValueError(f"it is over the limit of {MAX_ITEMS:,} strings, arrays and objects")
        if self._commas >= MAX_VALUES:  # there is one value more than there are commas
            raise ValueError(f"it is over the limit of {MAX_VALUES:,} values")


def _split_outside_escapes(text: str) -> Iterator[bytes]:
    """Yields the text as pieces of UTF-8, none of which ends between a backslash and the character that it escapes."""
    start = 0
    while piece := text[start : start + _PIECE_BYTES]:
        end = start + len(piece)
        trailing_backslashes = len(piece) - len(piece.rstrip("\\"))
        if trailing_backslashes % 2 == 1:
            end += 1
        yield text[start:end].encode("utf-8", "surrogatepass")
        start = end
