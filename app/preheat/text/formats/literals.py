"""Models write values as JSON, as Python does, or in a mix of the two. This module turns any of them into JSON.

It also takes bare keys, `=` for `:`, round brackets, and a family's own quotation mark, as in `{city:<|"|>Oslo<|"|>}`.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from preheat.text.scanner import Reading, Scanner, TextSink, finish
from preheat.utils.safe_json import MAX_DEPTH, parse_json

PYTHON_QUOTES = ('"', "'")
CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
"""This maps each way of writing a constant to JSON's."""

_CLOSING_BRACKETS = {"{": "}", "[": "]", "(": ")"}
_BARE_KEY = re.compile(r"""[^\n:=,(){}\[\]<"']{0,256}""")
_BARE_VALUE = re.compile(r"""[^\s,(){}\[\]<"']{0,256}""")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_HEX_DIGITS = {"x": 2, "u": 4, "U": 8}
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "b": "\b", "f": "\f", "\\": "\\", "/": "/", '"': '"', "'": "'"}


def json_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def escaped(text: str) -> str:
    """Returns a text as it stands inside a JSON string."""
    return json_string(text)[1:-1]


def parse_literal(text: str, quotes: Sequence[tuple[str, str]] = ()) -> Any:
    """Returns the value that a whole text spells, or raises `ValueError`. A bare word spells none."""
    scanner = Scanner(text, is_complete=True)
    parts: list[str] = []
    is_value = finish(LiteralReader(scanner, parts.append, quotes, allows_bare_words=False).read_value())
    if not is_value or finish(scanner.peek()):
        raise ValueError("it is no literal")
    return parse_json("".join(parts))


class LiteralReader:
    """A reader gives its sink the JSON of what it reads. Each method returns whether that was whole and well formed."""

    def __init__(
        self,
        scanner: Scanner,
        sink: TextSink,
        quotes: Sequence[tuple[str, str]] = (),
        *,
        allows_bare_words: bool = True,
    ) -> None:
        """`quotes` has the family's own pairs of quotation marks, between which nothing is escaped."""
        self._scanner = scanner
        self._sink = sink
        self._quotes = [*quotes, *((quote, quote) for quote in PYTHON_QUOTES)]
        self._allows_bare_words = allows_bare_words

    def read_value(self, depth: int = 0, *, is_argument: bool = False) -> Reading[bool]:
        """Reads any value. `is_argument` says that it stands directly in the round brackets of a call."""
        character = yield from self._scanner.peek()
        if character in _CLOSING_BRACKETS:
            return (yield from self.read_container(depth, has_keys=character == "{"))
        is_whole = yield from self._read_string(is_argument=is_argument)
        if is_whole is not None:
            return is_whole
        word = yield from self._scanner.read_run(_BARE_VALUE)
        if word in CONSTANTS or _NUMBER.fullmatch(word):
            self._sink(CONSTANTS.get(word, word))
            return True
        if word and self._allows_bare_words:
            self._sink(json_string(word))
            return True
        return False

    def read_container(self, depth: int = 0, *, has_keys: bool) -> Reading[bool]:
        """Reads an object or an array, in whichever brackets come next."""
        scanner = self._scanner
        if depth >= MAX_DEPTH:
            return False
        closing = _CLOSING_BRACKETS[(yield from scanner.take(1))]
        self._sink("{" if has_keys else "[")
        separator = ""
        while not (yield from scanner.accept(closing)):
            self._sink(separator)
            separator = ", "
            if has_keys and not (yield from self._read_key()):
                return False
            if not (yield from self.read_value(depth + 1, is_argument=has_keys and closing == ")")):
                return False
            if not (yield from scanner.accept(",")) and (yield from scanner.peek()) != closing:
                return False
        self._sink("}" if has_keys else "]")
        return True

    def _read_key(self) -> Reading[bool]:
        is_whole = yield from self._read_string()
        if is_whole is None:
            yield from self._scanner.skip_space()
            key = (yield from self._scanner.read_run(_BARE_KEY)).rstrip()
            is_whole = bool(key)
            self._sink(json_string(key) if key else "")
        if not is_whole or not ((yield from self._scanner.accept(":")) or (yield from self._scanner.accept("="))):
            return False
        self._sink(": ")
        return True

    def _read_string(self, *, is_argument: bool = False) -> Reading[bool | None]:
        """Reads a string in any quotation marks. The result is None if no string comes next."""
        closing = yield from self._accept_quote()
        if closing is None:
            return None
        self._sink('"')
        stops = (closing, "\\") if closing in PYTHON_QUOTES else (closing,)
        while stop := (yield from self._scanner.read_until(stops, self._emit_text)):
            if stop == "\\":
                yield from self._read_escape()
            elif is_argument and not (yield from self._sees_end_of_argument()):
                self._emit_text(stop)  # some templates, and so their models, do not escape a quotation mark
            else:
                self._sink('"')
                return True
        return False

    def _accept_quote(self) -> Reading[str | None]:
        """Passes an opening quotation mark, and returns the one that closes it."""
        for opening, closing in self._quotes:
            if (yield from self._scanner.accept(opening)):
                return closing
        return None

    def _read_escape(self) -> Reading[None]:
        """Reads what follows a backslash. As in Python, a backslash that starts no escape stands for itself."""
        scanner = self._scanner
        letter = yield from scanner.take(1)
        start = scanner.position
        if letter in _HEX_DIGITS:
            digits = yield from scanner.take(_HEX_DIGITS[letter])
            if re.fullmatch(rf"[0-9a-fA-F]{{{_HEX_DIGITS[letter]}}}", digits) and int(digits, 16) <= 0x10FFFF:
                is_surrogate = 0xD800 <= int(digits, 16) <= 0xDFFF  # JSON joins a pair of them
                self._sink(f"\\u{digits[-4:]}" if is_surrogate else escaped(chr(int(digits, 16))))
                return
            scanner.position = start
        self._emit_text(_ESCAPES.get(letter, f"\\{letter}"))

    def _sees_end_of_argument(self) -> Reading[bool]:
        """Returns whether the next argument or the end of the call comes next. It passes nothing."""
        scanner = self._scanner
        start = scanner.position
        has_comma = yield from scanner.accept(",")
        if (yield from scanner.accept_or_end(")")):
            is_end = yield from self._sees_end_of_call()
        else:
            is_end = has_comma and (yield from self._accept_word_before("="))
        scanner.position = start
        return is_end

    def _sees_end_of_call(self) -> Reading[bool]:
        """Returns whether the bracket just passed is followed by the end of the list, a marker or another call."""
        if (yield from self._scanner.sees(("]", "<"))):
            return True
        yield from self._scanner.accept(",")
        return (yield from self._accept_word_before("("))

    def _accept_word_before(self, character: str) -> Reading[bool]:
        yield from self._scanner.skip_space()
        word = yield from self._scanner.read_run(_BARE_KEY)
        return len(word.split()) == 1 and (yield from self._scanner.accept_or_end(character))

    def _emit_text(self, text: str) -> None:
        self._sink(escaped(text))
