"""Finds the lines of a text that `defer` patterns match, and writes such patterns for a line that was seen to change.

Patterns run on RE2, whose time grows only linearly with the text, so that none can make a request slow.
"""

import calendar
import heapq
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from preheat.utils.patterns import compile_pattern, spans_lines

_MAX_SUGGESTED_LINES = 8
_MAX_TRIES = 16  # each try of a pattern reads the whole text
_EXAMINED_CHARACTERS = 200  # of a line. This bounds a pattern's length, and the time that `_WORD` takes
_MAX_PATTERN_WORDS = 16
_ENOUGH_WORDS = 6  # this many words name a line well enough, if no other line starts with them
_MAX_WORD_CHARACTERS = 48  # of a longer word, such as a sentence with no spaces, only the start is spelled out
_MIN_VALUE_CHARACTERS = 8  # a shorter value, such as an hour, may stand in other lines by chance

_WORD = re.compile(r"""([\s:=<>"'`()\[\],]*)([^\s:=<>"'`()\[\],]+)""")
_SPECIAL_CHARACTER = re.compile(r"[\\.+*?()|\[\]{}^$]")
_NUMBER = re.compile(r"[0-9]+([-./+][0-9]+)*\.?")
_DATE_NAMES = {*calendar.day_name, *calendar.day_abbr, *calendar.month_name, *calendar.month_abbr, "AM", "PM"}


def matching_lines(text: str, patterns: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Yields the start and the end of each line, or run of lines, that a pattern matches in, without the last break."""
    # RE2 works on bytes, and would encode a string anew for each search. `$` is to match before a CR LF too.
    encoded = text.replace("\r\n", "\n\n").encode()
    reached = 0
    for start, end in heapq.merge(*(_matches(encoded, regex) for regex in _compile(tuple(patterns)))):
        if end > reached:  # the two kinds of pattern may match in the same lines
            if start < reached:
                start = reached + (2 if text.startswith("\r\n", reached) else 1)
            reached = end
            if end > start:
                yield start, end


def _matches(encoded: bytes, regex: Any) -> Iterator[tuple[int, int]]:
    """Yields each match, widened to whole lines, in characters."""
    byte_position = position = 0
    while byte_position < len(encoded) and (match := regex.search(encoded, byte_position)):
        byte_start = max(encoded.rfind(b"\n", byte_position, match.start()) + 1, byte_position)
        byte_end = encoded.find(b"\n", max(match.end() - 1, match.start()))
        if byte_end < 0:
            byte_end = len(encoded)
        start = position + len(encoded[byte_position:byte_start].decode())
        end = start + len(encoded[byte_start:byte_end].decode())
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
    value, changed_index = _value_at(text[start:end], position - start)
    found = text.find(value, end) if len(value) >= _MIN_VALUE_CHARACTERS else -1
    while found >= 0 and len(columns_by_line) < _MAX_SUGGESTED_LINES:
        start, end = line_around(text, found)
        columns_by_line[start, end] = found - start + changed_index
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
def _compile(patterns: tuple[str, ...]) -> list[Any]:
    """Returns one regex for the patterns that stay within a line, and one for the others, where there are any."""
    by_kind = {kind: [pattern for pattern in patterns if spans_lines(pattern) == kind] for kind in (False, True)}
    return [
        compile_pattern("|".join(f"(?:{pattern})" for pattern in of_kind), across_lines=kind)
        for kind, of_kind in by_kind.items()
        if of_kind
    ]


def _value_at(line: str, column: int) -> tuple[str, int]:
    """Returns the word at a column, and the column within it. Of a path, it takes no folder after the changed one."""
    skipped = max(column - _EXAMINED_CHARACTERS, 0)
    line, column = line[skipped : column + _EXAMINED_CHARACTERS], column - skipped
    match = next((match for match in _WORD.finditer(line) if match.end() > column), None)
    if match is None:
        return "", 0
    index = max(column - match.start(2), 0)
    word = match[2]
    return word[:index] + word[index:].partition("/")[0], index


def _candidate_patterns(line: str, column: int) -> Iterator[str]:
    """Yields ever longer patterns for the start of a line. They spell out its words, but not the values among them."""
    is_cut = len(line) > _EXAMINED_CHARACTERS
    line = line[:_EXAMINED_CHARACTERS]
    pattern = "^"
    has_literal_word = False
    by_fixed_folders = None
    end = 0
    for count, match in enumerate(islice(_WORD.finditer(line), _MAX_PATTERN_WORDS)):
        separator, word = match.groups()
        end = match.end()
        pattern += _escape(separator)
        is_changed = match.start(2) <= column <= end
        fixed_start = word[: min(column - match.start(2), _MAX_WORD_CHARACTERS)] if is_changed else ""
        if fixed_start.isalpha() and not fixed_start.isascii():  # a script with no spaces between its words
            yield pattern + fixed_start
        if is_changed and (folders := word[: column - match.start(2)].rpartition("/")[0]):
            by_fixed_folders = f"{pattern}{_escape(folders)}/"
        is_value = is_changed or word in _DATE_NAMES or re.search(r"[0-9/\\]", word) or len(word) > _MAX_WORD_CHARACTERS
        if has_literal_word and (is_value or count >= _ENOUGH_WORDS):
            yield pattern
        pattern += _value_pattern(word) if is_value else _escape(word)
        has_literal_word |= not is_value and any(map(str.isalpha, word))
    rest = line[end:].rstrip("\r")
    yield pattern if is_cut or _WORD.search(rest) else f"{pattern}{_escape(rest)}$"
    if by_fixed_folders:
        yield by_fixed_folders


def _value_pattern(word: str) -> str:
    if _NUMBER.fullmatch(word):
        return re.sub(r"[0-9]+", r"\\d+", _escape(word))
    return r"\S*\d\S*" if re.search(r"[0-9]", word) and "/" not in word else r"\S+"


def _escape(text: str) -> str:
    """Escapes only what has to be, since a person reads the pattern. `re.escape` would escape spaces too."""
    return _SPECIAL_CHARACTER.sub(r"\\\g<0>", text)
