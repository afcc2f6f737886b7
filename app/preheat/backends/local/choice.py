"""One choice of an answer, from an engine's text to events."""

from dataclasses import replace

from preheat.backends.local.task import Ended, Piece, Task
from preheat.events import ChatEvent, ChoiceEnded, Delta, FinishReason, Logprob, TextDelta
from preheat.text.parser import ReplyParser


class Choice:
    def __init__(self, number: int, task: Task, *, has_markers: bool) -> None:
        format_ = task.request.format
        is_json = not has_markers and format_.is_forced
        self.tokens = self.reasoning_tokens = 0
        self._number = number
        self._is_wanted = task.request.max_tokens != 0
        self._logprobs: list[Logprob] = []
        self._parser = ReplyParser(
            task.dialect,
            number,
            {tool.name for tool in format_.tools},
            parallel=format_.parallel,
            thinking=task.is_thinking,
            bare=is_json,
            is_json=format_.schema is not None,
        )

    def read(self, output: Piece | Ended) -> list[ChatEvent]:
        if not self._is_wanted:
            return [ChoiceEnded(self._number, "length")] if isinstance(output, Ended) else []
        parser, was_thinking = self._parser, self._parser.is_thinking
        if isinstance(output, Piece):
            self._logprobs += output.logprobs
            deltas = parser.push(output.text)
        else:
            deltas = parser.push("", is_last=True)
        if was_thinking or parser.is_thinking:
            self.reasoning_tokens += output.tokens - self.tokens
            self._logprobs.clear()
        self.tokens = output.tokens
        events: list[ChatEvent] = list(map(self._with_logprobs, deltas))
        return [*events, ChoiceEnded(self._number, self._reason(output))] if isinstance(output, Ended) else events

    def _with_logprobs(self, delta: Delta) -> Delta:
        """Text gets those of the tokens since the last delta. Only text has any."""
        logprobs, self._logprobs = self._logprobs, []
        return replace(delta, logprobs=logprobs) if logprobs and isinstance(delta, TextDelta) else delta

    def _reason(self, end: Ended) -> FinishReason:
        if end.reason == "length" or self._parser.is_in_call:
            return "length"
        return "tool_calls" if self._parser.calls else "stop"
