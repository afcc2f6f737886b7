"""Reads the chunks of llama-server's streams: those of `/completion`, and those of chat, which it has parsed."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from preheat.events import Logprob
from preheat.frontend.engine_request import ReasoningChunk, TextChunk, ToolCallChunk

Chunk = dict[str, Any]

_LEAST_LOGPROB = -9999


def tokens_so_far(chunk: Chunk) -> int:
    """Returns how many tokens have been generated, or 0 if the chunk does not say."""
    return int(chunk.get("tokens_predicted") or chunk.get("timings", {}).get("predicted_n", 0))


def stop_reason(chunk: Chunk) -> str | None:
    reason: str | None = chunk["choices"][0]["finish_reason"] if chunk.get("choices") else chunk.get("stop_type")
    return reason


def read_pieces(
    chunk: Chunk, tokens: int, alternatives: int | None
) -> Iterator[TextChunk | ReasoningChunk | ToolCallChunk]:
    """The reply has `tokens` so far. Logprobs are read if `alternatives` is not None."""
    [choice] = chunk.get("choices") or [{}]
    delta = choice.get("delta", chunk)
    if reasoning := delta.get("reasoning_content"):
        yield ReasoningChunk(reasoning, tokens)
    for call in delta.get("tool_calls", ()):
        function = call.get("function", {})
        yield ToolCallChunk(call["index"], function.get("name", ""), function.get("arguments", ""), tokens)
    text = delta.get("content") or ""
    entries = chunk.get("completion_probabilities") or (choice.get("logprobs") or {}).get("content") or ()
    is_text = text or not (reasoning or "tool_calls" in delta)
    logprobs = _read_logprobs(entries, alternatives) if is_text and alternatives is not None else []
    if text or logprobs:
        yield TextChunk(text, tokens, logprobs)


def _read_logprobs(entries: Sequence[Mapping[str, Any]], alternatives: int) -> list[Logprob]:
    def read(entry: Mapping[str, Any]) -> Logprob:
        top = list(map(read, entry.get("top_logprobs", ())[:alternatives]))
        logprob = _LEAST_LOGPROB if entry["logprob"] is None else max(entry["logprob"], _LEAST_LOGPROB)
        return Logprob(bytes(entry["bytes"]), logprob, top)

    return [read(entry) for entry in entries if entry["bytes"]]
