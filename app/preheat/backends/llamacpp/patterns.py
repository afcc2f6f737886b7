"""Rewrites a JSON Schema's regular expression in the few forms that llama.cpp's grammars take.

llama.cpp matches a pattern against a string's JSON spelling, knows no `\\d` or `(?:`, and gives up at 2,000
repetitions. The result has only classes, groups, alternatives and counted repetitions, and spells escapes as JSON does.
"""

import re
import sys
from collections.abc import Iterable, Sequence
from re import _parser  # type: ignore[attr-defined]
from typing import Any

MOST_REPETITIONS = 1999

Ranges = list[tuple[int, int]]

_STEP = 1000
_LONGEST_BOUND = 32 * _STEP  # each step nests a group
_LONGEST_RESULT = 200_000
_EVERYTHING: Ranges = [(0, sys.maxunicode)]
_CATEGORIES: dict[str, Ranges] = {
    "DIGIT": [(0x30, 0x39)],
    "WORD": [(0x30, 0x39), (0x41, 0x5A), (0x5F, 0x5F), (0x61, 0x7A)],
    "SPACE": [(0x09, 0x0D), (0x20, 0x20)],
}
_ESCAPED = {0x22: '"', 0x5C: "\\", 0x0A: "n", 0x0D: "r", 0x09: "t"}
_NOT_LITERAL: Ranges = [(0, 0x1F), (0x22, 0x22), (0x5C, 0x5C), (0x7F, 0x7F), (0xD800, 0xDFFF)]
_NAMED_GROUP = re.compile(r"\(\?<(?![=!])\w+>")


class UnsupportedPattern(Exception):
    pass


def rewrite(pattern: str, shortest: int = 0, longest: int | None = None) -> str:
    """The lengths are applied where the pattern is one repeated class. Raises `UnsupportedPattern`."""
    try:
        parsed = _parser.parse(_NAMED_GROUP.sub("(?:", pattern))
        if parsed.state.flags & ~re.UNICODE:
            raise UnsupportedPattern("it sets flags")
        return f"^{_anchored(_with_lengths(list(parsed), shortest, longest))}$"
    except (re.error, OverflowError, RecursionError) as error:
        raise UnsupportedPattern(str(error)) from None


def any_string(shortest: int, longest: int | None) -> str:
    return f"^{_repeat(_characters(_EVERYTHING), shortest, longest)}$"


def _with_lengths(items: list[Any], shortest: int, longest: int | None) -> list[Any]:
    if [str(kind) for kind, _ in items] != ["AT", "MAX_REPEAT", "AT"]:
        return items
    kind, (fewest, most, body) = items[1]
    if body.getwidth() != (1, 1):
        return items
    return [items[0], (kind, (max(fewest, shortest), most if longest is None else min(most, longest), body)), items[2]]


def _anchored(items: Sequence[Any], *, open_start: bool = True, open_end: bool = True) -> str:
    """A pattern matches anywhere unless it is anchored, so an open end takes any text."""
    items = list(items)
    if items and str(items[0][0]) == "AT" and "BEGINNING" in str(items[0][1]):
        items, open_start = items[1:], False
    if items and str(items[-1][0]) == "AT" and "END" in str(items[-1][1]):
        items, open_end = items[:-1], False
    if len(items) == 1 and str(items[0][0]) in ("BRANCH", "SUBPATTERN"):
        kind, argument = items[0]
        branches = argument[1] if str(kind) == "BRANCH" else [_group_body(argument)]
        return _either(_anchored(branch, open_start=open_start, open_end=open_end) for branch in branches)
    any_text = _repeat(_characters(_EVERYTHING), 0, None)
    return any_text * open_start + _sequence(items) + any_text * open_end


def _sequence(items: Iterable[Any]) -> str:
    return _checked("".join(_item(str(kind), argument) for kind, argument in items))


def _item(kind: str, argument: Any) -> str:
    match kind:
        case "LITERAL":
            return _characters([(argument, argument)])
        case "NOT_LITERAL":
            return _characters(_without(_EVERYTHING, [(argument, argument)]))
        case "ANY":
            return _characters(_without(_EVERYTHING, [(0x0A, 0x0A), (0x0D, 0x0D)]))
        case "IN":
            return _characters(_class_ranges(argument))
        case "BRANCH":
            return _either(map(_sequence, argument[1]))
        case "SUBPATTERN":
            return _sequence(_group_body(argument))
        case "MAX_REPEAT" | "MIN_REPEAT":
            fewest, most, body = argument
            return _repeat(_sequence(body), fewest, None if most == _parser.MAXREPEAT else most)
    raise UnsupportedPattern("it has a look-around, a back-reference or an anchor inside it")


def _group_body(argument: Any) -> Any:
    _, added_flags, removed_flags, body = argument
    if added_flags or removed_flags:
        raise UnsupportedPattern("it sets flags")
    return body


def _either(alternatives: Iterable[str]) -> str:
    listed = list(alternatives)
    group = f"({'|'.join(filter(None, listed))})" if any(listed) else ""
    return group if all(listed) else _repeat(group, 0, 1)


def _repeat(body: str, fewest: int, most: int | None) -> str:
    """Long repetitions go in steps that leave one way to match, since a grammar follows every way at once."""
    if not body or most == 0:
        return ""
    if fewest > _LONGEST_BOUND or (most is not None and most < fewest):
        raise UnsupportedPattern("no string of a usable length matches it")
    step = f"({body}){{{_STEP}}}"
    if fewest >= _STEP:
        return _checked(step + _repeat(body, fewest - _STEP, None if most is None else most - _STEP))
    if most is None or most > _LONGEST_BOUND:  # the finished reply is checked against such a bound
        return f"({body}){{{fewest},}}"
    if most <= MOST_REPETITIONS:
        return f"({body}){{{fewest},{most}}}"
    return _checked(_either([_repeat(body, fewest, _STEP - 1), step + _repeat(body, 0, most - _STEP)]))


def _checked(result: str) -> str:
    if len(result) > _LONGEST_RESULT:
        raise UnsupportedPattern("it is too large")
    return result


def _class_ranges(members: Sequence[Any]) -> Ranges:
    ranges: Ranges = []
    for kind, argument in members:
        if str(kind) == "LITERAL":
            ranges.append((argument, argument))
        elif str(kind) == "RANGE":
            ranges.append(argument)
        elif str(kind) == "CATEGORY":
            category = _CATEGORIES[str(argument).rpartition("_")[2]]
            ranges += _without(_EVERYTHING, category) if "NOT" in str(argument) else category
    return _without(_EVERYTHING, ranges) if str(members[0][0]) == "NEGATE" else ranges


def _without(ranges: Ranges, removed: Ranges) -> Ranges:
    for first, last in removed:
        halves = (half for low, high in ranges for half in ((low, min(high, first - 1)), (max(low, last + 1), high)))
        ranges = [(low, high) for low, high in halves if low <= high]
    return ranges


def _characters(ranges: Ranges) -> str:
    """Returns a pattern for the JSON spelling of one character from these ranges."""
    plain = _without(ranges, _NOT_LITERAL)
    escapes = [letter for code, letter in _ESCAPED.items() if any(low <= code <= high for low, high in ranges)]
    spellings = [_bracketed(plain)] if plain else []
    if escapes:
        spellings.append(_bracketed([(0x5C, 0x5C)]) + _bracketed([(ord(letter),) * 2 for letter in escapes]))
    if not spellings:
        raise UnsupportedPattern("it requires a control character")
    return spellings[0] if len(spellings) == 1 else _either(spellings)


def _bracketed(ranges: Iterable[tuple[int, ...]]) -> str:
    def spell(code: int) -> str:
        if code < 0x80:
            return chr(code) if chr(code).isalnum() else f"\\x{code:02X}"
        return f"\\U{code:08X}"

    return "[" + "".join(spell(low) if low == high else f"{spell(low)}-{spell(high)}" for low, high in ranges) + "]"
