"""The scanner reads text that is still arriving, for parsers that must give their results as early as they can.

Its methods are generators. Each yields when it needs more text, and returns its result once the text that decides it
has come, so no result depends on how the text was cut into pieces. A parser calls them with `yield from`. The parser's
owner appends to `Scanner.text`, and resumes the parser with `next`.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from preheat.text.overlap import partial_match_start

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
"""This is a step of parsing, which yields while it waits for text, and then returns a `Result`."""
TextSink = Callable[[str], object]
"""A sink is given the text that a step reads, in pieces, any of which may be empty."""

_WHITE_SPACE = re.compile(r"\s*")


def discard(text: str) -> None:
    """This is the sink for text that is only to be skipped."""


class Scanner:
    """A scanner is a position in a growing text. It keeps all of the text, so a parser can set the position back."""

    def __init__(self, text: str = "", *, is_complete: bool = False) -> None:
        self.text = text
        self.position = 0
        self.is_complete = is_complete
        """This is true once no more text will come. No method waits after that."""

    def skip_space(self) -> Reading[None]:
        """Moves to the next character that is not white space, or to the end of a complete text."""
        while True:
            self.position = self._end_of_run(_WHITE_SPACE)
            if self.position < len(self.text) or self.is_complete:
                return
            yield

    def peek(self) -> Reading[str]:
        """Skips white space, and returns the next character without passing it. At the end, it returns ""."""
        yield from self.skip_space()
        return self.text[self.position : self.position + 1]

    def accept(self, *words: str) -> Reading[bool]:
        """Passes the words, with any white space before each. If they do not all come next, it passes nothing."""
        start = self.position
        for word in words:
            yield from self.skip_space()
            while self._may_grow_into(word):
                yield
            if not self.text.startswith(word, self.position):
                self.position = start
                return False
            self.position += len(word)
        return True

    def read_run(self, characters: re.Pattern[str]) -> Reading[str]:
        """Passes and returns the run of characters that comes next. The pattern must also match an empty run."""
        while self._end_of_run(characters) == len(self.text) and not self.is_complete:
            yield
        start = self.position
        self.position = self._end_of_run(characters)
        return self.text[start : self.position]

    def read_until(self, marker: str, sink: TextSink) -> Reading[bool]:
        """Gives the sink the text before the marker, less the white space at its end, and passes the marker.

        If the marker never comes, the sink gets all of the text, and the result is False.
        """
        while (marker_start := self.text.find(marker, self.position)) < 0:
            certain = self.text[self.position :]
            if not self.is_complete:  # hold back what may start the marker, and the white space before that
                certain = certain[: partial_match_start(marker, certain)].rstrip()
            sink(certain)
            self.position += len(certain)
            if self.is_complete:
                return False
            yield
        sink(self.text[self.position : marker_start].rstrip())
        self.position = marker_start + len(marker)
        return True

    def read_rest(self, sink: TextSink) -> Reading[None]:
        """Gives the sink all of the remaining text, as it comes."""
        while True:
            sink(self.text[self.position :])
            self.position = len(self.text)
            if self.is_complete:
                return
            yield

    def read_json(self, sink: TextSink, depth: int = 0) -> Reading[bool]:
        """Gives the sink the JSON object or array that comes next. It counts brackets, and validates nothing.

        With a `depth`, that many brackets are already open, and it reads until they are closed. The result is False
        if the text ends first.
        """
        is_in_string = False
        is_escaped = False
        while True:
            start = self.position
            while self.position < len(self.text):
                character = self.text[self.position]
                self.position += 1
                if is_escaped:
                    is_escaped = False
                elif character == '"':
                    is_in_string = not is_in_string
                elif is_in_string:
                    is_escaped = character == "\\"
                elif character in "{[}]":
                    depth += 1 if character in "{[" else -1
                    if depth == 0:
                        sink(self.text[start : self.position])
                        return True
            sink(self.text[start:])
            if self.is_complete:
                return False
            yield

    def _end_of_run(self, characters: re.Pattern[str]) -> int:
        run = characters.match(self.text, self.position)
        assert run is not None
        return run.end()

    def _may_grow_into(self, word: str) -> bool:
        """Returns whether the unread text is only the start of the word, and more may still come."""
        is_too_short = len(self.text) - self.position < len(word)
        return is_too_short and not self.is_complete and word.startswith(self.text[self.position :])
