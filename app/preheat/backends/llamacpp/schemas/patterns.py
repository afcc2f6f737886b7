"""Rewrites a JSON Schema's regular expression in the few forms that llama.cpp's grammars take.

llama.cpp matches a pattern against a string's JSON spelling, knows no `\\d` or `(?:`, and gives up at 2,000
repetitions. The result has only classes, groups, alternatives and counted repetitions, and spells escapes as JSON does.

The pattern is parsed by Python's own parser, whose tree is a sequence of (opcode, argument) nodes.
"""

import math
import re
import sys
from collections.abc import Iterable, Sequence
from re import _parser  # type: ignore[attr-defined]
from typing import Any, NamedTuple

MAX_REPETITIONS = 1999
"""llama.cpp compiles no repetition with a higher count than this."""
MAX_BOUND = 32_000
"""A longer repetition is written in steps up to this count. Each step nests a group."""

_Node = tuple[Any, Any]
_Ranges = list[tuple[int, int]]
"""A set of characters, as ranges of code points that include both their ends."""

_REPETITION_STEP = 1000  # a longer repetition is written as several of this length
_MAX_RESULT_LENGTH = 200_000
_NAMED_GROUP = re.compile(r"\(\?<(?![=!])\w+>")  # JavaScript's spelling, which Python's parser does not take


def _ranges(*spans: str) -> _Ranges:
    """Returns a set of characters. Each span is one character, or the first and the last of a range."""
    return [(ord(span[0]), ord(span[-1])) for span in spans]


_ALL_CHARACTERS: _Ranges = [(0, sys.maxunicode)]
_CATEGORIES = {"DIGIT": _ranges("09"), "WORD": _ranges("09", "AZ", "_", "az"), "SPACE": _ranges("\t\r", " ")}
# A JSON string cannot hold these as they are. Only those with an escape letter can be matched.
_NOT_LITERAL_IN_JSON: _Ranges = [*_ranges("\x00\x1f", '"', "\\", "\x7f"), (0xD800, 0xDFFF)]
_ESCAPE_LETTERS = {'"': '"', "\\": "\\", "\n": "n", "\r": "r", "\t": "t"}


class UnsupportedPattern(Exception):
    """The pattern has no form that llama.cpp takes. The message says why."""


class RewrittenPattern(NamedTuple):
    """A pattern that llama.cpp takes, with bounds on the length of the strings that it stands for."""

    pattern: str
    shortest: int
    longest: float


def rewrite_pattern(pattern: str, min_length: int = 0, max_length: int | None = None) -> RewrittenPattern:
    """Returns an anchored pattern for the JSON spellings of the same strings, or raises `UnsupportedPattern`.

    The bounds on the length are applied only if the pattern is one repeated character class.
    """
    try:
        parsed = _parser.parse(_NAMED_GROUP.sub("(?:", pattern))
        if parsed.state.flags & ~re.UNICODE:
            raise UnsupportedPattern("it sets flags")
        nodes = _with_length_bounds(list(parsed), min_length, max_length)
        shortest, longest = _parser.SubPattern(parsed.state, nodes).getwidth()
        is_closed = len(nodes) > 1 and _is_anchor(nodes[0], "BEGINNING") and _is_anchor(nodes[-1], "END")
        is_bounded = is_closed and longest <= MAX_BOUND
        return RewrittenPattern(f"^{_whole_string(nodes)}$", shortest, longest if is_bounded else math.inf)
    except (re.error, OverflowError, RecursionError) as error:
        raise UnsupportedPattern(str(error)) from None


def any_string_pattern(min_length: int, max_length: int | None) -> str:
    """Returns an anchored pattern for the JSON spelling of any string whose length is within these bounds."""
    return f"^{_repeat(_one_character(_ALL_CHARACTERS), min_length, max_length)}$"


def _with_length_bounds(nodes: list[_Node], min_length: int, max_length: int | None) -> list[_Node]:
    """Narrows the count of a pattern such as `^[a-z]+$` to the bounds. Any other pattern is returned as it is."""
    if [str(opcode) for opcode, _ in nodes] != ["AT", "MAX_REPEAT", "AT"]:
        return nodes
    start_anchor, (opcode, (min_count, max_count, body)), end_anchor = nodes
    if body.getwidth() != (1, 1):
        return nodes
    min_count = max(min_count, min_length)
    if max_length is not None:
        max_count = min(max_count, max_length)
    return [start_anchor, (opcode, (min_count, max_count, body)), end_anchor]


def _whole_string(sequence: Iterable[_Node], *, open_start: bool = True, open_end: bool = True) -> str:
    """Writes the nodes as a pattern that must match a whole string.

    A schema's pattern may match anywhere in the string, so an end that has no anchor is open, and takes any text.
    """
    nodes = list(sequence)
    if nodes and _is_anchor(nodes[0], "BEGINNING"):
        del nodes[0]
        open_start = False
    if nodes and _is_anchor(nodes[-1], "END"):
        del nodes[-1]
        open_end = False
    if len(nodes) == 1 and str(nodes[0][0]) in ("BRANCH", "SUBPATTERN"):  # each branch may have anchors of its own
        opcode, argument = nodes[0]
        branches = argument[1] if str(opcode) == "BRANCH" else [_group_body(argument)]
        return _either(_whole_string(branch, open_start=open_start, open_end=open_end) for branch in branches)
    any_text = _repeat(_one_character(_ALL_CHARACTERS), 0, None)
    before = any_text if open_start else ""
    after = any_text if open_end else ""
    return before + _sequence(nodes) + after


def _is_anchor(node: _Node, side: str) -> bool:
    opcode, argument = node
    return str(opcode) == "AT" and side in str(argument)


def _sequence(nodes: Iterable[_Node]) -> str:
    return _within_size_limit("".join(_write_node(str(opcode), argument) for opcode, argument in nodes))


def _write_node(opcode: str, argument: Any) -> str:
    match opcode:
        case "LITERAL":
            return _one_character([(argument, argument)])
        case "NOT_LITERAL":
            return _one_character(_without(_ALL_CHARACTERS, [(argument, argument)]))
        case "ANY":
            return _one_character(_without(_ALL_CHARACTERS, _ranges("\n", "\r")))
        case "IN":
            return _one_character(_class_ranges(argument))
        case "BRANCH":
            _, branches = argument
            return _either(map(_sequence, branches))
        case "SUBPATTERN":
            return _sequence(_group_body(argument))
        case "MAX_REPEAT" | "MIN_REPEAT":
            min_count, max_count, body = argument
            return _repeat(_sequence(body), min_count, None if max_count == _parser.MAXREPEAT else max_count)
    raise UnsupportedPattern("it has a look-around, a back-reference or an anchor inside it")


def _group_body(argument: Any) -> Any:
    _group_number, added_flags, removed_flags, body = argument
    if added_flags or removed_flags:
        raise UnsupportedPattern("it sets flags")
    return body


def _either(alternatives: Iterable[str]) -> str:
    """Writes a group of alternatives. An empty one is left out, and makes the group optional."""
    listed = list(alternatives)
    non_empty = [alternative for alternative in listed if alternative]
    if not non_empty:
        return ""
    group = f"({'|'.join(non_empty)})"
    return group if len(non_empty) == len(listed) else _repeat(group, 0, 1)


def _repeat(body: str, min_count: int, max_count: int | None) -> str:
    """Writes a counted repetition of `body`.

    A long one is split into steps that leave only one way to match, since a grammar follows every way at once.
    """
    if not body or max_count == 0:
        return ""
    if min_count > MAX_BOUND or (max_count is not None and max_count < min_count):
        raise UnsupportedPattern("no string of a usable length matches it")
    one_step = f"({body}){{{_REPETITION_STEP}}}"
    if min_count >= _REPETITION_STEP:
        max_left = None if max_count is None else max_count - _REPETITION_STEP
        return _within_size_limit(one_step + _repeat(body, min_count - _REPETITION_STEP, max_left))
    if max_count is None or max_count > MAX_BOUND:  # the finished reply is checked against so high a bound
        return f"({body}){{{min_count},}}"
    if max_count <= MAX_REPETITIONS:
        return f"({body}){{{min_count},{max_count}}}"
    under_one_step = _repeat(body, min_count, _REPETITION_STEP - 1)
    one_step_or_more = one_step + _repeat(body, 0, max_count - _REPETITION_STEP)
    return _within_size_limit(_either([under_one_step, one_step_or_more]))


def _within_size_limit(pattern: str) -> str:
    if len(pattern) > _MAX_RESULT_LENGTH:
        raise UnsupportedPattern("it is too large")
    return pattern


def _class_ranges(members: Sequence[_Node]) -> _Ranges:
    """Returns the characters that a class such as `[^a-z\\d]` matches."""
    ranges: _Ranges = []
    for opcode, argument in members:
        match str(opcode):
            case "LITERAL":
                ranges.append((argument, argument))
            case "RANGE":
                ranges.append(argument)
            case "CATEGORY":
                name = str(argument)  # such as CATEGORY_DIGIT or CATEGORY_NOT_DIGIT
                category = _CATEGORIES[name.rpartition("_")[2]]
                ranges += _without(_ALL_CHARACTERS, category) if "NOT" in name else category
    is_negated = str(members[0][0]) == "NEGATE"
    return _without(_ALL_CHARACTERS, ranges) if is_negated else ranges


def _without(ranges: _Ranges, removed: _Ranges) -> _Ranges:
    """Returns the characters of `ranges` that are not in `removed`."""
    for first_removed, last_removed in removed:
        remaining: _Ranges = []
        for low, high in ranges:
            if low < first_removed:
                remaining.append((low, min(high, first_removed - 1)))
            if high > last_removed:
                remaining.append((max(low, last_removed + 1), high))
        ranges = remaining
    return ranges


def _one_character(ranges: _Ranges) -> str:
    """Returns a pattern for the JSON spelling of any one of these characters."""
    spellings = []
    if literal := _without(ranges, _NOT_LITERAL_IN_JSON):
        spellings.append(_write_class(literal))
    letters = [letter for character, letter in _ESCAPE_LETTERS.items() if _contains(ranges, character)]
    if letters:
        spellings.append(_write_class(_ranges("\\")) + _write_class(_ranges(*letters)))
    if not spellings:
        raise UnsupportedPattern("it requires a control character")
    return spellings[0] if len(spellings) == 1 else _either(spellings)


def _contains(ranges: _Ranges, character: str) -> bool:
    return any(low <= ord(character) <= high for low, high in ranges)


def _write_class(ranges: _Ranges) -> str:
    """Writes a character class, with all but ASCII letters and digits as escapes, so that none is taken for syntax."""

    def spell(code: int) -> str:
        character = chr(code)
        if not character.isascii():
            return f"\\U{code:08X}"
        return character if character.isalnum() else f"\\x{code:02X}"

    return "[" + "".join(spell(low) if low == high else f"{spell(low)}-{spell(high)}" for low, high in ranges) + "]"
