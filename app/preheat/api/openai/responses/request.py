"""Its body, and its items as chat's messages."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from preheat.api.openai.content import Content, ending_in, read_arguments, read_message, text_of
from preheat.api.openai.fields import FAIL_FAST, MAX_LOGPROBS, MAX_TOOLS, Breakable, ConversationBody, Wire, missing
from preheat.api.openai.tools import AUTO, ResponsesTool, TextFormat, ToolChoice
from preheat.api.translator import Json
from preheat.chat import Message, TextPart, ToolCall

UNBUILT: dict[str, tuple[object, ...]] = {
    "background": (False,),
    "conversation": (),
    "prompt": (),
    "context_management": ([],),
    "moderation": (),
}


class Item(Breakable):
    type: Literal[
        "message",
        "reasoning",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "item_reference",
    ] = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content | None = None
    summary: Content = []
    call_id: str = ""
    name: str | None = None
    arguments: Any = None
    input: str = ""
    output: Content | None = None

    @property
    def is_reference(self) -> bool:
        return self.type == "item_reference" or self.model_fields_set == {"id"}


class _Text(Wire):
    format: TextFormat = TextFormat()
    verbosity: Literal["low", "medium", "high"] | None = None


class _Reasoning(Wire):
    effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class Continuing(Wire):
    previous_response_id: str | None = None


class ResponsesBody(ConversationBody, Continuing):
    input: Annotated[list[Item], FAIL_FAST, BeforeValidator(_as_items, json_schema_input_type=str | list[Item])] = []
    instructions: str | None = None
    max_output_tokens: int | None = Field(None, ge=1)
    tools: Annotated[list[ResponsesTool], FAIL_FAST, Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = AUTO
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: list[str] = []
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    metadata: dict[str, str] = {}
    store: bool = True

    @property
    def has_logprobs(self) -> bool:
        return self.top_logprobs > 0 or "message.output_text.logprobs" in self.include


def read_items(items: Sequence[tuple[str, Item]], ttl: float, media: Collection[str]) -> list[Message]:
    """Each comes with its place. What the assistant did in one turn is one message: reasoning, text, and calls."""
    turns: list[list[Message]] = []
    for place, item in items:
        message = ending_in(_message(item, place, ttl, media), item.source(place, ttl))
        if turns and turns[-1][0].role == message.role == "assistant" and not message.reasoning:
            turns[-1].append(message)
        else:
            turns.append([message])
    return [turn[0] if len(turn) == 1 else _joined(turn) for turn in turns]


def listed(item: Item, id_: str) -> Json:
    """An input item, as the API returns it."""

    def parts(content: Content | None, kind: str) -> list[Json]:
        more: Json = {"annotations": []} if kind == "output_text" else {}
        image = {"type": "input_image", "detail": "auto"}
        return [
            image | {"image_url": part.image_url}
            if part.image_url
            else {"type": kind, "text": part.text or part.refusal or ""} | more
            for part in content or ()
        ]

    head = {"id": id_, "type": item.type, "status": "completed"}
    match item.type:
        case "message":
            kind = "output_text" if item.role == "assistant" else "input_text"
            return head | {"role": item.role, "content": parts(item.content, kind)}
        case "reasoning":
            return head | {
                "summary": parts(item.summary, "summary_text"),
                "content": parts(item.content, "reasoning_text"),
            }
        case "function_call":
            arguments = item.arguments if isinstance(item.arguments, str) else "{}"
            return head | {"call_id": item.call_id, "name": item.name, "arguments": arguments}
        case "custom_tool_call":
            return head | {"call_id": item.call_id, "name": item.name, "input": item.input}
    return head | {"call_id": item.call_id, "output": parts(item.output, "input_text")}


def _message(item: Item, place: str, ttl: float, media: Collection[str]) -> Message:
    def required(name: str) -> Any:
        if (value := getattr(item, name)) is None:
            raise missing(f"{place}.{name}")
        return value

    match item.type:
        case "reasoning":
            parts = item.content or item.summary
            return Message("assistant", "", reasoning="\n".join(text_of(part, place) for part in parts) or None)
        case "function_call" | "custom_tool_call":
            arguments = read_arguments(item.arguments) if item.type == "function_call" else {"input": item.input}
            call = ToolCall(item.call_id, required("name"), arguments, item.source(place, ttl))
            return Message("assistant", "", tool_calls=(call,))
        case "function_call_output" | "custom_tool_call_output":
            result = read_message("tool", required("output"), _within(place, "output"), ttl, media)
            return replace(result, tool_call_id=item.call_id)
    return read_message(required("role"), required("content"), _within(place, "content"), ttl, media)


def _within(place: str, name: str) -> str:
    return f"{place}.{name}" if place.endswith("]") else place


def _joined(messages: Sequence[Message]) -> Message:
    texts: list[str] = []
    sections: list[TextPart] = []
    length = 0
    for message in messages:
        start = length + bool(length and message.content)  # a line break goes between two texts
        sections += (TextPart(own.start + start, own.end + start, own.source) for own in message.sections)
        if message.content:
            texts.append(message.content)
            length = start + len(message.content)
    calls = tuple(call for message in messages for call in message.tool_calls)
    return replace(messages[0], content="\n".join(texts), sections=tuple(sections), tool_calls=calls)
