"""Translates a schema's regular expressions, which are JavaScript's, for engines that do not backtrack."""

import re
from typing import NamedTuple

# A token is a character class, an escape, a counted repetition, the opening of a look-ahead, or one character.
# A class that is never closed takes the rest of the pattern, so that nothing is scanned twice.
_TOKEN = re.compile(
    r"\[(?:\\.|\[:[a-z]+:\]|[^\]\\])*+\]?|\\[pPux]\{[\w=]*\}|\\.|\{\d+,?\d*\}|\(\?[=!]|.", re.DOTALL | re.ASCII
)
_CLASS_TOKEN = re.compile(r"\[:[a-z]+:\]|\\[dswDSW]-|-\\[dswDSW]|\\.|.", re.DOTALL)

# JavaScript takes these for plain characters, where other engines see an error or an operator.
_ESCAPES = {r"\0": r"\x00", r"\<": "<", r"\>": ">"}
_OUTSIDE_A_CLASS = _ESCAPES | {"{": r"\{", "[^]": r"[\s\S]"}
_INSIDE_A_CLASS = (
    _ESCAPES
    | {"[": r"\[", "&": r"\&", "~": r"\~", r"\b": r"\x08"}
    | {rf"\{letter}-": rf"\{letter}\-" for letter in "dswDSW"}
    | {rf"-\{letter}": rf"\-\{letter}" for letter in "dswDSW"}
)


class SplitPattern(NamedTuple):
    """A string matches a pattern if it matches `body` and all that is `required`, and nothing that is `forbidden`."""

    body: str
    required: list[str]
    forbidden: list[str]


def split_pattern(pattern: str) -> SplitPattern:
    """Respells a pattern, and takes off the look-aheads at its start, as in `^(?=.*\\d)(?!.* ).{8,}$`.

    Each of those is a pattern of its own for the same string. A look-around anywhere else stays in the body.
    """
    tokens = [_respell(token) for token in _TOKEN.findall(pattern)]
    terms = _terms(tokens)
    look_aheads: dict[str, list[str]] = {"(?=": [], "(?!": []}
    if terms[:1] == [["^"]] and ["|"] not in terms:
        while len(terms) > 1 and terms[1][0] in look_aheads and terms[1][-1] == ")":
            opener, *inside, _ = terms.pop(1)
            look_aheads[opener].append(f"^(?:{''.join(inside)})")
    body = "".join(token for term in terms for token in term)
    return SplitPattern(body, look_aheads["(?="], look_aheads["(?!"])


def _respell(token: str) -> str:
    is_class = token.startswith("[") and token.endswith("]")
    if token in _OUTSIDE_A_CLASS or not is_class:
        return _OUTSIDE_A_CLASS.get(token, token)
    members = _CLASS_TOKEN.findall(token[1:-1])
    return "[" + "".join(_INSIDE_A_CLASS.get(member, member) for member in members) + "]"


def _terms(tokens: list[str]) -> list[list[str]]:
    """Gathers tokens into terms. A term is a whole group with its repetition, or one token outside any group."""
    terms: list[list[str]] = []
    depth = 0
    for token in tokens:
        repeats_a_group = token[0] in "?*+{" and terms and terms[-1][-1] == ")"
        if depth > 0 or repeats_a_group:
            terms[-1].append(token)
        else:
            terms.append([token])
        depth += token.startswith("(") - (token == ")")
    return terms
