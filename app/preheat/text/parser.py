"""The reply parser splits a model's text into reasoning, answer text and tool calls, while the text is streaming.

It reads like a recursive-descent parser, but it is one generator, which suspends whenever it needs more text. See
`scanner.py` for how, and `formats/` for the syntax of a single call.
"""

from collections.abc import Mapping
from dataclasses import replace

from preheat.chat import Schema
from preheat.events import ArgumentsDelta, Delta, ReasoningDelta, TextDelta, ToolCallStarted
from preheat.text.formats.calls import HERMES
from preheat.text.formats.history import HistoryShape
from preheat.text.scanner import Reading, Scanner, TextSink
from preheat.text.tool_format import ToolFormat

_PLAIN_JSON_CALLS = replace(HERMES, separator=None, closer="")


class ReplyParser:
    """A parser reads one reply. What looks like a call and is none, such as a call of an unknown tool, stays text."""

    def __init__(
        self,
        tool_format: ToolFormat,
        choice: int,
        tools: Mapping[str, Schema],
        *,
        parallel: bool = True,
        starts_in_reasoning: bool = False,
        allows_bare_calls: bool = False,
        is_json: bool = False,
    ) -> None:
        """`tools` has the schema of each tool that the reply may call. Unless `parallel`, only its first call is kept.

        `starts_in_reasoning` says that the prompt has already opened the reasoning. `allows_bare_calls` says that the
        answer may start with calls in plain JSON, with no opener. `is_json` says that the answer's text follows a
        schema, so that an opener inside that text opens no call.
        """
        self.is_in_reasoning = starts_in_reasoning
        """This is true while the parser is inside the reasoning."""
        self.collector = DeltaCollector(choice, tools, tool_format.history, parallel=parallel)
        self._calls = tool_format.calls
        self._framing = tool_format.framing
        self._allows_bare_calls = allows_bare_calls
        self._is_json = is_json
        self._is_past_reasoning = False
        self._scanner = Scanner()
        self._reading = self._read_reply()

    @property
    def is_in_call(self) -> bool:
        """Returns whether the text so far ends inside a call's arguments."""
        return self.collector.is_in_call

    def may_switch_reasoning(self, text: str) -> bool:
        """Returns False if pushing this text next is certain to neither start nor end the reasoning."""
        if self._framing.reasoning is None or self._is_past_reasoning:
            return False
        _, closer = self._framing.reasoning
        return not self.is_in_reasoning or closer[-1] in text

    def push(self, text: str, *, is_last: bool = False) -> list[Delta]:
        """Takes the next piece of the reply, and returns the deltas that have become certain."""
        self._scanner.push(text, is_last=is_last)
        next(self._reading, None)
        return self.collector.take()

    def _read_reply(self) -> Reading[None]:
        """Reads the reply's parts. Reasoning can only come first, unless each part is a message of its own."""
        framing = self._framing
        while True:
            if not self.is_in_reasoning:
                yield from self._accept_any(framing.message_opener, framing.turn_closer)
            if not self._is_past_reasoning:
                has_reasoned = yield from self._read_reasoning()
                self._is_past_reasoning = not framing.message_opener
                if has_reasoned:
                    continue
            if (yield from self._read_leading_calls()):
                yield from self._scanner.skip_space()
                continue
            yield from self._accept_any(*framing.answer_openers)
            if not (yield from self._read_text()):
                return
            yield from self._scanner.skip_space()

    def _read_reasoning(self) -> Reading[bool]:
        """Reads the reasoning, if it comes next. If its closer never comes, that is the rest of the reply."""
        if self._framing.reasoning is None:
            return False
        scanner = self._scanner
        opener, closer = self._framing.reasoning
        if self.is_in_reasoning or (yield from scanner.accept(opener.strip())):
            self.is_in_reasoning = True
            yield from scanner.skip_space()
            reasoning = TrimmedText(self.collector.emit_reasoning)
            if not (yield from scanner.read_until((closer,), reasoning.push)):
                reasoning.flush()
                return False
            self.is_in_reasoning = False
        elif not (yield from scanner.accept(closer)):  # a model that has nothing to think may write only the closer
            return False
        yield from scanner.skip_space()
        return True

    def _read_leading_calls(self) -> Reading[bool]:
        """Reads calls that no text comes before, which is the only place for calls without an opener."""
        scanner, collector = self._scanner, self.collector
        if not collector.tools:
            return False
        if self._allows_bare_calls and (yield from _PLAIN_JSON_CALLS.read(scanner, collector, is_bare=True)):
            return True
        if self._calls.is_opener_optional and (yield from self._calls.read(scanner, collector, is_bare=True)):
            return True
        return bool(self._calls.trigger) and (yield from self._calls.read(scanner, collector))

    def _read_text(self) -> Reading[bool]:
        """Reads text, and the calls or the marker that end it. Returns False if it ran to the end of the reply."""
        scanner = self._scanner
        closer = self._framing.answer_closer
        # A string in a JSON answer may spell the trigger, and a call that is a message cannot start inside text.
        has_calls = bool(self.collector.tools) and not self._is_json and not self._framing.message_opener
        stops = [stop for stop in (closer, self._calls.trigger if has_calls else "") if stop]
        if not stops:
            yield from scanner.read_until((), self.collector.emit_text)
            return False
        text = TrimmedText(self.collector.emit_text)
        while stop := (yield from scanner.read_until(stops, text.push)):
            if stop == closer:
                return True
            scanner.position -= len(stop)
            if (yield from self._calls.read(scanner, self.collector)):
                return True
            text.push((yield from scanner.take(len(stop))))  # no call follows, so the trigger is text after all
        text.flush()
        return False

    def _accept_any(self, *markers: str) -> Reading[None]:
        for marker in markers:
            if marker and (yield from self._scanner.accept(marker.lstrip())):
                return


class TrimmedText:
    """This passes text on, and holds back the white space at its end, which is dropped if a marker follows."""

    def __init__(self, sink: TextSink) -> None:
        self._sink = sink
        self._held: list[str] = []

    def push(self, text: str) -> None:
        if visible := text.rstrip():
            self._held.append(visible)
            self.flush()
        self._held.append(text[len(visible) :])

    def flush(self) -> None:
        self._sink("".join(self._held))
        self._held.clear()


class DeltaCollector:
    """A collector turns what the parser reads into the deltas of one choice. It is the formats' `CallSink`."""

    def __init__(self, choice: int, tools: Mapping[str, Schema], history: HistoryShape, *, parallel: bool) -> None:
        self.tools = tools
        self.is_in_call = False
        self._choice = choice
        self._history = history
        self._parallel = parallel
        self._call_index = -1
        self._deltas: list[Delta] = []
        self._arguments: list[str] = []
        """These pieces of the current call's arguments become one delta, since a reader gives many small ones."""

    def take(self) -> list[Delta]:
        """Returns the deltas that were collected since the last time."""
        self._flush_arguments()
        deltas = self._deltas
        self._deltas = []
        return deltas

    def emit_text(self, text: str) -> None:
        if text:
            self._flush_arguments()
            self._deltas.append(TextDelta(self._choice, text))

    def emit_reasoning(self, text: str) -> None:
        if text:
            self._flush_arguments()
            self._deltas.append(ReasoningDelta(self._choice, text))

    def start_call(self, name: str, models_id: str = "") -> None:
        self._flush_arguments()
        self.is_in_call = True
        self._call_index += 1
        if self._is_call_kept():
            call_id = self._history.new_call_id(models_id)
            self._deltas.append(ToolCallStarted(self._choice, self._call_index, call_id, name))

    def emit_arguments(self, text: str) -> None:
        if text and self._is_call_kept():
            self._arguments.append(text)

    def end_call(self) -> None:
        self.is_in_call = False

    def _flush_arguments(self) -> None:
        if self._arguments:
            self._deltas.append(ArgumentsDelta(self._choice, self._call_index, "".join(self._arguments)))
            self._arguments.clear()

    def _is_call_kept(self) -> bool:
        return self._parallel or self._call_index == 0
