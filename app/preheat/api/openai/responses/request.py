"""The body of `POST /v1/responses`, and the conversion of its input items into chat messages."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from preheat.api.openai.content import (
    UNREADABLE_RESULT,
    Content,
    Part,
    read_arguments,
    read_message,
    text_of,
    with_final_breakpoint,
)
from preheat.api.openai.fields import (
    FAIL_FAST,
    MAX_LOGPROBS,
    MAX_TOOLS,
    BreakpointHolder,
    ConversationBody,
    TokenLimit,
    WireModel,
    missing,
)
from preheat.api.openai.responses.tools import ResponsesTool
from preheat.api.openai.tools import AUTO_TOOL_CHOICE, TextFormat, ToolChoice, qualified_name
from preheat.api.openai.unsupported import Unsupported
from preheat.api.translator import Json
from preheat.chat import Message, ToolCall
from preheat.config.settings import ReasoningEffort
from preheat.text.messages import join_messages

UNSUPPORTED_FIELDS: Unsupported = {
    "background": (False,),
    "conversation": (),
    "prompt": (),
    "moderation": (),
}
SKIPPED_FIELDS = ("context_management",)
"""Clients send these unasked, and can do without them."""


class Item(BreakpointHolder):
    """An item is a message, reasoning, a tool call, a tool's output, or a reference to a stored output item."""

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
    encrypted_content: Any = None
    call_id: str = ""
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str = ""
    output: Content | None = None

    @property
    def is_reference(self) -> bool:
        """Says whether the item stands for a stored one. Clients may send just the id, with no type."""
        return self.type == "item_reference" or self.model_fields_set == {"id"}


class _Text(WireModel):
    """These options shape the reply's text."""

    format: TextFormat = TextFormat()
    verbosity: Literal["low", "medium", "high"] | None = None


class _Reasoning(WireModel):
    """The reasoning effort is passed to the model's chat template."""

    effort: ReasoningEffort | None = None


def _as_items(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ContinuationFields(WireModel):
    """The gateway reads this field before the rest of the body, since it can decide which backend answers."""

    previous_response_id: str | None = None


class ResponsesBody(ConversationBody, ContinuationFields):
    """This body asks for a response to its input, which may continue a stored response."""

    input: Annotated[list[Item], FAIL_FAST, BeforeValidator(_as_items, json_schema_input_type=str | list[Item])] = []
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    tools: Annotated[list[ResponsesTool], FAIL_FAST, Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoice = AUTO_TOOL_CHOICE
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: list[str] = []
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    metadata: dict[str, str] = {}
    store: bool = True
    truncation: Literal["auto", "disabled"] = "disabled"

    @property
    def wants_logprobs(self) -> bool:
        return self.top_logprobs > 0 or "message.output_text.logprobs" in self.include


def read_items(items: Sequence[tuple[str, Item]], ttl: float, media: Collection[str]) -> list[Message]:
    """Converts items, each paired with its JSON path, into the messages that a chat template expects.

    The assistant's reasoning, text and tool calls of one turn are separate items, but become one message.
    """
    turns: list[list[Message]] = []
    for json_path, item in items:
        message = with_final_breakpoint(_to_message(item, json_path, ttl, media), item.source(json_path, ttl))
        follows_assistant = bool(turns) and turns[-1][0].role == "assistant"
        if follows_assistant and message.role == "assistant" and not message.reasoning:  # reasoning opens a new turn
            turns[-1].append(message)
        else:
            turns.append([message])
    return [join_messages(turn, "\n") for turn in turns]


def without_unreadable(json_path: str, item: Item, media: Collection[str]) -> tuple[Item, list[str]]:
    """Returns an item as the model can read it, and the JSON paths of what it has lost."""
    if item.type == "reasoning" and item.encrypted_content and not item.content:
        return item, [f"{json_path}.encrypted_content"]
    unreadable_types = ("input_file",) if "image_url" in media else ("input_file", "input_image")
    parts = item.output or []
    lost = [f"{json_path}.output[{index}]" for index, part in enumerate(parts) if part.type in unreadable_types]
    if not lost:
        return item, []
    stand_in = Part(text=UNREADABLE_RESULT)
    readable = [stand_in if part.type in unreadable_types else part for part in parts]
    return item.model_copy(update={"output": readable}), lost


def input_item_json(item: Item, item_id: str) -> Json:
    """Describes an input item as `GET /v1/responses/ID/input_items` lists it."""
    header = {"id": item_id, "type": item.type, "status": "completed"}
    if item.namespace:
        header["namespace"] = item.namespace
    match item.type:
        case "message":
            text_type = "output_text" if item.role == "assistant" else "input_text"
            return header | {"role": item.role, "content": _content_json(item.content, text_type)}
        case "reasoning":
            return header | {
                "summary": _content_json(item.summary, "summary_text"),
                "content": _content_json(item.content, "reasoning_text"),
            }
        case "function_call":
            arguments = item.arguments if isinstance(item.arguments, str) else "{}"
            return header | {"call_id": item.call_id, "name": item.name, "arguments": arguments}
        case "custom_tool_call":
            return header | {"call_id": item.call_id, "name": item.name, "input": item.input}
    return header | {"call_id": item.call_id, "output": _content_json(item.output, "input_text")}


def _content_json(content: Content | None, text_type: str) -> list[Json]:
    """Describes content as a list of parts, in which every text part has the given type."""
    parts: list[Json] = []
    for part in content or ():
        if part.image_url:
            parts.append({"type": "input_image", "detail": "auto", "image_url": part.image_url})
            continue
        text_part: Json = {"type": text_type, "text": part.text or part.refusal or ""}
        if text_type == "output_text":
            text_part["annotations"] = []
        parts.append(text_part)
    return parts


def _to_message(item: Item, json_path: str, ttl: float, media: Collection[str]) -> Message:
    """Converts one item. Which of its fields are required depends on its type, so that is checked here."""

    def required(name: str) -> Any:
        value = getattr(item, name)
        if value is None:
            raise missing(f"{json_path}.{name}")
        return value

    match item.type:
        case "reasoning":
            reasoning = "\n".join(text_of(part, json_path) for part in item.content or item.summary)
            return Message("assistant", "", reasoning=reasoning or None)
        case "function_call" | "custom_tool_call":
            arguments = read_arguments(item.arguments) if item.type == "function_call" else {"input": item.input}
            name = qualified_name(item.namespace, required("name"))
            tool_call = ToolCall(item.call_id, name, arguments, item.source(json_path, ttl))
            return Message("assistant", "", tool_calls=(tool_call,))
        case "function_call_output" | "custom_tool_call_output":
            result = read_message("tool", required("output"), _field_path(json_path, "output"), ttl, media)
            return replace(result, tool_call_id=item.call_id)
    return read_message(required("role"), required("content"), _field_path(json_path, "content"), ttl, media)


def _field_path(item_path: str, name: str) -> str:
    """Returns the path of an item's field. An item made from a string, such as `instructions`, has no such field."""
    is_list_entry = item_path.endswith("]")
    return f"{item_path}.{name}" if is_list_entry else item_path
