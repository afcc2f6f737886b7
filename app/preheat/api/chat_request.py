"""Request bodies: the fields that every route shares, and all of `POST /v1/chat/completions`."""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from preheat.chat import ChatRequest, Message, Sampling, ToolCall
from preheat.config.settings import PartitionField
from preheat.errors import InvalidRequest
from preheat.safe_json import parse_json

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024

# Fields that would change the answer and are not built, each with the values that would not.
_NOT_BUILT: dict[str, tuple[object, ...]] = {
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "response_format": ({"type": "text"}, {}),
    "n": (1,),
    "logprobs": (False,),
    "top_logprobs": (0,),
    "modalities": (["text"], []),
    "audio": (),
    "reasoning_effort": (),
    "verbosity": ("medium",),
    "web_search_options": (),
    "moderation": (),
    "chat_template_kwargs": ({},),
}


class _Wire(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("it must be an object")
        return {key: value for key, value in fields.items() if value is not None}


class _Function(_Wire):
    name: str
    arguments: Any = None


class _ToolCall(_Wire):
    id: str = ""
    function: _Function


class _Part(_Wire):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None
    image_url: Any = None
    input_audio: Any = None


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise ValueError("it must be a string, or a list of parts")
    return [{"text": part} if isinstance(part, str) else part for part in _as_list(content)]


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class _Message(_Wire):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[list[_Part], Field(fail_fast=True), BeforeValidator(_as_parts)] | None = None
    refusal: str = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Annotated[list[_ToolCall], Field(fail_fast=True)] = []
    function_call: _Function | None = None
    tool_call_id: str | None = None


class _StreamOptions(_Wire):
    include_usage: bool = False


_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Fraction = Annotated[float, Field(ge=0, le=1)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class Envelope(_Wire):
    """What the gateway itself needs of any request."""

    model: str | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    previous_response_id: str | None = None
    cache_salt: str = ""
    prompt_cache_key: str = ""
    user: str = ""
    safety_identifier: str = ""

    @property
    def labels(self) -> dict[str, str]:
        """The fields that a tenant may partition its cache by."""
        return {name: getattr(self, name) for name in get_args(PartitionField)}


class ChatBody(_Wire):
    messages: Annotated[list[_Message], Field(fail_fast=True, min_length=1)]
    max_completion_tokens: int | None = Field(None, ge=1)
    max_tokens: int | None = Field(None, ge=1)
    stop: Annotated[list[_Stop], Field(fail_fast=True, max_length=MAX_STOPS), BeforeValidator(_as_list)] = []
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: _Fraction | None = None
    top_k: int | None = Field(None, ge=-1)
    min_p: _Fraction | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None


def parse_envelope(fields: Mapping[str, Any]) -> Envelope:
    try:
        return Envelope.model_validate(fields)
    except ValidationError as error:
        raise _invalid(error) from None


def parse_chat(fields: Mapping[str, Any], max_messages: int, media: Collection[str] = ()) -> ChatRequest:
    for name, harmless in _NOT_BUILT.items():
        if fields.get(name) is not None and fields[name] not in harmless:
            raise InvalidRequest(
                f"{name} is not supported, and ignoring it would change the answer. Leave it out.",
                code="unsupported_parameter",
                param=name,
            )
    if isinstance(messages := fields.get("messages"), list) and len(messages) > max_messages:
        raise InvalidRequest(
            f"There are {len(messages)} messages, and the limit is {max_messages} (--max-messages).",
            code="too_many_messages",
            param="messages",
        )
    try:
        body = ChatBody.model_validate(fields)
    except ValidationError as error:
        raise _invalid(error) from None
    return ChatRequest(
        messages=tuple(_message(message, f"messages[{at}]", media) for at, message in enumerate(body.messages)),
        sampling=Sampling(**{name: getattr(body, name) for name in Sampling.__dataclass_fields__}),
        max_tokens=body.max_completion_tokens or body.max_tokens,
        stop=tuple(stop for stop in body.stop if stop),
    )


def _invalid(error: ValidationError) -> InvalidRequest:
    problem = error.errors(include_url=False, include_input=False)[0]
    steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"] if step != "[key]")
    param = "".join(steps).removeprefix(".")[:200]
    if problem["type"] == "missing":
        return InvalidRequest(f"{param} is required.", code="missing_required_parameter", param=param)
    reason = problem["msg"].removeprefix("Value error, ")
    return InvalidRequest(f"Invalid {param}: {reason}.", code="invalid_value", param=param)


def _message(wire: _Message, place: str, media: Collection[str]) -> Message:
    if wire.content is None and wire.role in ("system", "developer", "user"):
        param = f"{place}.content"
        raise InvalidRequest(f"{param} is required.", code="missing_required_parameter", param=param)
    parts = [_part(part, f"{place}.content[{at}]", media) for at, part in enumerate(wire.content or ())]
    texts = [part["text"] for part in parts if "text" in part]
    calls = [(call.id, call.function) for call in wire.tool_calls]
    if wire.function_call:
        calls.append(("", wire.function_call))
    return Message(
        role="tool" if wire.role == "function" else wire.role,
        content="\n".join(texts) or wire.refusal,
        name=wire.name,
        reasoning=wire.reasoning_content,
        tool_calls=tuple(ToolCall(id_, function.name, _arguments(function.arguments)) for id_, function in calls),
        tool_call_id=wire.tool_call_id,
        parts=tuple(parts) if len(texts) < len(parts) else (),
    )


def _part(part: _Part, place: str, media: Collection[str]) -> dict[str, Any]:
    if part.type not in media:
        return {"type": "text", "text": _text(part, place)}
    content = getattr(part, part.type)
    content = {"url": content} if isinstance(content, str) else content
    # The engine would fetch any other URL, from inside the operator's network.
    if not isinstance(content, dict) or not (part.type != "image_url" or str(content.get("url")).startswith("data:")):
        raise InvalidRequest(f"{place} must hold its data itself, an image as a data: URL.", param=place)
    return {"type": part.type, part.type: content}


def _text(part: _Part, place: str) -> str:
    if part.type not in ("text", "refusal"):
        raise InvalidRequest(
            f"{place} is of type {part.type[:40]!r}, which this model cannot read.",
            code="unsupported_content",
            param=place,
        )
    text = part.text if part.type == "text" else part.refusal
    if text is None:
        raise InvalidRequest(f"{place}.{part.type} is required.", code="missing_required_parameter", param=place)
    return text


def _arguments(replayed: Any) -> Mapping[str, Any]:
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
