"""Reads text that is still arriving. Its methods are generators, which yield whenever they need more of it.

No result depends on how the text is cut, since none is given before the text that decides it has come.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

from preheat.text.overlap import start_of

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Sink = Callable[[str], object]

_SPACE = re.compile(r"\s*")


class Scanner:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.ended = False

    def peek(self) -> Reading[str]:
        """The next character that is not white space, or nothing at the end. It moves up to it."""
        while True:
            self.at = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.text) or self.ended:
                return self.text[self.at : self.at + 1]
            yield

    def accept(self, *words: str) -> Reading[bool]:
        """Pass these, with any white space before each; or else pass nothing."""
        start = self.at
        for word in words:
            yield from self.peek()
            while not self.ended and len(self.text) < self.at + len(word) and word.startswith(self.text[self.at :]):
                yield
            if not self.text.startswith(word, self.at):
                self.at = start
                return False
            self.at += len(word)
        return True

    def run_of(self, characters: re.Pattern[str]) -> Reading[str]:
        """`characters` matches any number of them."""
        while (found := characters.match(self.text, self.at)) and found.end() == len(self.text) and not self.ended:
            yield
        assert found
        self.at = found.end()
        return found[0]

    def until(self, marker: str, sink: Sink) -> Reading[bool]:
        """Give `sink` the text up to the marker, without the white space just before it. False if it never comes."""
        while (found := self.text.find(marker, self.at)) < 0:
            rest = self.text[self.at :]
            certain = rest if self.ended else rest[: start_of(marker, rest)].rstrip()
            sink(certain)
            self.at += len(certain)
            if self.ended:
                return False
            yield
        sink(self.text[self.at : found].rstrip())
        self.at = found + len(marker)
        return True

    def rest(self, sink: Sink) -> Reading[None]:
        while True:
            sink(self.text[self.at :])
            self.at = len(self.text)
            if self.ended:
                return
            yield

    def brackets(self, sink: Sink, depth: int = 0) -> Reading[bool]:
        """Give `sink` JSON, until the bracket that is next closes, or the `depth` that are open. False if none does."""
        in_string = escaped = False
        while True:
            start = self.at
            while self.at < len(self.text):
                character = self.text[self.at]
                self.at += 1
                if in_string:
                    in_string, escaped = escaped or character != '"', not escaped and character == "\\"
                elif character == '"':
                    in_string = True
                elif character in "{[}]" and not (depth := depth + (1 if character in "{[" else -1)):
                    sink(self.text[start : self.at])
                    return True
            sink(self.text[start:])
            if self.ended:
                return False
            yield
