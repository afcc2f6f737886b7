"""Finds the lines of a text that `defer` patterns match, and writes such patterns for a line that was seen to change.

Patterns run on RE2, whose time grows only linearly with the text, so that none can make a request slow.
"""

import calendar
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from preheat.utils.patterns import compile_line_pattern

_MAX_SUGGESTED_LINES = 8
_MAX_TRIES = 16  # each try of a pattern reads the whole text
_MAX_PATTERN_WORDS = 16
_ENOUGH_WORDS = 6  # this many words name a line well enough, if no other line starts with them
_MAX_WORD_CHARACTERS = 48  # of a longer word, such as a sentence with no spaces, only the start is spelled out
_MIN_VALUE_CHARACTERS = 8  # a shorter value, such as an hour, may stand in other lines by chance

_WORD = re.compile(r"""([\s:=<>"'`()\[\],]*)([^\s:=<>"'`()\[\],]+)""")
_SPECIAL_CHARACTER = re.compile(r"[\\.+*?()|\[\]{}^$]")
_NUMBER = re.compile(r"[0-9]+([-./+][0-9]+)*\.?")
_DATE_NAMES = {*calendar.day_name, *calendar.day_abbr, *calendar.month_name, *calendar.month_abbr, "AM", "PM"}


def matching_lines(text: str, patterns: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yields the start and the end of each line in which a pattern matches. The end is before the line break."""
    regex = _compile_any_of(tuple(patterns))
    # RE2 works on bytes, and would encode a string anew for each search. `$` is to match before a CR LF too.
    encoded = text.replace("\r\n", "\n\n").encode()
    byte_position = position = 0
    while byte_position < len(encoded) and (match := regex.search(encoded, byte_position)):
        byte_start = max(encoded.rfind(b"\n", byte_position, match.start()) + 1, byte_position)
        byte_end = encoded.find(b"\n", match.end())
        if byte_end < 0:
            byte_end = len(encoded)
        start = position + len(encoded[byte_position:byte_start].decode())
        end = start + len(encoded[byte_start:byte_end].decode())
        if end > start:
            yield start, end
        byte_position, position = byte_end + 1, end + 1


def line_around(text: str, position: int) -> tuple[int, int]:
    """Returns the start and the end of the line that has this position."""
    end = text.find("\n", position)
    return text.rfind("\n", 0, position) + 1, len(text) if end < 0 else end


def suggest_patterns(text: str, position: int) -> tuple[str, ...]:
    """Returns patterns for the line that changes at `position`, and for other lines with the value that stands there.

    They match no other line of the text. The result is empty if the line cannot be told from the others.
    """
    start, end = line_around(text, position)
    columns_by_line = {(start, end): position - start}
    value = _word_at(text[start:end], position - start)
    found = text.find(value, end) if len(value) >= _MIN_VALUE_CHARACTERS else -1
    while found >= 0 and len(columns_by_line) < _MAX_SUGGESTED_LINES:
        start, end = line_around(text, found)
        columns_by_line[start, end] = found - start
        found = text.find(value, end)

    wanted_starts = {start for start, _ in columns_by_line}
    patterns: dict[str, None] = {}
    tries_left = _MAX_TRIES
    for (start, end), column in columns_by_line.items():
        for pattern in islice(_candidate_patterns(text[start:end], column), tries_left):
            tries_left -= 1
            starts = {start for start, _ in islice(matching_lines(text, [pattern]), len(wanted_starts) + 1)}
            if start in starts and starts <= wanted_starts:
                patterns[pattern] = None
                break
        if not patterns:
            return ()  # the later lines are of no use without the first
    return tuple(patterns)


@lru_cache(maxsize=64)
def _compile_any_of(patterns: tuple[str, ...]) -> Any:
    return compile_line_pattern("|".join(f"(?:{pattern})" for pattern in patterns))


def _word_at(line: str, column: int) -> str:
    return next((word[2] for word in _WORD.finditer(line) if word.end() > column), "")


def _candidate_patterns(line: str, column: int) -> Iterator[str]:
    """Yields ever longer patterns for the start of a line. They spell out its words, but not the values among them."""
    pattern = "^"
    has_literal_word = False
    end = 0
    for count, match in enumerate(islice(_WORD.finditer(line), _MAX_PATTERN_WORDS)):
        separator, word = match.groups()
        end = match.end()
        pattern += _escape(separator)
        is_changed = match.start(2) <= column <= end
        fixed_start = word[: min(column - match.start(2), _MAX_WORD_CHARACTERS)] if is_changed else ""
        if fixed_start.isalpha() and not fixed_start.isascii():  # a script with no spaces between its words
            yield pattern + fixed_start
        is_value = is_changed or word in _DATE_NAMES or re.search(r"[0-9/\\]", word) or len(word) > _MAX_WORD_CHARACTERS
        if has_literal_word and (is_value or count >= _ENOUGH_WORDS):
            yield pattern
        pattern += _value_pattern(word) if is_value else _escape(word)
        has_literal_word |= not is_value and any(map(str.isalpha, word))
    rest = line[end:].rstrip("\r")
    yield pattern if _WORD.search(rest) else f"{pattern}{_escape(rest)}$"


def _value_pattern(word: str) -> str:
    if _NUMBER.fullmatch(word):
        return re.sub(r"[0-9]+", r"\\d+", _escape(word))
    return r"\S*\d\S*" if re.search(r"[0-9]", word) and "/" not in word else r"\S+"


def _escape(text: str) -> str:
    """Escapes only what has to be, since a person reads the pattern. `re.escape` would escape spaces too."""
    return _SPECIAL_CHARACTER.sub(r"\\\g<0>", text)
