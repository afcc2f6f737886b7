"""The scanner reads text that is still arriving, for parsers that must give their results as early as they can.

Its methods are generators. Each yields when it needs more text, and returns its result once the text that decides it
has come, so no result depends on how the text was cut into pieces. A parser calls them with `yield from`. The parser's
owner calls `Scanner.push`, and resumes the parser with `next`.
"""

import re
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from preheat.text.overlap import partial_match_start

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
"""This is a step of parsing, which yields while it waits for text, and then returns a `Result`."""
TextSink = Callable[[str], object]
"""A sink is given the text that a step reads, in pieces, any of which may be empty."""

_WHITE_SPACE = re.compile(r"\s*")
_JSON_PUNCTUATION = re.compile(r'["{}\[\]]')
_JSON_PUNCTUATION_OR_STRAY = re.compile(r"[^\s\d,:.+\-Eaeflnrstu]")  # the letters are those of true, false and null
_QUOTE_OR_ESCAPE = re.compile(r'["\\]')


def discard(text: str) -> None:
    """This is the sink for text that is only to be skipped."""


def finish(reading: Reading[Result]) -> Result:
    """Runs a step on a complete text, on which it never waits, and returns its result."""
    try:
        next(reading)
    except StopIteration as stop:
        result: Result = stop.value
        return result
    raise AssertionError("a step waited for more of a complete text")


class Scanner:
    """A scanner is a position in a growing text. It keeps all of the text, so a parser can set the position back.

    It works on a window that starts near the position, so that a push costs the same however long the text is.
    """

    def __init__(self, text: str = "", *, is_complete: bool = False) -> None:
        self._is_complete = is_complete
        self._passed: list[str] = []
        """These pieces come before the window."""
        self._window = text
        self._window_start = 0
        self._index = 0
        """This is the position within the window."""

    @property
    def position(self) -> int:
        return self._window_start + self._index

    @position.setter
    def position(self, position: int) -> None:
        if position < self._window_start:
            pieces = [self._window]
            while position < self._window_start:
                passed = self._passed.pop()
                wanted = min(self._window_start - position, len(passed))
                if wanted < len(passed):
                    self._passed.append(passed[:-wanted])
                pieces.append(passed[len(passed) - wanted :])
                self._window_start -= wanted
            self._window = "".join(reversed(pieces))
        self._index = position - self._window_start

    def push(self, text: str, *, is_last: bool = False) -> None:
        """Takes the next piece of the text. No method waits after the last."""
        self._passed.append(self._window[: self._index])
        self._window = self._window[self._index :] + text
        self._window_start += self._index
        self._index = 0
        self._is_complete = is_last

    def skip_space(self) -> Reading[None]:
        """Moves to the next character that is not white space, or to the end of a complete text."""
        while True:
            self._index = self._end_of_run(_WHITE_SPACE)
            if self._index < len(self._window) or self._is_complete:
                return
            yield

    def peek(self) -> Reading[str]:
        """Skips white space, and returns the next character without passing it. At the end, it returns ""."""
        yield from self.skip_space()
        return self._window[self._index : self._index + 1]

    def take(self, count: int) -> Reading[str]:
        """Passes and returns this many characters, or all that are left."""
        while len(self._window) - self._index < count and not self._is_complete:
            yield
        return self._take(count)

    def accept_exactly(self, text: str) -> Reading[bool]:
        """Passes the text if it comes next, with no white space before it."""
        while self._ends_within(text) and not self._is_complete:
            yield
        if not self._window.startswith(text, self._index):
            return False
        self._index += len(text)
        return True

    def accept(self, *words: str) -> Reading[bool]:
        """Passes the words, with any white space before each. If they do not all come next, it passes nothing."""
        start = self.position
        for word in words:
            yield from self.skip_space()
            if not (yield from self.accept_exactly(word)):
                self.position = start
                return False
        return True

    def accept_or_end(self, word: str) -> Reading[bool]:
        """Does what `accept` does, and also passes the start of the word if the text was cut off in or before it."""
        start = self.position
        yield from self.skip_space()
        if (yield from self.accept_exactly(word)):
            return True
        if self._ends_within(word):
            self._index = len(self._window)
            return True
        self.position = start
        return False

    def sees(self, words: Sequence[str]) -> Reading[bool]:
        """Returns whether `accept_or_end` would pass one of the words. It passes nothing."""
        start = self.position
        for word in words:
            if (yield from self.accept_or_end(word)):
                self.position = start
                return True
        return False

    def read_run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Passes and returns the run of characters that comes next. The pattern is bounded, and matches "" too."""
        while self._end_of_run(characters) == len(self._window) and not self._is_complete:
            yield
        return self._take(self._end_of_run(characters) - self._index)

    def read_until(self, markers: Sequence[str], sink: TextSink) -> Reading[str | None]:
        """Gives the sink the text before the first of the markers to come, and passes and returns that marker.

        If none comes, the sink gets all of the text, and the result is None. No marker may be the start of another.
        """
        any_marker = re.compile("|".join(map(re.escape, markers)) or "(?!)")
        initials = {marker[:1] for marker in markers}
        while True:
            while not self._is_complete and initials.isdisjoint(self._window):  # as for most tokens
                sink(self._take(len(self._window)))
                yield
            found = any_marker.search(self._window, self._index)
            certain_end = len(self._window)
            if not self._is_complete:  # hold back what may start a marker
                starts = (partial_match_start(marker, self._window) for marker in markers)
                certain_end = max(min(starts, default=certain_end), self._index)
            if found and found.start() <= certain_end:
                sink(self._take(found.start() - self._index))
                return self._take(len(found[0]))
            sink(self._take(certain_end - self._index))
            if self._is_complete:
                return None
            yield

    def read_json(self, sink: TextSink, depth: int = 0, *, is_wary: bool = False) -> Reading[bool]:
        """Gives the sink the JSON object or array that comes next. It counts brackets, and validates nothing.

        With a `depth`, that many brackets are already open, and it reads until they are closed. The result is False
        if the text ends first. A wary reading also gives up at a character that JSON has only in strings.
        """
        outside_strings = _JSON_PUNCTUATION_OR_STRAY if is_wary else _JSON_PUNCTUATION
        is_in_string = False
        while character := (yield from self._read_through(_QUOTE_OR_ESCAPE if is_in_string else outside_strings, sink)):
            if character == '"':
                is_in_string = not is_in_string
            elif is_in_string:
                sink((yield from self.take(1)))  # the character that a backslash escapes
            elif character not in "{[}]":
                return False
            else:
                depth += 1 if character in "{[" else -1
                if depth == 0:
                    return True
        return False

    def _read_through(self, character: re.Pattern[str], sink: TextSink) -> Reading[str]:
        """Gives the sink the text up to and including a character, and returns that, or "" if it never comes."""
        while not (found := character.search(self._window, self._index)):
            sink(self._take(len(self._window)))
            if self._is_complete:
                return ""
            yield
        sink(self._take(found.end() - self._index))
        return found[0]

    def _take(self, count: int) -> str:
        text = self._window[self._index : self._index + count]
        self._index += len(text)
        return text

    def _end_of_run(self, characters: re.Pattern[str]) -> int:
        run = characters.match(self._window, self._index)
        assert run is not None
        return run.end()

    def _ends_within(self, word: str) -> bool:
        """Returns whether the unread text is only the start of the word."""
        return len(self._window) - self._index < len(word) and word.startswith(self._window[self._index :])
