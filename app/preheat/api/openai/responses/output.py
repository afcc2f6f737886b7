"""Gathers an answer's deltas into a response's output items, and writes the stream's events for each item."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from preheat.api.openai.content import custom_tool_input
from preheat.api.openai.responses.tools import ClientName
from preheat.api.openai.usage import logprob_json
from preheat.api.translator import Json
from preheat.events import ArgumentsDelta, Delta, ReasoningDelta, TextDelta, ToolCallStarted

_ID_PREFIXES = {"reasoning": "rs", "message": "msg", "function_call": "fc", "custom_tool_call": "ctc"}
_TEXT_NAMES = {
    "reasoning": "reasoning_text",
    "message": "output_text",
    "function_call": "function_call_arguments",
    "custom_tool_call": "custom_tool_call_input",
}
"""Each type of item has a name for its text, which is the stem of its events and the type of its content part."""


@dataclass
class _OpenItem:
    """An output item that is still being generated. Its methods return the events that tell the client of it."""

    id: str
    type: str
    output_index: int
    fields: Json
    """The item has these fields besides its id, type and status. Its text is not among them until it closes."""
    texts: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    def begin(self) -> list[Json]:
        events = [self._item_event("added", self._json("in_progress"))]
        if self._has_content_part:
            events.append(self._event("content_part.added", part=self._content_part("")))
        return events

    def append(self, delta: TextDelta | ReasoningDelta | ArgumentsDelta) -> list[Json]:
        self.texts.append(delta.text)
        if isinstance(delta, TextDelta):
            logprobs = [logprob_json(entry) for entry in delta.logprobs]
            self.logprobs += logprobs
            return [self._text_event("delta", delta=delta.text, logprobs=_without_bytes(logprobs))]
        if self.type == "custom_tool_call":
            return []  # the input is a string inside the JSON arguments, so it is sent whole, at the end
        return [self._text_event("delta", delta=delta.text)]

    def close(self, status: str) -> tuple[Json, list[Json]]:
        """Returns the finished item, and its last events."""
        text = "".join(self.texts)
        if self.type == "function_call":
            self.fields["arguments"] = text
            events = [self._text_event("done", name=self.fields["name"], arguments=text)]
        elif self.type == "custom_tool_call":
            tool_input = custom_tool_input(text)
            self.fields["input"] = tool_input
            events = [self._text_event("delta", delta=tool_input), self._text_event("done", input=tool_input)]
        else:
            part = self._content_part(text)
            self.fields["content"] = [part]
            text_done = self._text_event("done", text=text)
            if self.type == "message":
                text_done["logprobs"] = _without_bytes(self.logprobs)
            events = [text_done, self._event("content_part.done", part=part)]
        item = self._json(status)
        return item, [*events, self._item_event("done", item)]

    @property
    def _has_content_part(self) -> bool:
        """Messages and reasoning hold their text in one content part, and tool calls in a field of their own."""
        return "content" in self.fields

    def _json(self, status: str) -> Json:
        item = {"id": self.id, "type": self.type, **self.fields}
        if self.type != "custom_tool_call":  # the API gives that type no status
            item["status"] = status
        return item

    def _content_part(self, text: str) -> Json:
        part: Json = {"type": _TEXT_NAMES[self.type], "text": text}
        if self.type == "message":
            part |= {"annotations": [], "logprobs": list(self.logprobs)}
        return part

    def _item_event(self, stage: str, item: Json) -> Json:
        return {"type": f"response.output_item.{stage}", "output_index": self.output_index, "item": item}

    def _text_event(self, stage: str, **fields: object) -> Json:
        return self._event(f"{_TEXT_NAMES[self.type]}.{stage}", **fields)

    def _event(self, name: str, /, **fields: object) -> Json:
        event: Json = {"type": f"response.{name}", "item_id": self.id, "output_index": self.output_index}
        if self._has_content_part:
            event["content_index"] = 0
        return event | fields


class OutputBuilder:
    """Builds a response's `output`, with one item open at a time.

    Each method returns the stream's events for the change that it made. An event is never altered afterwards.
    """

    def __init__(self, response_key: str, client_names: Mapping[str, ClientName]) -> None:
        """`response_key` is the response's id without its prefix. It goes into each item's id."""
        self.items: list[Json] = []
        """These items have been closed."""
        self._response_key = response_key
        self._client_names = client_names
        self._open_item: _OpenItem | None = None

    def add(self, delta: Delta) -> list[Json]:
        """Adds a delta to the open item, or to a new item if the delta is of another kind."""
        events = []
        match delta:
            case ToolCallStarted(id=call_id, name=name):
                called = self._client_names.get(name, ClientName("function", name))
                if called.type == "custom":
                    return self._begin_item("custom_tool_call", call_id=call_id, **called.fields, input="")
                return self._begin_item("function_call", call_id=call_id, **called.fields, arguments="")
            case ReasoningDelta() if self._open_type != "reasoning":
                events = self._begin_item("reasoning", summary=[], content=[])
            case TextDelta() if self._open_type != "message":
                events = self._begin_message()
        assert self._open_item, "a tool call starts before its arguments"
        return events + self._open_item.append(delta)

    def close_item(self, status: str) -> list[Json]:
        """Moves the open item, if there is one, to `items`."""
        if self._open_item is None:
            return []
        item, events = self._open_item.close(status)
        self.items.append(item)
        self._open_item = None
        return events

    def ensure_answer(self) -> list[Json]:
        """Opens an empty message unless the output ends in a message or a tool call.

        Clients take a response with neither for a model that is still thinking.
        """
        if self._open_type in (None, "reasoning"):
            return self._begin_message()
        return []

    @property
    def _open_type(self) -> str | None:
        return self._open_item.type if self._open_item else None

    def _begin_message(self) -> list[Json]:
        return self._begin_item("message", role="assistant", content=[])

    def _begin_item(self, item_type: str, **fields: object) -> list[Json]:
        """Completes the open item, and opens the next."""
        events = self.close_item("completed")
        output_index = len(self.items)
        item_id = f"{_ID_PREFIXES[item_type]}_{self._response_key}_{output_index}"
        self._open_item = _OpenItem(item_id, item_type, output_index, fields)
        return events + self._open_item.begin()


def _without_bytes(logprobs: list[Json]) -> list[Json]:
    """Returns logprobs as events have them: like a content part's, but without the tokens' bytes."""

    def token_and_logprob(entry: Json) -> Json:
        return {"token": entry["token"], "logprob": entry["logprob"]}

    return [
        token_and_logprob(entry) | {"top_logprobs": list(map(token_and_logprob, entry["top_logprobs"]))}
        for entry in logprobs
    ]
