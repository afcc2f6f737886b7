"""Reads a message's content and its tool calls' arguments, as chat completions or the Responses API spell them."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, GetPydanticSchema, ValidatorFunctionWrapHandler, WrapValidator

from preheat.api.openai.fields import FAIL_FAST, BreakpointHolder, invalid, missing
from preheat.api.quick_json import parse_request_json
from preheat.chat import Message, Role, Source, TextPart
from preheat.errors import InvalidRequest
from preheat.utils.safe_json import check_together, parse_json

MAX_PARTS = 10_000
UNREADABLE_RESULT = "[An image or a file was left out here, since this model cannot read it.]"
"""This stands in a tool's result. The client sends that again in every turn, so a 400 would end the conversation."""

_REASONING_TYPES = ("thinking", "reasoning")
_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


class Part(BreakpointHolder):
    """One part of a message's content holds text, an image, audio, or the assistant's earlier reasoning."""

    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    thinking: Any = None
    image_url: Any = None
    input_audio: Any = None


def as_parts(content: Any) -> Any:
    """Returns a message's content as a list of parts, whether it came as that or as a string."""
    if isinstance(content, str):
        return [{"type": "", "text": content}]
    if not isinstance(content, list):
        raise ValueError("it must be a string, or a list of parts")
    return [{"text": part} if isinstance(part, str) else part for part in content]


Content = Annotated[
    list[Part],
    FAIL_FAST,
    Field(max_length=MAX_PARTS),
    BeforeValidator(as_parts, json_schema_input_type=str | list[Part]),
]
"""Content that is a plain string becomes one part with an empty type, which says that its JSON path has no index."""


def _keep_string(content: Any, read_parts: ValidatorFunctionWrapHandler) -> Any:
    return content if isinstance(content, str) else read_parts(content)


StringOrContent = Annotated[
    Sequence[Part] | str, GetPydanticSchema(lambda _, handler: handler(Content)), WrapValidator(_keep_string)
]
"""This is like `Content`, but a plain string stays one, which halves the time to read most messages."""


def read_message(role: Role, content: Sequence[Part], json_path: str, ttl: float, media: Collection[str]) -> Message:
    """Joins the content's text parts with line breaks, and records where in the body each of them came from.

    `json_path` is that of the content, `ttl` is for breakpoints that name none, and `media` lists the types of part
    besides text that the model reads.
    """
    all_parts: list[dict[str, Any]] = []
    text_parts: list[TextPart] = []
    reasonings: list[str] = []
    for index, part in enumerate(content):
        part_path = f"{json_path}[{index}]" if part.type else json_path
        if role == "assistant" and part.type in _REASONING_TYPES:
            reasonings.append(_reasoning_of(part, part_path))
            continue
        part_type = "image_url" if part.type == "input_image" else part.type
        if part_type in media:
            all_parts.append(media_part(part_type, getattr(part, part_type), part_path))
            continue
        text = text_of(part, part_path)
        text_path = f"{part_path}.text" if part.type else part_path
        start = text_parts[-1].end + len("\n") if text_parts else 0
        all_parts.append({"type": "text", "text": text})
        text_parts.append(TextPart(start, start + len(text), part.source(text_path, ttl)))
    joined_text = "\n".join(part["text"] for part in all_parts if "text" in part)
    has_media = len(text_parts) < len(all_parts)
    return Message(
        role,
        joined_text,
        reasoning="\n".join(reasonings) or None,
        parts=tuple(all_parts) if has_media else (),
        text_parts=tuple(text_parts),
    )


def _reasoning_of(part: Part, json_path: str) -> str:
    """Returns the text of a thinking part. Mistral's clients send a list of text parts in place of a string."""
    reasoning = part.text if part.thinking is None else part.thinking
    match reasoning:
        case None | str():
            return reasoning or ""
        case list() if all(isinstance(piece, dict) and isinstance(piece.get("text"), str) for piece in reasoning):
            return "".join(piece["text"] for piece in reasoning)
    raise invalid(f"{json_path}.thinking", "it must be a string, or a list of text parts")


def with_final_breakpoint(message: Message, source: Source) -> Message:
    """Moves a breakpoint on a whole message to the message's last tool call, or else to its last text part."""
    if source.ttl is None:
        return message
    if message.tool_calls:
        *earlier_calls, last_call = message.tool_calls
        last_call = replace(last_call, source=Source(last_call.source.json_path, source.ttl))
        return replace(message, tool_calls=(*earlier_calls, last_call))
    *earlier_parts, last_part = message.text_parts or [TextPart(0, len(message.content), source)]
    last_part = replace(last_part, source=replace(last_part.source, ttl=source.ttl))
    return replace(message, text_parts=(*earlier_parts, last_part))


def text_of(part: Part, json_path: str) -> str:
    """Returns the text of a text or refusal part, and refuses a part of any other type."""
    if part.type and part.type not in _TEXT_TYPES:
        raise InvalidRequest(
            f"{json_path} is of type {part.type[:40]!r}, which this model cannot read.",
            code="unsupported_content",
            param=json_path,
        )
    field_name = "refusal" if part.type == "refusal" else "text"
    text = getattr(part, field_name)
    if text is None:
        raise missing(f"{json_path}.{field_name}")
    return str(text)


def check_arguments(arguments_of_calls: Iterable[Any], param: str) -> None:
    """Applies the limits on a JSON body to tool calls' arguments, which are JSON hidden inside the body's strings."""
    try:
        check_together([arguments for arguments in arguments_of_calls if isinstance(arguments, str)])
    except ValueError as error:
        raise invalid(param, f"with all its tool calls' arguments together, {error}") from None


def read_arguments(arguments: Any) -> Mapping[str, Any]:
    """Returns the arguments of an earlier tool call as the object that chat templates expect.

    Anything else that a model once wrote is wrapped in an object, because a 400 would end the conversation for good.
    """
    value = arguments
    if isinstance(arguments, str):
        with suppress(ValueError):
            value = parse_request_json(arguments.strip() or "null")
    if value is None:
        return {}
    return value if isinstance(value, dict) else {"arguments": value}


def custom_tool_input(arguments: str) -> str:
    """Takes the string out of `{"input": "..."}`, closing the JSON if the reply was cut short.

    Arguments of any other form are returned as they are.
    """
    for missing_end in ("", "}", '"}'):
        with suppress(ValueError, KeyError, TypeError):
            tool_input = parse_json(arguments + missing_end)["input"]
            if isinstance(tool_input, str):
                return tool_input
    return arguments


def media_part(part_type: str, payload: Any, json_path: str) -> dict[str, Any]:
    """Returns an image or audio part in the form of chat completions, and refuses one that does not hold its data."""
    if isinstance(payload, str):
        payload = {"url": payload}
    holds_data = isinstance(payload, dict)
    if holds_data and part_type == "image_url":
        # The engine would fetch any other URL, from inside the operator's network.
        holds_data = str(payload.get("url")).startswith("data:")
    if not holds_data:
        raise InvalidRequest(f"{json_path} must hold its data itself, an image as a data: URL.", param=json_path)
    return {"type": part_type, part_type: payload}
