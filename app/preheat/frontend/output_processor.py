"""One choice of an answer, from an engine's text to events."""

from dataclasses import replace

from preheat.events import (
    ArgumentsDelta,
    CallStarted,
    ChatEvent,
    ChoiceEnded,
    Delta,
    FinishReason,
    Logprob,
    ReasoningDelta,
    TextDelta,
)
from preheat.frontend.engine_request import CallPiece, Ended, Piece, ReasoningPiece, Task
from preheat.text.parser import ReplyParser


class Choice:
    """Text always goes through our parser, which finds the calls that the engine did not set apart."""

    def __init__(self, number: int, task: Task) -> None:
        format_ = task.request.format
        self.tokens = self.reasoning_tokens = 0
        self.deltas: list[Delta] = []
        """These are kept if the request has a schema or tools."""
        self.is_complete = False
        """It is set if the reply has ended by itself."""
        self._number = number
        self._dialect = task.dialect
        self._format = format_
        self._is_wanted = task.request.max_tokens != 0
        self._logprobs: list[Logprob] = []
        self._call_numbers: dict[tuple[str, int], int] = {}  # by who read the call, and its number for them
        self._parser = ReplyParser(
            task.dialect,
            number,
            {tool.name for tool in format_.tools},
            parallel=format_.parallel,
            thinking=task.is_thinking,
            bare=task.is_parsed_by_engine and format_.is_forced,
            is_json=format_.schema is not None,
        )

    def read(self, output: Piece | ReasoningPiece | CallPiece | Ended) -> list[ChatEvent]:
        if not self._is_wanted:
            return [ChoiceEnded(self._number, "length")] if isinstance(output, Ended) else []
        was_thinking = self._parser.is_thinking
        deltas = self._deltas_of(output)
        if was_thinking or self._parser.is_thinking or isinstance(output, ReasoningPiece):
            self.reasoning_tokens += output.tokens - self.tokens
            self._logprobs.clear()
        self.tokens = output.tokens
        if self._format.tools or self._format.schema is not None:
            self.deltas += deltas
        events: list[ChatEvent] = list(map(self._with_logprobs, deltas))
        if isinstance(output, Ended):
            reason = self._reason(output)
            self.is_complete = reason != "length"
            events.append(ChoiceEnded(self._number, reason))
        return events

    def _deltas_of(self, output: Piece | ReasoningPiece | CallPiece | Ended) -> list[Delta]:
        if isinstance(output, ReasoningPiece):
            return [ReasoningDelta(self._number, output.text)]
        if isinstance(output, CallPiece):
            return self._engine_call(output)
        if isinstance(output, Piece):
            self._logprobs += output.logprobs
            parsed = self._parser.push(output.text)
        else:
            parsed = self._parser.push("", is_last=True)
        return [
            replace(delta, index=self._call_number("parser", delta.index))
            if isinstance(delta, CallStarted | ArgumentsDelta)
            else delta
            for delta in parsed
        ]

    def _engine_call(self, piece: CallPiece) -> list[Delta]:
        if piece.index and not self._format.parallel:
            return []
        deltas: list[Delta] = []
        is_new = ("engine", piece.index) not in self._call_numbers
        index = self._call_number("engine", piece.index)
        if is_new:
            deltas.append(CallStarted(self._number, index, self._dialect.new_call_id(), piece.name))
        if piece.arguments:
            deltas.append(ArgumentsDelta(self._number, index, piece.arguments))
        return deltas

    def _call_number(self, reader: str, index: int) -> int:
        return self._call_numbers.setdefault((reader, index), len(self._call_numbers))

    def _with_logprobs(self, delta: Delta) -> Delta:
        """Text gets those of the tokens since the last delta. Only text has any."""
        logprobs, self._logprobs = self._logprobs, []
        return replace(delta, logprobs=logprobs) if logprobs and isinstance(delta, TextDelta) else delta

    def _reason(self, end: Ended) -> FinishReason:
        if end.reason == "length" or self._parser.is_in_call:
            return "length"
        return "tool_calls" if self._call_numbers else "stop"
