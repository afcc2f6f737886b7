"""One choice of an answer, from an engine's text to events."""

from dataclasses import replace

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
from preheat.frontend.engine_request import EngineRequest, ReasoningChunk, SequenceFinished, TextChunk, ToolCallChunk
from preheat.text.parser import ReplyParser


class OutputProcessor:
    """Text always goes through our parser, which finds the calls that the engine did not set apart."""

    def __init__(self, number: int, task: EngineRequest) -> None:
        format_ = task.request.constraint
        self.tokens = self.reasoning_tokens = 0
        self.deltas: list[Delta] = []
        """These are kept if the request has a schema or tools."""
        self.is_complete = False
        """It is set if the reply has ended by itself."""
        self._number = number
        self._tool_format = task.tool_format
        self._format = format_
        self._is_wanted = task.request.max_tokens != 0
        self._logprobs: list[Logprob] = []
        self._call_numbers: dict[tuple[str, int], int] = {}  # by who read the call, and its number for them
        self._parser = ReplyParser(
            task.tool_format,
            number,
            {tool.name for tool in format_.tools},
            parallel=format_.parallel,
            thinking=task.is_thinking,
            bare=task.is_parsed_by_engine and format_.is_forced,
            is_json=format_.schema is not None,
        )

    def read(self, output: TextChunk | ReasoningChunk | ToolCallChunk | SequenceFinished) -> list[ChatEvent]:
        if not self._is_wanted:
            return [ChoiceEnded(self._number, "length")] if isinstance(output, SequenceFinished) else []
        was_thinking = self._parser.is_thinking
        deltas = self._deltas_of(output)
        if was_thinking or self._parser.is_thinking or isinstance(output, ReasoningChunk):
            self.reasoning_tokens += output.tokens - self.tokens
            self._logprobs.clear()
        self.tokens = output.tokens
        if self._format.tools or self._format.schema is not None:
            self.deltas += deltas
        events: list[ChatEvent] = list(map(self._with_logprobs, deltas))
        if isinstance(output, SequenceFinished):
            reason = self._reason(output)
            self.is_complete = reason != "length"
            events.append(ChoiceEnded(self._number, reason))
        return events

    def _deltas_of(self, output: TextChunk | ReasoningChunk | ToolCallChunk | SequenceFinished) -> list[Delta]:
        if isinstance(output, ReasoningChunk):
            return [ReasoningDelta(self._number, output.text)]
        if isinstance(output, ToolCallChunk):
            return self._engine_call(output)
        if isinstance(output, TextChunk):
            self._logprobs += output.logprobs
            parsed = self._parser.push(output.text)
        else:
            parsed = self._parser.push("", is_last=True)
        return [
            replace(delta, index=self._call_number("parser", delta.index))
            if isinstance(delta, ToolCallStarted | ArgumentsDelta)
            else delta
            for delta in parsed
        ]

    def _engine_call(self, piece: ToolCallChunk) -> list[Delta]:
        if piece.index and not self._format.parallel:
            return []
        deltas: list[Delta] = []
        is_new = ("engine", piece.index) not in self._call_numbers
        index = self._call_number("engine", piece.index)
        if is_new:
            deltas.append(ToolCallStarted(self._number, index, self._tool_format.new_call_id(), piece.name))
        if piece.arguments:
            deltas.append(ArgumentsDelta(self._number, index, piece.arguments))
        return deltas

    def _call_number(self, reader: str, index: int) -> int:
        return self._call_numbers.setdefault((reader, index), len(self._call_numbers))

    def _with_logprobs(self, delta: Delta) -> Delta:
        """Text gets those of the tokens since the last delta. Only text has any."""
        logprobs, self._logprobs = self._logprobs, []
        return replace(delta, logprobs=logprobs) if logprobs and isinstance(delta, TextDelta) else delta

    def _reason(self, end: SequenceFinished) -> FinishReason:
        if end.reason == "length" or self._parser.is_in_call:
            return "length"
        return "tool_calls" if self._call_numbers else "stop"
