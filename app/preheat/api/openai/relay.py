"""Reads along with a relayed answer, for its usage, its id and whether it is whole."""

import re
from typing import Any

from preheat.events import UpstreamUsage
from preheat.utils.safe_json import load_json
from preheat.utils.sse import event_data

# Inside a JSON string these quotes would be escaped. So most events, which are only text, are never parsed.
_NOTABLE = re.compile(rb'"finish_reason"\s*:\s*"|"(?:usage|response)"\s*:\s*\{|"error"')
_RESPONSE_ENDS = ("response.completed", "response.incomplete", "response.failed", "error")


class UsageReader:
    def __init__(self, choices: int, *, counts_hits: bool) -> None:
        self._counts_hits = counts_hits
        self.usage = UpstreamUsage(None, None)
        self.response_id: str | None = None
        self.has_ended = False
        """Whether the last event has come. Clients hang up at it, and do not wait for the upstream to."""
        self._unfinished = choices

    @property
    def is_whole(self) -> bool:
        """Whether every choice has its finish reason, or the upstream has itself reported an error."""
        return self._unfinished <= 0

    def event(self, event: bytes) -> None:
        if b"[DONE]" in event and event_data(event) == b"[DONE]":
            self.has_ended = True
        elif _NOTABLE.search(event) or b"response." in event[:64]:
            self.body(event_data(event))

    def body(self, content: bytes) -> None:
        try:
            message = load_json(content)
        except (ValueError, RecursionError):
            return
        if _get(message, "error") or _get(message, "type") in _RESPONSE_ENDS:
            self._unfinished, self.has_ended = 0, True
        if isinstance(choices := _get(message, "choices"), list):
            self._unfinished -= sum(bool(_get(choice, "finish_reason")) for choice in choices)
        message = _get(message, "response") or message
        if _get(message, "object") == "response" and isinstance(message.get("id"), str):
            self.response_id = message["id"]
        for name, reply in (("prompt_tokens", "completion_tokens"), ("input_tokens", "output_tokens")):
            if isinstance(tokens := _get(message, "usage", name), int):
                counts = _get(message, "usage", f"{name}_details", "cached_tokens"), _get(message, "usage", reply)
                cached, completion = (own if isinstance(own, int) else None for own in counts)
                self.usage = UpstreamUsage(tokens, cached if self._counts_hits else None, completion)


def _get(value: Any, *path: str) -> Any:
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value
