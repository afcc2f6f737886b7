"""The reply parser splits a model's text into reasoning, answer text and tool calls, while the text is streaming.

It reads like a recursive-descent parser, but it is one generator, which suspends whenever it needs more text. See
`scanner.py` for how, and `formats/` for the syntax of a single call.
"""

from collections.abc import Callable, Collection

from preheat.events import ArgumentsDelta, Delta, ReasoningDelta, TextDelta, ToolCallStarted
from preheat.text.formats import CallFormat, CallSink
from preheat.text.formats.json_calls import read_streamed_json_call
from preheat.text.scanner import Reading, Scanner
from preheat.text.tool_format import ToolFormat

_CallReader = Callable[[Scanner, CallSink], Reading[bool]]


class ReplyParser:
    """A parser reads one reply. What looks like a call and is none, such as a call of an unknown tool, stays text."""

    def __init__(
        self,
        tool_format: ToolFormat,
        choice: int = 0,
        tools: Collection[str] = (),
        *,
        parallel: bool = True,
        starts_in_reasoning: bool = False,
        allows_bare_calls: bool = False,
        is_json: bool = False,
    ) -> None:
        """`tools` holds the names that the reply may call. Unless `parallel` is true, only its first call is kept.

        `starts_in_reasoning` says that the prompt has already opened the reasoning. `allows_bare_calls` says that the
        answer may start with calls in plain JSON, with no opener. `is_json` says that the answer's text follows a
        schema, so that an opener inside that text opens no call.
        """
        self.is_in_reasoning = starts_in_reasoning
        """This is true while the parser is inside the reasoning."""
        self._call_format = tool_format.calls
        self._reasoning_markers = tool_format.reasoning_markers
        self._allows_bare_calls = allows_bare_calls or self._call_format.is_opener_optional
        self._is_json = is_json
        self._collector = _DeltaCollector(choice, tools, self._call_format, parallel=parallel)
        self._scanner = Scanner()
        self._reading = self._read_reply()

    @property
    def is_in_call(self) -> bool:
        """Returns whether the text so far ends inside a call's arguments."""
        return self._collector.is_in_call

    def push(self, text: str, *, is_last: bool = False) -> list[Delta]:
        """Takes the next piece of the reply, and returns the deltas that have become certain."""
        self._scanner.text += text
        self._scanner.is_complete = is_last
        next(self._reading, None)
        return self._collector.take()

    def _read_reply(self) -> Reading[None]:
        if self._reasoning_markers:
            yield from self._read_reasoning(*self._reasoning_markers)
        if not self._collector.tool_names:
            yield from self._scanner.read_rest(self._collector.emit_text)
            return
        if self._allows_bare_calls:
            yield from self._read_calls(read_streamed_json_call)
        if self._is_json:
            yield from self._read_calls_then_json()
        else:
            yield from self._read_text_and_calls()

    def _read_reasoning(self, opener: str, closer: str) -> Reading[None]:
        """Reads the reasoning, if the reply starts with it. If the closer never comes, that is the whole reply."""
        scanner = self._scanner
        if not self.is_in_reasoning and not (yield from scanner.accept(opener)):
            return
        self.is_in_reasoning = True
        yield from scanner.skip_space()
        if (yield from scanner.read_until(closer, self._collector.emit_reasoning)):
            self.is_in_reasoning = False
            yield from scanner.skip_space()

    def _read_calls_then_json(self) -> Reading[None]:
        """Reads an answer in which calls can only come first, since a string in its JSON may spell the opener."""
        while (yield from self._scanner.accept(self._call_format.opener)):
            yield from self._read_calls(self._call_format.read_call)
        yield from self._scanner.read_rest(self._collector.emit_text)

    def _read_text_and_calls(self) -> Reading[None]:
        """Reads an answer of free text, with calls anywhere in it."""
        scanner = self._scanner
        opener = self._call_format.opener
        while True:
            text_start = scanner.position
            if not (yield from scanner.read_until(opener, self._collector.emit_text)):
                return
            opener_end = scanner.position
            if not (yield from self._read_calls(self._call_format.read_call)):
                # No call follows, so the opener is text after all, and so is the white space before it.
                emitted = scanner.text[text_start : opener_end - len(opener)].rstrip()
                self._collector.emit_text(scanner.text[text_start + len(emitted) : opener_end])

    def _read_calls(self, read_call: _CallReader) -> Reading[bool]:
        """Reads one call, several in a row, or a bracketed list of them, and then the format's closer.

        If there is no call, it returns False and leaves the scanner where it was.
        """
        scanner = self._scanner
        start = scanner.position
        is_list = yield from scanner.accept("[")
        if not (yield from read_call(scanner, self._collector)):
            scanner.position = start
            return False
        while True:
            if not (yield from scanner.accept(",")):
                yield from scanner.accept(";")
            if not (yield from read_call(scanner, self._collector)):
                break
        if is_list:
            yield from scanner.accept("]")
        if self._call_format.closer:
            yield from self._skip_closer(self._call_format.closer)
        yield from scanner.skip_space()
        return True

    def _skip_closer(self, closer: str) -> Reading[None]:
        """Skips the closer if it comes next, or the start of it if the reply was cut off there."""
        scanner = self._scanner
        if (yield from scanner.accept(closer)):
            return
        yield from scanner.skip_space()
        if scanner.is_complete and closer.startswith(scanner.text[scanner.position :]):
            scanner.position = len(scanner.text)


class _DeltaCollector:
    """A collector turns what the parser reads into the deltas of one choice. It is the formats' `CallSink`."""

    def __init__(self, choice: int, tool_names: Collection[str], call_format: CallFormat, *, parallel: bool) -> None:
        self.tool_names = tool_names
        self.is_in_call = False
        self._choice = choice
        self._call_format = call_format
        self._parallel = parallel
        self._call_index = -1
        self._deltas: list[Delta] = []

    def take(self) -> list[Delta]:
        """Returns the deltas that were collected since the last time."""
        deltas = self._deltas
        self._deltas = []
        return deltas

    def emit_text(self, text: str) -> None:
        if text:
            self._deltas.append(TextDelta(self._choice, text))

    def emit_reasoning(self, text: str) -> None:
        if text:
            self._deltas.append(ReasoningDelta(self._choice, text))

    def start_call(self, name: str) -> None:
        self.is_in_call = True
        self._call_index += 1
        if self._is_call_kept():
            self._deltas.append(ToolCallStarted(self._choice, self._call_index, self._call_format.new_call_id(), name))

    def emit_arguments(self, text: str) -> None:
        if text and self._is_call_kept():
            self._deltas.append(ArgumentsDelta(self._choice, self._call_index, text))

    def end_call(self) -> None:
        self.is_in_call = False

    def _is_call_kept(self) -> bool:
        return self._parallel or self._call_index == 0
