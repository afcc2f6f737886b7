"""A spelling is the text that a model writes around a value, with slots for what varies: `<function={name}>`.

A grammar writes a spelling exactly. A reader takes it atom by atom, and allows any white space between the atoms.
"""

import re
from functools import lru_cache
from itertools import pairwise

from preheat.text.grammar_builder import GrammarBuilder
from preheat.text.scanner import Reading, Scanner

NAME = "{name}"
"""This slot holds the name of the tool."""
ID = "{id}"
"""This slot holds an id that the model makes up for its call."""
INDEX = "{index}"
"""This slot holds the number of the call."""
KEY = "{key}"
"""This slot holds the name of a parameter."""

SLOT = re.compile(r"\{(?:name|id|index|key)\}")
MARKER = re.compile(r"<[^<>\[\]{}\s]+>|\[/?[A-Z][A-Z_ ]+\]")
"""This matches what tokenizers tend to hold as one token, such as `<|channel|>` or `[TOOL_CALLS]`."""

_ATOM_OR_SPACE = re.compile(rf'{SLOT.pattern}|{MARKER.pattern}|\s+|"?>(?!>)|(?:(?!{SLOT.pattern}|{MARKER.pattern})\S)+')
_MAX_SLOT_CHARACTERS = 256  # this keeps other text from being held back for long
_SLOT_EXPRESSIONS = {ID: "/[a-zA-Z0-9]{9}/", INDEX: "/[0-9]{1,4}/", KEY: "/[a-zA-Z_][a-zA-Z0-9_]{0,63}/"}


def pieces(spelling: str) -> list[str]:
    """Cuts a spelling into its atoms and the white space between them. An atom is a marker, a slot or other text."""
    return _ATOM_OR_SPACE.findall(spelling)


@lru_cache(maxsize=1024)
def atoms(spelling: str) -> tuple[str, ...]:
    return tuple(piece for piece in pieces(spelling) if not piece.isspace())


def common_start(first: str, second: str) -> str:
    """Returns the whole atoms, and the white space, with which both spellings begin."""
    common = []
    for piece, other_piece in zip(pieces(first), pieces(second), strict=False):
        if piece != other_piece:
            break
        common.append(piece)
    return "".join(common)


def read_spelling(scanner: Scanner, spelling: str) -> Reading[dict[str, str] | None]:
    """Passes a spelling, and returns what its slots held. If it does not come next, this passes nothing."""
    start = scanner.position
    slots = {}
    for atom, next_atom in pairwise([*atoms(spelling), " "]):
        if SLOT.fullmatch(atom):
            yield from scanner.skip_space()
            slots[atom] = yield from scanner.read_run(_slot_characters(atom, next_atom[0]))
            is_read = bool(slots[atom])
        else:
            is_read = yield from scanner.accept(atom)
        if not is_read:
            scanner.position = start
            return None
    return slots


def spelling_expression(builder: GrammarBuilder, spelling: str, slot: str = NAME, value: str = NAME) -> str:
    """Returns a grammar expression for a spelling, with a value in one of its slots. The others are left free."""
    expressions = []
    text = ""
    for piece in pieces(spelling):
        if piece == slot:
            text += value
        elif piece in _SLOT_EXPRESSIONS:
            expressions += [builder.spelled(text), _SLOT_EXPRESSIONS[piece]]
            text = ""
        else:
            text += piece
    return " ".join([*expressions, builder.spelled(text)])


def _slot_characters(slot: str, follower: str) -> re.Pattern[str]:
    """Returns the pattern of what a slot may hold, given the character that comes after it."""
    excluded = r"\n<>" if slot == KEY else r'\s"\\<>\[({'
    return re.compile(rf"[^{excluded}{re.escape(follower)}]{{0,{_MAX_SLOT_CHARACTERS}}}")
