"""A chat request and its answer's events, free of any wire format or backend."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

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
    model: str | None
    messages: tuple[Message, ...]
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    cache_salt: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    """The fields that a tenant may partition its cache by."""


@dataclass(frozen=True)
class PromptUsage:
    """The first event: the prompt is computed."""

    tokens: int
    hits: Mapping[str, int]
    """The tokens that this request did not compute, by the tier that they came from."""
    written: int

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


Event = PromptUsage | TextDelta | Finished
