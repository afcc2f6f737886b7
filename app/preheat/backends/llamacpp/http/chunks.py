"""Reads the chunks that llama-server streams.

They come in two shapes. `/completion` puts its fields at the top level. `/v1/chat/completions` uses OpenAI's shape, in
which llama-server has already set reasoning and tool calls apart from the text.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from preheat.events import MIN_LOGPROB, Logprob
from preheat.frontend.engine_request import ReasoningChunk, ReplyOutput, SequenceFinished, TextChunk, ToolCallChunk
from preheat.text.detokenizer import StopScanner

Chunk = dict[str, Any]


def tokens_so_far(chunk: Chunk) -> int:
    """Returns how many tokens have been generated, or 0 if the chunk does not say."""
    return int(chunk.get("tokens_predicted") or chunk.get("timings", {}).get("predicted_n", 0))


def stop_reason(chunk: Chunk) -> str | None:
    """Returns llama-server's word for why the reply ended, or None if the reply goes on."""
    reason: str | None = chunk["choices"][0]["finish_reason"] if chunk.get("choices") else chunk.get("stop_type")
    return reason


class ReplyReader:
    """Turns one reply's chunks into outputs."""

    def __init__(
        self, top_logprobs: int | None, stops: Sequence[str], end_tokens: frozenset[int], min_tokens: int
    ) -> None:
        """`stops` and `end_tokens` are unknown to llama-server, and so are looked for here."""
        self._end_tokens = end_tokens
        self._min_tokens = min_tokens
        self._top_logprobs = top_logprobs
        self._stop_scanner = StopScanner(stops)

    def read(self, chunk: Chunk, generated: int) -> Iterator[ReplyOutput]:
        """Yields what a chunk adds to a reply of `generated` tokens, and then the reply's ending if it has ended."""
        if generated > self._min_tokens and not self._end_tokens.isdisjoint(chunk.get("tokens", ())):
            yield from self._held_text(generated)
            yield SequenceFinished("stop", generated)
            return
        scanner = self._stop_scanner
        for output in _read_outputs(chunk, generated, self._top_logprobs):
            if isinstance(output, TextChunk):
                yield replace(output, text=scanner.push(output.text))
            else:
                yield from self._held_text(generated)
                yield output
            if scanner.stopped:
                yield SequenceFinished("stop", generated, scanner.stop_string)
                return
        if reason := stop_reason(chunk):
            yield from self._held_text(generated)
            is_cut = reason in ("limit", "length")
            yield SequenceFinished("length" if is_cut else "stop", generated, chunk.get("stopping_word") or None)

    def _held_text(self, generated: int) -> Iterator[TextChunk]:
        """Yields the text that was held back since it might have become a stop string."""
        if held := self._stop_scanner.flush():
            yield TextChunk(held, generated)


def _read_outputs(
    chunk: Chunk, generated: int, top_logprobs: int | None
) -> Iterator[TextChunk | ReasoningChunk | ToolCallChunk]:
    """Yields the reasoning, the tool calls and the text that a chunk adds to a reply of `generated` tokens.

    The text comes with logprobs, and `top_logprobs` alternatives for each token, unless that is None.
    """
    [choice] = chunk.get("choices") or [{}]
    delta = choice.get("delta", chunk)
    reasoning = delta.get("reasoning_content")
    if reasoning:
        yield ReasoningChunk(reasoning, generated)
    for tool_call in delta.get("tool_calls", ()):
        function = tool_call.get("function", {})
        yield ToolCallChunk(tool_call["index"], function.get("name", ""), function.get("arguments", ""), generated)

    text = delta.get("content") or ""
    is_text = text or not (reasoning or "tool_calls" in delta)
    logprobs: list[Logprob] = []
    if is_text and top_logprobs is not None:
        logprobs = [_read_logprob(entry, top_logprobs) for entry in _logprob_entries(chunk, choice) if entry["bytes"]]
    if text or logprobs:
        yield TextChunk(text, generated, logprobs)


def _logprob_entries(chunk: Chunk, choice: Mapping[str, Any]) -> Sequence[Mapping[str, Any]]:
    return chunk.get("completion_probabilities") or (choice.get("logprobs") or {}).get("content") or ()


def _read_logprob(entry: Mapping[str, Any], top_logprobs: int) -> Logprob:
    alternatives = [_read_logprob(other, top_logprobs) for other in entry.get("top_logprobs", ())[:top_logprobs]]
    logprob = MIN_LOGPROB if entry["logprob"] is None else max(entry["logprob"], MIN_LOGPROB)
    return Logprob(bytes(entry["bytes"]), logprob, alternatives)
