"""Recognizes the common causes of a divergence, which have a mend: a line that changes, and tools in another order."""

import re
from collections.abc import Collection

from preheat.events import Finding
from preheat.text.line_patterns import line_around, suggest_patterns

_MAX_SYSTEM_CHARACTERS = 1 << 18  # no pattern is suggested for a longer system text, since each is tried on it
_LONG_LINE_CHARACTERS = 400
_LINE_START_CHARACTERS = 8  # a line is recognized in another text by this many of its first characters
_SEARCHED_CHARACTERS = 4000
_NAME_START = re.compile(r"[\w.-]{0,256}\Z")
_NAME_END = re.compile(r"[\w.-]*")
_MAX_NAME_CHARACTERS = 256


def find_changing_line(system_text: str, position: int, other_rest: str, *, has_tools: bool) -> Finding | None:
    """Examines a system text that differs from another at `position`, where that one goes on with `other_rest`."""
    if len(system_text) > _MAX_SYSTEM_CHARACTERS:
        return None
    start, end = line_around(system_text, position)
    following = system_text[end:]
    if end - start > max(len(following), _LONG_LINE_CHARACTERS):
        return Finding("long_line")
    if not (following.strip() or has_tools):
        return None  # nothing follows the line that could hit
    # If the text was rewritten from here on, and not only in this line, moving the line gains nothing.
    other_starts = [line[:_LINE_START_CHARACTERS] for line in other_rest[:_SEARCHED_CHARACTERS].split("\n")[1:]]
    other_starts = [start for start in other_starts if len(start) == _LINE_START_CHARACTERS]
    nearby = following[:_SEARCHED_CHARACTERS]
    if following.strip() and other_starts and not any(f"\n{start}" in nearby for start in other_starts):
        return None
    patterns = suggest_patterns(system_text, position)
    return Finding("changing_line", patterns) if patterns else None


def find_reordered_tools(before: str, other_rest: str, names: Collection[str], own_tool: str) -> Finding | None:
    """Examines a difference inside a tool, whose text is `own_tool`, in a request whose tools have these names.

    The order has changed if the other prompt has, at this place, another of these tools, or another key of this one.
    """
    word_start = _NAME_START.search(before[-_MAX_NAME_CHARACTERS:])
    word_end = _NAME_END.match(other_rest)
    assert word_start, "it can match the empty text"
    assert word_end, "it can match the empty text"
    word = word_start[0] + word_end[0]
    is_key = other_rest.startswith('":', word_end.end()) and f'"{word}":' in own_tool
    return Finding("tool_order") if word in names or is_key else None
