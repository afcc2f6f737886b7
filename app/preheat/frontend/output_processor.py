"""Turns an engine's outputs for one choice into the events that an API writes out: text, reasoning and tool calls."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Literal

from preheat.events import (
    ArgumentsDelta,
    ChatEvent,
    ChoiceEnded,
    Delta,
    FinishReason,
    Logprob,
    ReasoningDelta,
    TextDelta,
    ToolCallStarted,
)
from preheat.frontend.engine_request import (
    EngineRequest,
    ReasoningChunk,
    ReplyOutput,
    SequenceFinished,
    TextChunk,
    TextRun,
    ToolCallChunk,
)
from preheat.text.parser import ReplyParser
from preheat.text.tool_format import ToolFormat

if TYPE_CHECKING:
    from preheat.text.formats.declared.parser import DeclaredParser

_CallFinder = Literal["engine", "parser"]


def _parser_for(choice: int, engine_request: EngineRequest) -> "ReplyParser | DeclaredParser":
    """Returns the parser of one reply. A forced reply is in our grammar's spelling, whatever a checkpoint declares."""
    constraint = engine_request.request.constraint
    tool_format = engine_request.tool_format
    tools = {tool.name: tool.parameters or {} for tool in constraint.tools}
    if tool_format.declared and not constraint.is_forced:
        from preheat.text.formats.declared.parser import DeclaredParser  # `ReplyReading` says why this waits

        plain_format = ToolFormat(tool_format.calls, history=tool_format.history)
        text_parser = ReplyParser(plain_format, choice, tools, parallel=constraint.parallel)
        return DeclaredParser(tool_format.declared, engine_request.rendered, text_parser)
    return ReplyParser(
        tool_format,
        choice,
        tools,
        parallel=constraint.parallel,
        starts_in_reasoning=engine_request.starts_in_reasoning,
        allows_bare_calls=engine_request.is_parsed_by_engine and constraint.is_forced,
        is_json=constraint.schema is not None,
    )


def _joined(deltas: Iterable[Delta]) -> list[Delta]:
    """Joins the neighbours that are of one kind. Two calls' arguments always have a `ToolCallStarted` between them."""
    joined: list[Delta] = []
    for _, group in groupby(deltas, type):
        neighbours = list(group)
        if isinstance(neighbours[0], ToolCallStarted):
            joined += neighbours
        else:
            texts = [delta.text for delta in neighbours if not isinstance(delta, ToolCallStarted)]
            joined.append(replace(neighbours[0], text="".join(texts)))
    return joined


class OutputProcessor:
    """Reads one choice's reply, and counts its tokens.

    Text always goes through our own parser, which finds any tool calls that the engine did not separate itself.
    """

    def __init__(self, choice: int, engine_request: EngineRequest) -> None:
        constraint = engine_request.request.constraint
        self.tokens = 0
        self.reasoning_tokens = 0
        self.deltas: list[Delta] = []
        """The reply so far, for checking it at its end. It is only kept if the request has a schema or tools."""
        self.is_complete = False
        """True once the reply has ended by itself, and was not cut short."""
        self._choice = choice
        self._tool_format = engine_request.tool_format
        self._constraint = constraint
        self._only_fills_cache = engine_request.request.max_tokens == 0
        self._reports_every_token = engine_request.request.scores_prompt
        self._pending_logprobs: list[Logprob] = []
        self._call_indexes: dict[tuple[_CallFinder, int], int] = {}
        self._parser = _parser_for(choice, engine_request)

    def read(self, output: ReplyOutput | TextRun) -> list[ChatEvent]:
        """Takes the engine's next output, and returns the events that have become certain with it."""
        if self._only_fills_cache:
            return [ChoiceEnded(self._choice, "length")] if isinstance(output, SequenceFinished) else []
        events: list[ChatEvent] = [*(self._read_run(output) if isinstance(output, TextRun) else self._read(output))]
        if isinstance(output, SequenceFinished):
            reason = self._finish_reason(output)
            self.is_complete = reason != "length"
            events.append(ChoiceEnded(self._choice, reason, output.stop_string))
        return events

    def _read_run(self, run: TextRun) -> list[Delta]:
        """Parses a run in one pass, unless the reasoning may start or end in it and its tokens must be told apart."""
        text = "".join([chunk.text for chunk in run.chunks])
        if isinstance(self._parser, ReplyParser) and not self._parser.may_switch_reasoning(text):
            return self._read(TextChunk(text, run.chunks[-1].tokens))
        return _joined(delta for chunk in run.chunks for delta in self._read(chunk))

    def _read(self, output: ReplyOutput) -> list[Delta]:
        """Returns the deltas of one output, and counts its tokens."""
        was_in_reasoning = self._parser.is_in_reasoning
        deltas = self._deltas_of(output)
        if was_in_reasoning or self._parser.is_in_reasoning or isinstance(output, ReasoningChunk):
            self.reasoning_tokens += output.tokens - self.tokens
            self._pending_logprobs.clear()
        self.tokens = output.tokens
        if self._constraint.tools or self._constraint.schema is not None:
            self.deltas += deltas
        if self._reports_every_token and self._pending_logprobs and not deltas:
            deltas.append(TextDelta(self._choice, ""))
        if deltas and self._pending_logprobs:
            deltas[0] = self._with_logprobs(deltas[0])
        return deltas

    def _deltas_of(self, output: ReplyOutput) -> list[Delta]:
        if isinstance(output, TextChunk):
            self._pending_logprobs += output.logprobs
            return self._parse(output.text)
        if isinstance(output, ReasoningChunk):
            return [ReasoningDelta(self._choice, output.text)]
        if isinstance(output, ToolCallChunk):
            return self._engine_call_deltas(output)
        return self._parse("" if isinstance(self._parser, ReplyParser) else output.end_marker, is_last=True)

    def _parse(self, text: str, *, is_last: bool = False) -> list[Delta]:
        """Gives text to the parser, and returns its deltas with each tool call under its index in the whole reply."""
        deltas: list[Delta] = []
        for delta in self._parser.push(text, is_last=is_last):
            if isinstance(delta, ToolCallStarted | ArgumentsDelta):
                deltas.append(replace(delta, index=self._call_index("parser", delta.index)))
            else:
                deltas.append(delta)
        return deltas

    def _engine_call_deltas(self, chunk: ToolCallChunk) -> list[Delta]:
        """Converts a piece of a call that the engine has parsed. Without parallel calls, only the first is kept."""
        if chunk.index > 0 and not self._constraint.parallel:
            return []
        deltas: list[Delta] = []
        is_new_call = ("engine", chunk.index) not in self._call_indexes
        index = self._call_index("engine", chunk.index)
        if is_new_call:
            deltas.append(ToolCallStarted(self._choice, index, self._tool_format.new_call_id(), chunk.name))
        if chunk.arguments:
            deltas.append(ArgumentsDelta(self._choice, index, chunk.arguments))
        return deltas

    def _call_index(self, finder: _CallFinder, finder_index: int) -> int:
        """Returns a call's index in the reply. The engine and the parser each count the calls they find from 0."""
        return self._call_indexes.setdefault((finder, finder_index), len(self._call_indexes))

    def _with_logprobs(self, delta: Delta) -> Delta:
        """Gives a text delta the logprobs of the tokens since the last delta. Any other kind of delta drops them."""
        logprobs = self._pending_logprobs
        self._pending_logprobs = []
        if isinstance(delta, TextDelta):
            return replace(delta, logprobs=logprobs)
        return delta

    def _finish_reason(self, finished: SequenceFinished) -> FinishReason:
        """Returns the reason that the client is given. A reply that stops inside a tool call counts as cut short."""
        if finished.reason == "length" or self._parser.is_in_call:
            return "length"
        return "tool_calls" if self._call_indexes else "stop"
