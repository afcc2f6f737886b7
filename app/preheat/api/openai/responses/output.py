"""An answer's deltas as output items, and the events that tell of each."""

from collections.abc import Collection
from contextlib import suppress

from preheat.api.openai.usage import logprob_json
from preheat.api.translator import Json
from preheat.events import ArgumentsDelta, Delta, ReasoningDelta, TextDelta, ToolCallStarted
from preheat.utils.safe_json import parse_json

# For each type of item: its id's prefix, and the stem of its delta and done events.
_KINDS = {
    "reasoning": ("rs", "reasoning_text"),
    "message": ("msg", "output_text"),
    "function_call": ("fc", "function_call_arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input"),
}


class Output:
    """One item is open at a time. An event that it gives is never changed afterwards."""

    def __init__(self, response: str, custom_tools: Collection[str]) -> None:
        self.items: list[Json] = []
        self._response = response
        self._custom_tools = custom_tools
        self._open: Json | None = None
        self._texts: list[str] = []
        self._logprobs: list[Json] = []

    def add(self, delta: Delta) -> list[Json]:
        events = []
        match delta:
            case ToolCallStarted(id=call_id, name=name):
                kind, field = (
                    ("custom_tool_call", "input") if name in self._custom_tools else ("function_call", "arguments")
                )
                return self.close("completed") + self._begin(kind, call_id=call_id, name=name, **{field: ""})
            case ReasoningDelta() if self._kind != "reasoning":
                events = self.close("completed") + self._begin("reasoning", summary=[], content=[])
            case TextDelta() if self._kind != "message":
                events = self.close("completed") + self._begin("message", role="assistant", content=[])
        self._texts.append(delta.text)
        if isinstance(delta, TextDelta):
            self._logprobs += (logprobs := list(map(logprob_json, delta.logprobs)))
            return [*events, self._text_event("delta", delta=delta.text, logprobs=_brief(logprobs))]
        # A custom tool's input is a string inside the arguments, so it comes whole, at the end.
        is_withheld = isinstance(delta, ArgumentsDelta) and self._kind == "custom_tool_call"
        return events if is_withheld else [*events, self._text_event("delta", delta=delta.text)]

    def close(self, status: str) -> list[Json]:
        if self._open is None:
            return []
        text = "".join(self._texts)
        if self._kind == "function_call":
            content: Json = {"arguments": text}
            events = [self._text_event("done", name=self._open["name"], **content)]
        elif self._kind == "custom_tool_call":
            content = {"input": _custom_input(text)}
            events = [self._text_event("delta", delta=content["input"]), self._text_event("done", **content)]
        else:
            content = {"content": [part := self._part(text)]}
            logprobs = {"logprobs": _brief(self._logprobs)} if self._kind == "message" else {}
            events = [self._text_event("done", text=text, **logprobs), self._event("content_part.done", part=part)]
        item = self._open | content | self._status(status)
        events.append({"type": "response.output_item.done", "output_index": len(self.items), "item": item})
        self.items.append(item)
        self._open, self._texts, self._logprobs = None, [], []
        return events

    def ensure_answer(self) -> list[Json]:
        """Clients take a response with no message and no call for a model that is still thinking."""
        if self._kind not in (None, "reasoning"):
            return []
        return self.close("completed") + self._begin("message", role="assistant", content=[])

    @property
    def _kind(self) -> str | None:
        return self._open["type"] if self._open else None

    def _begin(self, kind: str, **fields: object) -> list[Json]:
        self._open = {"id": f"{_KINDS[kind][0]}_{self._response}_{len(self.items)}", "type": kind, **fields}
        item = self._open | self._status("in_progress")
        events = [{"type": "response.output_item.added", "output_index": len(self.items), "item": item}]
        return events + ([self._event("content_part.added", part=self._part(""))] if "content" in fields else [])

    def _status(self, status: str) -> Json:
        return {} if self._kind == "custom_tool_call" else {"status": status}

    def _part(self, text: str) -> Json:
        more = {"annotations": [], "logprobs": list(self._logprobs)} if self._kind == "message" else {}
        return {"type": _KINDS[str(self._kind)][1], "text": text} | more

    def _text_event(self, stage: str, **fields: object) -> Json:
        return self._event(f"{_KINDS[str(self._kind)][1]}.{stage}", **fields)

    def _event(self, name: str, /, **fields: object) -> Json:
        assert self._open
        where = {"item_id": self._open["id"], "output_index": len(self.items)}
        return {
            "type": f"response.{name}",
            **where,
            **({"content_index": 0} if "content" in self._open else {}),
            **fields,
        }


def _brief(logprobs: list[Json]) -> list[Json]:
    """Events give no bytes."""

    def brief(entry: Json) -> Json:
        return {"token": entry["token"], "logprob": entry["logprob"]}

    return [brief(entry) | {"top_logprobs": list(map(brief, entry["top_logprobs"]))} for entry in logprobs]


def _custom_input(arguments: str) -> str:
    for ending in ("", "}", '"}'):  # it may have been cut short
        with suppress(ValueError, KeyError, TypeError):
            if isinstance(text := parse_json(arguments + ending)["input"], str):
                return text
    return arguments
