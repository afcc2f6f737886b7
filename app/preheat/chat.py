"""A request and its answer's events, as they pass between the API and any backend."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from preheat.errors import InvalidRequest, NotFound

CHAT_ROUTE = "chat/completions"

Role = Literal["system", "developer", "user", "assistant", "tool"]
FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: Mapping[str, Any]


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
class ChatRequest:
    messages: tuple[Message, ...]
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class Call:
    """A request as it came. A backend relays it, or asks what it means."""

    method: str
    route: str
    """Under /v1/."""
    fields: Mapping[str, Any]
    query: str
    headers: Mapping[str, str]
    response_id: str | None
    """The stored response that it continues, or asks about."""
    parse: Callable[[Collection[str]], ChatRequest]

    def chat(self, media: Collection[str]) -> ChatRequest:
        """`media` are the types of part, besides text, that the model reads."""
        if self.route != CHAT_ROUTE:
            raise NotFound(f"This model answers only on /v1/{CHAT_ROUTE}.", code="unsupported_route")
        return self.parse(media)


def check_room(prompt: int, context: int) -> None:
    if prompt >= context:
        raise InvalidRequest(
            f"This model's maximum context length is {context} tokens, and the messages take {prompt}, "
            "which leaves none for a reply. Shorten the messages.",
            code="context_length_exceeded",
            param="messages",
        )


def check_bias(sampling: Sampling, vocabulary: int) -> None:
    for token in sampling.logit_bias:
        if not 0 <= token < vocabulary:
            raise InvalidRequest(
                f"logit_bias names token {token}, but this model's tokens are 0 to {vocabulary - 1}.",
                param="logit_bias",
            )


def unknown_response(response_id: str) -> NotFound:
    return NotFound(f"There is no response {response_id[:200]!r} for this key.", code="response_not_found")


@dataclass(frozen=True)
class PromptUsage:
    """The first event: the prompt is computed."""

    tokens: int
    hits: Mapping[str, int]
    """The tokens that this request did not compute, by the tier that they came from."""
    written: int

    @classmethod
    def of(cls, tokens: int, cached: int, loaded: Mapping[str, int], written: int) -> Self:
        """`loaded` came from the lower tiers, in the prompt's order. The rest of `cached` was on the device."""
        hits = {}
        for tier, count in {"device": max(cached - sum(loaded.values()), 0), **loaded}.items():
            hits[tier] = min(count, cached)
            cached -= hits[tier]
        return cls(tokens, hits, written)

    @property
    def cached(self) -> int:
        return sum(self.hits.values())


@dataclass(frozen=True)
class TextDelta:
    text: str


@dataclass(frozen=True)
class Finished:
    """The last event."""

    reason: FinishReason
    prompt: PromptUsage
    completion_tokens: int


@dataclass(frozen=True)
class RelayedBody:
    """An upstream's whole answer, as it gave it."""

    status: int
    headers: Mapping[str, str]
    content: bytes


@dataclass(frozen=True)
class RelayedEvent:
    """One event of an upstream's stream, as it gave it."""

    content: bytes


@dataclass(frozen=True)
class UpstreamUsage:
    """For the figures alone. None is what the upstream did not say."""

    tokens: int | None
    cached: int | None


ChatEvent = PromptUsage | TextDelta | Finished
Event = ChatEvent | RelayedBody | RelayedEvent | UpstreamUsage
