"""The base class that validates request bodies, and the fields and checks that several of OpenAI's APIs share."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    model_validator,
)

from preheat.chat import CacheControl, GenerationRequest, Sampling, Source
from preheat.config.settings import RESERVED_TEMPLATE_VARIABLES, PartitionField
from preheat.errors import InvalidRequest
from preheat.utils.units import DAY, parse_duration

MAX_STOPS = 64
MAX_STOP_LENGTH = 1024
MAX_LOGPROBS = 20
MAX_ALTERNATIVES = 512  # a request's choices times its top logprobs
MAX_TOOLS = 2048
MAX_LABEL_LENGTH = 4096
MAX_ADAPTER_SCALE = 100
DEFAULT_TTL_SECONDS = 30 * 60.0

_MAX_QUOTED_PATH_LENGTH = 200  # a path can hold a client's own keys, which may be of any length

JsonObject = dict[str, JsonValue]
FAIL_FAST = Field(fail_fast=True)
"""Stops the validation of a list at its first bad item, since only one error is reported."""
Label = Annotated[str, Field(max_length=MAX_LABEL_LENGTH)]


class WireModel(BaseModel):
    """An object in a request's body. Unknown fields are ignored, and a field that is null counts as left out.

    The names and docstrings of the subclasses that a body holds are published in the OpenAPI document.
    """

    model_config = ConfigDict(allow_inf_nan=False, coerce_numbers_to_str=True, frozen=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            raise ValueError("it must be an object")
        if None not in fields.values():
            return fields
        return {key: value for key, value in fields.items() if value is not None}

    def __deepcopy__(self, memo: object = None) -> Self:
        """Spares pydantic its copy of a default for each request, which a frozen object does not need."""
        return self

    @classmethod
    def read(cls, fields: object) -> Self:
        """Validates parsed JSON, or raises an `InvalidRequest` that names the first field at fault."""
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            problem = error.errors(include_url=False, include_input=False)[0]
        param = _json_path(problem["loc"])
        if problem["type"] == "missing":
            raise missing(param)
        raise invalid(param, problem["msg"])


def _json_path(location: tuple[int | str, ...]) -> str:
    """Writes the location of a pydantic error as a path such as `messages[0].content`."""
    json_path = ""
    for step in location:
        if isinstance(step, int):
            json_path += f"[{step}]"
        elif step != "[key]":  # pydantic's mark for a bad key, as against a bad value
            json_path += f".{step}"
    return json_path.removeprefix(".")[:_MAX_QUOTED_PATH_LENGTH]


def missing(param: str) -> InvalidRequest:
    """Returns the error for a required field that was left out."""
    return InvalidRequest(f"{param} is required.", code="missing_required_parameter", param=param)


def invalid(param: str, reason: str) -> InvalidRequest:
    """Returns the error for a field with a bad value. The reason may be a message of pydantic's."""
    return InvalidRequest(
        f"Invalid {param}: {reason.removeprefix('Value error, ')}.", code="invalid_value", param=param
    )


def _string_as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class _StreamOptions(WireModel):
    """These options apply only to a streamed answer."""

    include_usage: bool = False


class Envelope(WireModel):
    """The gateway reads these fields of every request, to choose its model and its cache namespace."""

    model: Label | None = None
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    cache_salt: Label = Field("", description="Gives the request a cache of its own inside the tenant.")
    prompt_cache_key: Label = ""
    user: Label = ""
    safety_identifier: Label = ""

    @property
    def partition_fields(self) -> dict[str, str]:
        """Returns the fields that a tenant may partition its cache by, with their values."""
        return {name: getattr(self, name) for name in get_args(PartitionField)}


_Seconds = Annotated[
    float,
    Field(gt=0),
    BeforeValidator(lambda value: parse_duration(str(value)), json_schema_input_type=str),
]


class _Breakpoint(WireModel):
    """A cache breakpoint asks that the prompt up to here be kept for at least `ttl`."""

    ttl: _Seconds | None = Field(None, examples=["30m"])


class BreakpointHolder(WireModel):
    """A piece of a prompt that a cache breakpoint may follow, in OpenAI's spelling or in Anthropic's."""

    prompt_cache_breakpoint: _Breakpoint | None = None
    cache_control: _Breakpoint | None = None

    @property
    def has_breakpoint(self) -> bool:
        return bool(self.prompt_cache_breakpoint or self.cache_control)

    def source(self, json_path: str, default_ttl: float) -> Source:
        """Returns where this piece is in the body, with the TTL of its breakpoint if it has one."""
        cache_breakpoint = self.prompt_cache_breakpoint or self.cache_control
        if cache_breakpoint is None:
            return Source(json_path)
        return Source(json_path, cache_breakpoint.ttl or default_ttl)


class CacheOptions(WireModel):
    """Implicit mode caches the whole prompt, and explicit mode only as far as its last breakpoint."""

    mode: Literal["implicit", "explicit"] = "implicit"
    ttl: _Seconds = Field(DEFAULT_TTL_SECONDS, examples=["30m"], description="The least lifetime of what is cached.")
    prewarm: bool = False
    comparison_response_id: str | None = None


RetentionName = Literal["in_memory", "in-memory", "24h"]
_Penalty = Annotated[float, Field(ge=-2, le=2)]
_Fraction = Annotated[float, Field(ge=0, le=1)]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(fail_fast=True, max_length=MAX_STOPS),
    BeforeValidator(_string_as_list, json_schema_input_type=str | list[str]),
]
UNLIMITED = -1
"""As a limit on a reply's tokens, this means none, as it does in llama.cpp and Ollama."""


def _check_token_limit(limit: int) -> int:
    if limit == 0:
        raise ValueError(f"it must be at least 1, or {UNLIMITED} for no limit")
    return limit


TokenLimit = Annotated[int, Field(ge=UNLIMITED), AfterValidator(_check_token_limit)]


class _Adapter(WireModel):
    """A LoRA adapter applies with this scale. Its id is its position among those that llama-server has loaded."""

    id: int = Field(ge=0, strict=True)
    scale: float = Field(ge=-MAX_ADAPTER_SCALE, le=MAX_ADAPTER_SCALE, strict=True)


def _check_distinct_ids(adapters: list[_Adapter]) -> list[_Adapter]:
    if len({adapter.id for adapter in adapters}) < len(adapters):
        raise ValueError("it names an adapter twice")
    return adapters


_Adapters = Annotated[list[_Adapter], FAIL_FAST, AfterValidator(_check_distinct_ids)]


class GenerationBody(Envelope):
    """Every API that generates text has these sampling and caching fields."""

    stop: Stops = []
    min_tokens: int = Field(0, ge=0)
    ignore_eos: bool = False
    temperature: float | None = Field(None, ge=0, le=2)
    top_p: _Fraction | None = None
    top_k: int | None = Field(None, ge=-1)
    min_p: _Fraction | None = None
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_penalty: float | None = Field(None, ge=0.01, le=100, description="llama.cpp's name for repetition_penalty.")
    presence_penalty: _Penalty = 0
    frequency_penalty: _Penalty = 0
    logit_bias: dict[int, Annotated[float, Field(ge=-100, le=100)]] = {}
    seed: int | None = None
    lora: _Adapters | None = Field(None, description="The adapters of a GGUF model to apply. The others are off.")
    prompt_cache_options: CacheOptions | None = None
    prompt_cache_retention: RetentionName | None = None
    cache_control: _Breakpoint | None = None

    @property
    def default_ttl(self) -> float:
        """Returns the TTL, in seconds, of a breakpoint that names none."""
        return self.prompt_cache_options.ttl if self.prompt_cache_options else DEFAULT_TTL_SECONDS

    @property
    def prewarm(self) -> bool:
        """Says whether the request only fills the cache, and generates nothing."""
        return bool(self.prompt_cache_options and self.prompt_cache_options.prewarm)

    def request_options(self, max_tokens: int | None) -> dict[str, Any]:
        """Returns the keyword arguments of `GenerationRequest` that come from these fields."""
        if max_tokens == UNLIMITED:
            max_tokens = None
        if max_tokens and self.min_tokens > max_tokens:
            raise invalid("min_tokens", f"it is more than the {max_tokens} tokens that the reply may have")
        sampling = {name: getattr(self, name) for name in Sampling.__dataclass_fields__}
        sampling["repetition_penalty"] = self.repetition_penalty or self.repeat_penalty
        return {
            "sampling": Sampling(**sampling),
            "adapters": None if self.lora is None else {adapter.id: adapter.scale for adapter in self.lora},
            "min_tokens": self.min_tokens,
            "ignore_eos": self.ignore_eos,
            "max_tokens": 0 if self.prewarm else max_tokens,
            "stop": tuple(stop for stop in self.stop if stop),
            "caching": self._caching(),
        }

    def _caching(self) -> CacheControl:
        """Merges the three fields that control caching. The whole prompt has a TTL only if the client asks for one."""
        options = self.prompt_cache_options
        ttl = None
        if self.cache_control:
            ttl = self.cache_control.ttl or self.default_ttl
        elif options:
            ttl = options.ttl
        is_implicit = options is None or options.mode == "implicit"
        retention = cache_control_for(self.prompt_cache_retention)
        return CacheControl(is_implicit, ttl, retention.in_memory, retention.max_age)


class ConversationBody(GenerationBody):
    """Every API whose prompt goes through a chat template has these fields."""

    chat_template_kwargs: JsonObject = {}
    enable_thinking: bool | None = None
    parallel_tool_calls: bool = True

    def template_variables(self, effort: str | None, verbosity: str | None) -> dict[str, Any]:
        """Returns the chat template's variables, which it may or may not know. `chat_template_kwargs` overrides."""
        reserved = self.chat_template_kwargs.keys() & RESERVED_TEMPLATE_VARIABLES
        if reserved:
            raise invalid("chat_template_kwargs", f"{reserved.pop()} is preheat's to set")
        thinks = (effort and effort != "none") if self.enable_thinking is None else self.enable_thinking
        hints = {"reasoning_effort": effort, "enable_thinking": thinks, "verbosity": verbosity}
        return {name: value for name, value in hints.items() if value is not None} | self.chat_template_kwargs


def cache_control_for(retention: RetentionName | None) -> CacheControl:
    """Translates `prompt_cache_retention`, which keeps a prompt either for at most a day or only in memory."""
    if retention is None:
        return CacheControl()
    if retention == "24h":
        return CacheControl(max_age=DAY)
    return CacheControl(in_memory=True)


def read_cache_options(fields: Mapping[str, Any]) -> GenerationRequest:
    """Returns a request with no prompts, and with only the fields that control caching. No others are validated."""
    names = ("prompt_cache_options", "prompt_cache_retention", "cache_control")
    body = GenerationBody.read({name: fields.get(name) for name in names})
    return GenerationRequest([], **body.request_options(max_tokens=None))


def count_choices(fields: Mapping[str, Any]) -> int:
    """Returns `n` of a body that has not been validated, or 1 if it has no usable `n`."""
    choices = fields.get("n")
    return choices if isinstance(choices, int) and choices > 1 else 1


def check_alternatives(choices: int, alternatives: int, param: str) -> None:
    """Refuses a request that asks for too many top logprobs over all of its choices together."""
    if choices * alternatives > MAX_ALTERNATIVES:
        raise invalid(param, f"{choices} choices with {alternatives} each are over the limit of {MAX_ALTERNATIVES}")


def check_message_count(messages: object, limit: int, param: str) -> None:
    """Refuses too many messages. It takes any JSON value, so that it can run before the cost of validation."""
    if isinstance(messages, list) and len(messages) > limit:
        raise InvalidRequest(
            f"There are {len(messages)} messages in {param}, and the limit is {limit} (--max-messages).",
            code="too_many_messages",
            param=param,
        )
