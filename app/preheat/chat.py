"""A request, as it passes from the API to any backend."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from preheat.errors import InvalidRequest, NotFound

Role = Literal["system", "developer", "user", "assistant", "tool"]
Schema = Mapping[str, Any]

MAX_CHOICES = 128


@dataclass(frozen=True)
class Source:
    """Of something that ends up in the prompt."""

    json_path: str = ""
    """In the request's body, as in `messages[0].content`."""
    ttl: float | None = None
    """Set if a cache breakpoint follows it."""


@dataclass(frozen=True)
class TextPart:
    """One part of a message's text."""

    start: int
    end: int
    source: Source


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Mapping[str, Any]
    source: Source = Source()


@dataclass(frozen=True)
class Message:
    role: Role
    content: str
    name: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    parts: tuple[Mapping[str, Any], ...] = ()
    """All of its content, in OpenAI's form, if that includes media."""
    sections: tuple[TextPart, ...] = ()

    def optional_fields(self, tool_calls: list[dict[str, Any]]) -> dict[str, Any]:
        """Those that are set, by the names that chat templates know."""
        fields = {
            "name": self.name,
            "reasoning_content": self.reasoning,
            "tool_calls": tool_calls,
            "tool_call_id": self.tool_call_id,
        }
        return {key: value for key, value in fields.items() if value}


@dataclass(frozen=True)
class Tool:
    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False
    source: Source = Source()

    @property
    def definition(self) -> dict[str, Any]:
        """As chat templates know it."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


@dataclass(frozen=True)
class Conversation:
    """All that a chat template gets."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)

    @property
    def has_media(self) -> bool:
        return any(message.parts for message in self.messages)


@dataclass(frozen=True)
class OutputConstraint:
    """What a reply may be."""

    tools: tuple[Tool, ...] = ()
    """Those that it may call."""
    must_call: bool = False
    parallel: bool = True
    schema: Schema | None = None
    """For its text."""
    schema_path: str = ""

    @property
    def is_forced(self) -> bool:
        return self.must_call or self.schema is not None


@dataclass(frozen=True)
class Sampling:
    """None leaves the choice to the model's own generation defaults."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


@dataclass(frozen=True)
class CacheControl:
    caches_whole_prompt: bool = True
    """Whether all of it is cached, or only what its breakpoints end."""
    ttl: float | None = None
    """The least lifetime of the whole prompt."""
    in_memory: bool = False
    max_age: float = float("inf")


@dataclass(frozen=True)
class Speech:
    data: bytes
    """An audio file."""
    language: str | None = None
    hint: str = ""
    """Text that may have come before it."""


Prompt = Conversation | Speech | str | tuple[int, ...]
"""Text and tokens are taken as they are."""


@dataclass(frozen=True)
class GenerationRequest:
    prompts: Sequence[Prompt]
    prompt_field: str = "messages"
    """The field that holds them."""
    choices: int = 1
    """For each prompt."""
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    """0 only fills the cache."""
    stop: tuple[str, ...] = ()
    logprobs: int | None = None
    """How many alternatives go with each token's own."""
    constraint: OutputConstraint = OutputConstraint()
    caching: CacheControl = CacheControl()
    query: str | None = None
    """If it is set, the prompts are documents to be ranked against it."""


def sorted_keys(value: Any) -> Any:
    """A JSON value that is the same however its sender ordered it. `required` is a set, in a schema."""
    if isinstance(value, Mapping):
        value = {key: sorted_keys(value[key]) for key in sorted(value)}
        return value | ({"required": sorted(value["required"], key=str)} if type(value.get("required")) is list else {})
    return list(map(sorted_keys, value)) if isinstance(value, list) else value


def check_room(prompt: int, context: int, place: str) -> None:
    if prompt >= context:
        raise InvalidRequest(
            f"This model's maximum context length is {context} tokens, and the prompt takes {prompt}, "
            f"which leaves none for a reply. Shorten the {place}.",
            code="context_length_exceeded",
            param=place,
        )


def check_tokens(tokens: Collection[int], vocabulary: int, place: str) -> None:
    for token in (min(tokens), max(tokens)) if tokens else ():
        if not 0 <= token < vocabulary:
            raise InvalidRequest(
                f"{place} has token {token}, but this model's tokens are 0 to {vocabulary - 1}.", param=place
            )


def unknown_response(response_id: str) -> NotFound:
    return NotFound(f"There is no response {response_id[:200]!r} for this key.", code="response_not_found")
