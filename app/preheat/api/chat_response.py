"""An answer's events as a chat completion, whole or in chunks."""

import time
import uuid
from typing import Any

from preheat.chat import ChatEvent, Finished, PromptUsage, TextDelta


class ChatWriter:
    def __init__(self, model: str, *, include_usage: bool) -> None:
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._include_usage = include_usage

    def whole(self, events: list[ChatEvent]) -> dict[str, Any]:
        [end] = (event for event in events if isinstance(event, Finished))
        content = "".join(event.text for event in events if isinstance(event, TextDelta))
        message = {"role": "assistant", "content": content, "refusal": None}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": end.reason}
        return {**self._head, "object": "chat.completion", "choices": [choice], "usage": _usage(end)}

    def chunks(self, event: ChatEvent) -> list[dict[str, Any]]:
        match event:
            case PromptUsage():
                return [self._chunk({"role": "assistant", "content": ""})]
            case TextDelta(text):
                return [self._chunk({"content": text})]
            case Finished(reason):
                last = self._chunk({}, reason)
                return [last, last | {"choices": [], "usage": _usage(event)}] if self._include_usage else [last]

    def _chunk(self, delta: dict[str, str], reason: str | None = None) -> dict[str, Any]:
        choice = {"index": 0, "delta": delta, "logprobs": None, "finish_reason": reason}
        usage = {"usage": None} if self._include_usage else {}
        return {**self._head, "object": "chat.completion.chunk", "choices": [choice], **usage}


def _usage(end: Finished) -> dict[str, Any]:
    return {
        "prompt_tokens": end.prompt.tokens,
        "completion_tokens": end.completion_tokens,
        "total_tokens": end.prompt.tokens + end.completion_tokens,
        "prompt_tokens_details": {
            "cached_tokens": end.prompt.cached,
            "cache_write_tokens": end.prompt.written,
        },
    }
