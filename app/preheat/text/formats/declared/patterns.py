"""A checkpoint's patterns are regular expressions that may backtrack, and they run on what a tenant has a model say.

So the searches in one reply share a budget of time, which grows with the reply's length.
"""

import time
from collections.abc import Iterator
from typing import Any, Protocol

import regex  # type: ignore[import-untyped]

_LONGEST_SEARCH = 0.1  # in seconds; it bounds a stall of the event loop
_SECONDS_PER_CHARACTER = 100e-6


class Match(Protocol):
    partial: bool
    """This is true if the text ends before the match is decided."""

    def start(self) -> int: ...
    def end(self) -> int: ...
    def groupdict(self) -> dict[str, str | None]: ...


class SearchBudget:
    """This is the processor time that the searches in one reply may still take."""

    def __init__(self) -> None:
        self.seconds = _LONGEST_SEARCH

    def earn(self, characters: int) -> None:
        self.seconds += characters * _SECONDS_PER_CHARACTER


class Pattern:
    """A pattern is compiled as transformers does it. Its searches raise `TimeoutError` once the budget is spent."""

    def __init__(self, source: str, *, is_literal: bool = False) -> None:
        self.is_literal = is_literal
        """This is true if a match cannot grow with more text."""
        try:
            self._compiled: Any = regex.compile(source, regex.DOTALL)
        except regex.error as error:
            raise ValueError(f"{source!r} is no regular expression: {error}") from None

    @classmethod
    def of_literals(cls, literals: list[str]) -> "Pattern":
        can_grow = any(one != other and one.startswith(other) for one in literals for other in literals)
        longest_first = sorted(literals, key=len, reverse=True)
        return cls("|".join(map(regex.escape, longest_first)), is_literal=not can_grow)

    def search(self, text: str, start: int, budget: SearchBudget, *, partial: bool = False) -> Match | None:
        if budget.seconds <= 0:
            raise TimeoutError
        started = time.thread_time()
        try:
            found: Match | None = self._compiled.search(text, start, partial=partial, timeout=_LONGEST_SEARCH)
        finally:
            budget.seconds -= time.thread_time() - started
        return found

    def find_all(self, text: str, budget: SearchBudget) -> Iterator[Match]:
        position = 0
        while position <= len(text) and (found := self.search(text, position, budget)):
            yield found
            position = max(found.end(), found.start() + 1)
