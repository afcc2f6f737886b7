"""Compiles the regular expressions that operators write, for an engine that never backtracks."""

from typing import Any

import re2

_MAX_INSTRUCTIONS = 2000  # RE2's worst case takes this many steps for each byte of text


def compile_line_pattern(pattern: str) -> Any:
    """Returns an RE2 pattern for bytes, which matches within one line. Raises a `ValueError` that gives the cause."""
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.never_nl = True
    try:
        return re2.compile(f"(?m){pattern}".encode(), options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace").replace("(?m)", "")
        hint = "Patterns have RE2's syntax, with no look-around and no back-reference"
        raise ValueError(f"{pattern!r} is not a valid pattern: {cause}. {hint}") from None


def check_line_pattern(pattern: str) -> str:
    """Returns a pattern, or raises a `ValueError` if it is not valid, is too large, or could not work as meant."""
    regex = compile_line_pattern(pattern)
    if regex.programsize > _MAX_INSTRUCTIONS:
        raise ValueError(f"{pattern!r} is too large to run quickly; write + or * in place of a long repetition")
    if "\n" in pattern or re2.search(r"(^|[^\\^])(\\\\)*\\n", pattern):
        raise ValueError(f"{pattern!r} has a line break, and a pattern matches within one line; write one for each")
    if regex.search(b"") and regex.search(b"\1"):
        raise ValueError(f"{pattern!r} matches every line")
    return pattern
