"""An answer, as it passes from any backend to the API."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

FinishReason = Literal["stop", "length", "tool_calls"]
Cause = Literal["first_seen", "diverged", "evicted", "expired", "no_snapshot", "not_written", "recomputed"]

_QUOTED = 40  # characters


@dataclass(frozen=True)
class PromptUsage:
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
class Logprob:
    token: bytes
    logprob: float
    top: Sequence["Logprob"] = ()


@dataclass(frozen=True)
class Started:
    """The first event: every prompt is computed."""

    usage: PromptUsage
    lost: Mapping[Cause, int]
    prompt: Sequence[int]
    """The first one's tokens."""
    choices: int


@dataclass(frozen=True)
class TextDelta:
    choice: int
    text: str
    logprobs: Sequence[Logprob] = ()


@dataclass(frozen=True)
class ReasoningDelta:
    choice: int
    text: str


@dataclass(frozen=True)
class ToolCallStarted:
    choice: int
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class ArgumentsDelta:
    choice: int
    index: int
    text: str


@dataclass(frozen=True)
class ChoiceEnded:
    choice: int
    reason: FinishReason


@dataclass(frozen=True)
class Finished:
    """The last event."""

    prompt: PromptUsage
    completion_tokens: int
    reasoning_tokens: int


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
    """For the figures and headers. None is what the upstream did not say."""

    tokens: int | None
    cached: int | None
    completion: int | None = None
    lost: Mapping[Cause, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Pooled:
    """This is the whole answer of an embedding or reranking model."""

    values: Sequence[Sequence[float]]
    """Each input has its embedding, or its one score."""
    tokens: int


Delta = TextDelta | ReasoningDelta | ToolCallStarted | ArgumentsDelta
ChatEvent = Started | Delta | ChoiceEnded | Finished
"""A backend that generates yields these."""
RelayEvent = RelayedBody | RelayedEvent | UpstreamUsage
"""A backend that relays yields these."""


@dataclass(frozen=True)
class Divergence:
    """Where a prompt leaves what has been seen."""

    place: str
    character: int | None
    """From 0, if it is inside a text."""
    before: str
    after: str
    cached_after: str | None
    """What the other prompt has in place of `after`."""

    @classmethod
    def between(cls, place: str, character: int | None, ours: str, theirs: str, at: int) -> Self:
        after = slice(at, at + _QUOTED)
        return cls(place, character, ours[max(at - _QUOTED, 0) : at], ours[after], theirs[after])


@dataclass(frozen=True)
class Explanation:
    unit: Literal["tokens", "characters"]
    length: int
    tiers: Mapping[str, int]
    """What would hit."""
    lost: Mapping[Cause, int]
    """The rest, in the prompt's order."""
    divergence: Divergence | None = None
    replica: int | None = None
    """Of an upstream pool: which of its URLs, from 0, was sent the prefix."""
