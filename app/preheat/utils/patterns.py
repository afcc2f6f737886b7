"""Compiles the regular expressions that operators write, for an engine that never backtracks."""

import re
from typing import Any

import re2

_MAX_INSTRUCTIONS = 2000  # RE2's worst case takes this many steps for each byte of text
_LINE_BREAK_OR_DOTALL = re.compile(r"\n|(?<![\\^])(\\\\)*\\n|\(\?[a-zA-Z]*s")


def spans_lines(pattern: str) -> bool:
    r"""Says whether a pattern asks to match across lines, with `\n` or `(?s)`. In any other, not even `\s` does."""
    return bool(_LINE_BREAK_OR_DOTALL.search(pattern))


def compile_pattern(pattern: str, *, across_lines: bool) -> Any:
    """Returns an RE2 pattern for bytes, or raises a `ValueError` that gives the cause."""
    options = re2.Options()
    options.log_errors = False
    options.never_capture = True
    options.never_nl = not across_lines
    try:
        return re2.compile(f"(?m){pattern}".encode(), options)
    except re2.error as error:
        cause = error.args[0].decode(errors="replace").replace("(?m)", "")
        hint = "Patterns have RE2's syntax, with no look-around and no back-reference"
        raise ValueError(f"{pattern!r} is not a valid pattern: {cause}. {hint}") from None


def check_line_pattern(pattern: str) -> str:
    """Returns a pattern, or raises a `ValueError` if it is not valid, is too large, or could not work as meant."""
    regex = compile_pattern(pattern, across_lines=spans_lines(pattern))
    if pattern.rfind("\\Q") > pattern.rfind("\\E"):  # it would also quote the patterns that it is joined with
        raise ValueError(f"{pattern!r} has a \\Q that is not closed; end it with \\E")
    if regex.programsize > _MAX_INSTRUCTIONS:
        raise ValueError(f"{pattern!r} is too large to run quickly; write + or * in place of a long repetition")
    if regex.search(b"") and regex.search(b"\1"):
        raise ValueError(f"{pattern!r} matches every line")
    return pattern
