"""What a message holds, in either API's spelling."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from preheat.api.openai.fields import FAIL_FAST, Breakable, invalid, missing
from preheat.chat import Message, Role, Source, TextPart
from preheat.errors import InvalidRequest
from preheat.utils.safe_json import check_together, parse_json

_TEXT_TYPES = ("text", "input_text", "output_text", "reasoning_text", "summary_text", "refusal")


class Part(Breakable):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: Any = None
    input_audio: Any = None


def _as_parts(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "", "text": content}]
    if not isinstance(content, list):
        raise ValueError("it must be a string, or a list of parts")
    return [{"text": part} if isinstance(part, str) else part for part in content]


MAX_PARTS = 10_000

Content = Annotated[
    list[Part],
    FAIL_FAST,
    Field(max_length=MAX_PARTS),
    BeforeValidator(_as_parts, json_schema_input_type=str | list[Part]),
]
"""A string becomes one part, with no type."""


def read_message(role: Role, content: Sequence[Part], place: str, ttl: float, media: Collection[str]) -> Message:
    """`place` is the content's. Text parts are joined with a line break."""
    parts: list[dict[str, Any]] = []
    sections: list[TextPart] = []
    for at, part in enumerate(content):
        own = f"{place}[{at}]" if part.type else place
        if (kind := "image_url" if part.type == "input_image" else part.type) in media:
            parts.append(_media(kind, getattr(part, kind), own))
            continue
        parts.append({"type": "text", "text": (text := text_of(part, own))})
        start = sections[-1].end + 1 if sections else 0
        sections.append(TextPart(start, start + len(text), part.source(f"{own}.text" if part.type else own, ttl)))
    text = "\n".join(part["text"] for part in parts if "text" in part)
    return Message(role, text, parts=tuple(parts) if len(sections) < len(parts) else (), sections=tuple(sections))


def ending_in(message: Message, source: Source) -> Message:
    """A breakpoint on a whole message follows the last thing in it."""
    if source.ttl is None:
        return message
    if message.tool_calls:
        *calls, call = message.tool_calls
        return replace(message, tool_calls=(*calls, replace(call, source=Source(call.source.json_path, source.ttl))))
    *sections, last = message.sections or [TextPart(0, len(message.content), source)]
    return replace(message, sections=(*sections, replace(last, source=Source(last.source.json_path, source.ttl))))


def text_of(part: Part, place: str) -> str:
    if part.type and part.type not in _TEXT_TYPES:
        raise InvalidRequest(
            f"{place} is of type {part.type[:40]!r}, which this model cannot read.",
            code="unsupported_content",
            param=place,
        )
    name = "refusal" if part.type == "refusal" else "text"
    if (text := getattr(part, name)) is None:
        raise missing(f"{place}.{name}")
    return str(text)


def check_arguments(replayed: Iterable[Any], param: str) -> None:
    """Tool calls' arguments are JSON inside strings, which the limits on the body have not looked into."""
    try:
        check_together([arguments for arguments in replayed if isinstance(arguments, str)])
    except ValueError as error:
        raise invalid(param, f"with all its tool calls' arguments together, {error}") from None


def read_arguments(replayed: Any) -> Mapping[str, Any]:
    """Templates want an object. Whatever else a model once wrote is kept, as a 400 would end the conversation."""
    value = replayed
    if isinstance(replayed, str):
        try:
            value = parse_json(replayed.strip() or "null")
        except ValueError:
            value = replayed
    if value is None:
        return {}
    return value if isinstance(value, dict) else {"arguments": value}


def _media(kind: str, content: Any, place: str) -> dict[str, Any]:
    content = {"url": content} if isinstance(content, str) else content
    # The engine would fetch any other URL, from inside the operator's network.
    if not isinstance(content, dict) or not (kind != "image_url" or str(content.get("url")).startswith("data:")):
        raise InvalidRequest(f"{place} must hold its data itself, an image as a data: URL.", param=place)
    return {"type": kind, kind: content}
