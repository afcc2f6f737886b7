"""How bodies are read, and the fields that several routes have."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, ValidationError, model_validator

from preheat.chat import CacheControl, Sampling, Source
from preheat.config.settings import PartitionField
from preheat.errors import InvalidRequest
from preheat.utils.units import DAY, parse_duration

MAX_STOPS, MAX_STOP_LENGTH = 64, 1024
MAX_LOGPROBS = 20
MAX_ALTERNATIVES = 512  # choices times top logprobs
MAX_TOOLS = 2048
MAX_LABEL_LENGTH = 4096
DEFAULT_TTL = 30 * 60.0

Object = dict[str, JsonValue]
FAIL_FAST = Field(fail_fast=True)
_Label = Annotated[str, Field(max_length=MAX_LABEL_LENGTH)]


class Wire(BaseModel):
    # Pydantic copies a default for each request, unless it is frozen.
    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("it must be an object")
        return {key: value for key, value in fields.items() if value is not None}

    @classmethod
    def read(cls, fields: object, place: str = "") -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors(include_url=False, include_input=False)[0]
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in problem["loc"] if step != "[key]")
        param = (place + "".join(steps)).removeprefix(".")[:200]
        raise missing(param) if problem["type"] == "missing" else invalid(param, problem["msg"])


def missing(param: str) -> InvalidRequest:
    return InvalidRequest(f"{param} is required.", code="missing_required_parameter", param=param)


def invalid(param: str, reason: str) -> InvalidRequest:
    return InvalidRequest(
        f"Invalid {param}: {reason.removeprefix('Value error, ')}.", code="invalid_value", param=param
    )


def refuse_unbuilt(fields: Mapping[str, Any], unbuilt: Mapping[str, tuple[object, ...]]) -> None:
    """`unbuilt` has fields that would change the answer, each with the values that would not."""
    for name, harmless in unbuilt.items():
        if fields.get(name) is not None and fields[name] not in harmless:
            raise InvalidRequest(
                f"{name} is not supported, and ignoring it would change the answer. Leave it out.",
                code="unsupported_parameter",
                param=name,
            )


def as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class _StreamOptions(Wire):
    include_usage: bool = False


class Envelope(Wire):
    """What the gateway itself needs of any request."""

    model: _Label | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    cache_salt: _Label = Field("", description="Gives the request a cache of its own inside the tenant.")
    prompt_cache_key: _Label = ""
    user: _Label = ""
    safety_identifier: _Label = ""

    @property
    def labels(self) -> dict[str, str]:
        """The fields that a tenant may partition its cache by."""
        return {name: getattr(self, name) for name in get_args(PartitionField)}


_Seconds = Annotated[
    float,
    Field(gt=0),
    BeforeValidator(lambda value: parse_duration(str(value)), json_schema_input_type=str),
]


class _Breakpoint(Wire):
    ttl: _Seconds | None = Field(None, examples=["30m"])


class Breakable(Wire):
    """A cache breakpoint may follow it, in OpenAI's spelling or in Anthropic's."""

    prompt_cache_breakpoint: _Breakpoint | None = None
    cache_control: _Breakpoint | None = None

    def source(self, place: str, default_ttl: float) -> Source:
        mark = self.prompt_cache_breakpoint or self.cache_control
        return Source(place, (mark.ttl or default_ttl) if mark else None)


class CacheOptions(Wire):
    mode: Literal["implicit", "explicit"] = "implicit"
    ttl: _Seconds = Field(DEFAULT_TTL, examples=["30m"], description="The least lifetime of what is cached.")
    prewarm: bool = False
    comparison_response_id: str | None = None


Retention = Literal["in_memory", "in-memory", "24h"]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Fraction = Annotated[float, Field(ge=0, le=1)]
_Stop = Annotated[str, Field(max_length=MAX_STOP_LENGTH)]


class Body(Envelope):
    """Of every route that generates text."""

    stop: Annotated[
        list[_Stop],
        Field(fail_fast=True, max_length=MAX_STOPS),
        BeforeValidator(as_list, json_schema_input_type=str | list[str]),
    ] = []
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: _Fraction | None = None
    top_k: int | None = Field(None, ge=-1)
    min_p: _Fraction | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    prompt_cache_options: CacheOptions | None = None
    prompt_cache_retention: Retention | None = None
    cache_control: _Breakpoint | None = None

    @property
    def ttl(self) -> float:
        """For a breakpoint that names none."""
        return self.prompt_cache_options.ttl if self.prompt_cache_options else DEFAULT_TTL

    @property
    def prewarm(self) -> bool:
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)

    def shared(self, max_tokens: int | None) -> dict[str, Any]:
        """The part of a `ChatRequest` that comes from these fields."""
        options = self.prompt_cache_options
        named = self.cache_control.ttl if self.cache_control else None
        ttl = (named or self.ttl) if options or self.cache_control else None
        whole = not options or options.mode == "implicit"
        return {
            "sampling": Sampling(**{name: getattr(self, name) for name in Sampling.__dataclass_fields__}),
            "max_tokens": 0 if self.prewarm else max_tokens,
            "stop": tuple(stop for stop in self.stop if stop),
            "caching": replace(retained(self.prompt_cache_retention), caches_whole_prompt=whole, ttl=ttl),
        }


class ConversationBody(Body):
    chat_template_kwargs: Object = {}
    parallel_tool_calls: bool = True

    def variables(self, effort: str | None, verbosity: str | None) -> dict[str, Any]:
        """For the chat template, which may or may not know them."""
        for name in self.chat_template_kwargs.keys() & {"messages", "tools", "add_generation_prompt"}:
            raise invalid("chat_template_kwargs", f"{name} is preheat's to set")
        hints = {"reasoning_effort": effort, "enable_thinking": effort and effort != "none", "verbosity": verbosity}
        return {name: value for name, value in hints.items() if value is not None} | self.chat_template_kwargs


def retained(retention: Retention | None) -> CacheControl:
    return CacheControl(in_memory=retention not in (None, "24h"), max_age=DAY if retention == "24h" else float("inf"))


def count_choices(fields: Mapping[str, Any]) -> int:
    """Returns `n` of a body that has not been validated, or 1 if it has no usable `n`."""
    choices = fields.get("n")
    return choices if isinstance(choices, int) and choices > 1 else 1


def check_alternatives(choices: int, alternatives: int, param: str) -> None:
    if choices * alternatives > MAX_ALTERNATIVES:
        raise invalid(param, f"{choices} choices with {alternatives} each are over the limit of {MAX_ALTERNATIVES}")


def check_count(messages: object, limit: int, param: str) -> None:
    if isinstance(messages, list) and len(messages) > limit:
        raise InvalidRequest(
            f"There are {len(messages)} messages in {param}, and the limit is {limit} (--max-messages).",
            code="too_many_messages",
            param=param,
        )
