"""The typed events in which every backend answers, and which each API translates into its own format."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Self

FinishReason = Literal["stop", "length", "tool_calls"]
Cause = Literal[
    "first_seen", "diverged", "evicted", "expired", "no_snapshot", "not_written", "recomputed", "other_adapters"
]
"""A cause says why prompt tokens missed the cache. docs/misses.md explains each.

`no_snapshot` means that a checkpoint is lacking. The spelling is part of the API.
"""

MIN_LOGPROB = -9999
"""This is the log-probability of an impossible token, since JSON has no infinity."""

_QUOTED_CHARACTERS = 40  # on each side of a divergence


@dataclass(frozen=True)
class PromptUsage:
    """Says how long a request's prompt is, and how much of it was read from the cache and written to it."""

    tokens: int
    hits: Mapping[str, int]
    """Counts the tokens that this request did not compute, by the tier that they came from."""
    written: int

    @classmethod
    def of(cls, tokens: int, cached: int, loaded: Mapping[str, int], written: int) -> Self:
        """Shares the `cached` tokens out among the tiers.

        `loaded` counts what came from each lower tier, in the prompt's order, and the rest was already on the device.
        More may have been loaded than the request could use, and that excess counts for no tier.
        """
        on_device = max(cached - sum(loaded.values()), 0)
        unassigned = cached
        hits = {}
        for tier, count in {"device": on_device, **loaded}.items():
            hits[tier] = min(count, unassigned)
            unassigned -= hits[tier]
        return cls(tokens, hits, written)

    @property
    def cached(self) -> int:
        return sum(self.hits.values())


@dataclass(frozen=True)
class Logprob:
    """Holds a token's bytes and its log probability. `top` lists the most likely tokens at the same position."""

    token: bytes
    logprob: float
    top: Sequence["Logprob"] = ()


@dataclass(frozen=True)
class PromptFacts:
    """Says what is known of a request's prompts once they have been tokenized."""

    prompt_tokens: int
    prompt_key: bytes
    """This is a hash of the first prompt, by which the same prompt is recognized later."""
    context: int
    lifetimes: Mapping[int, float]
    """The cache has promised to keep the first prompt's first so many tokens for so many seconds."""
    skipped: Sequence[str]
    """These are the JSON paths of what the answer does without, such as texts for which the template has no place."""


@dataclass(frozen=True)
class Accepted(PromptFacts):
    """A backend that tokenizes yields this before its answer, as soon as it knows the prompts to be valid."""

    explain: Callable[[], Awaitable["Explanation"]]
    """Says how much of the first prompt the cache held before this request. It answers even during the prefill."""
    count_generated: Callable[[], int]
    """Counts the tokens that all choices have given so far. One delta may hold many of them."""


@dataclass(frozen=True)
class Echo:
    """Repeats one of a request's prompts."""

    text: str
    logprobs: Sequence[Logprob] = ()
    """If the prompt was scored, each of its tokens has an entry. That of the first has only its bytes."""


@dataclass(frozen=True)
class Started:
    """This is the first event of an answer. It comes once every prompt has been prefilled."""

    usage: PromptUsage
    lost: Mapping[Cause, int]
    """Counts the prompt tokens that missed, by cause."""
    prompt: Sequence[int]
    """These are the tokens of the request's first prompt."""
    choices: int
    """The answer has this many choices, over all of its prompts."""
    divergence: "Divergence | None" = None
    echoes: Sequence[Echo] = ()
    """Each prompt has one, if the request asks for that."""


@dataclass(frozen=True)
class TextDelta:
    """A choice's visible text has grown."""

    choice: int
    text: str
    logprobs: Sequence[Logprob] = ()


@dataclass(frozen=True)
class ReasoningDelta:
    """A choice's reasoning, which is kept apart from its text, has grown."""

    choice: int
    text: str


@dataclass(frozen=True)
class ToolCallStarted:
    """A choice has begun a tool call. `index` counts that choice's calls from 0."""

    choice: int
    index: int
    id: str
    name: str


@dataclass(frozen=True)
class ArgumentsDelta:
    """The JSON arguments of a choice's tool call have grown."""

    choice: int
    index: int
    text: str


@dataclass(frozen=True)
class Segment:
    """This is one timed stretch of a transcript. Its times are seconds from the start of the recording."""

    start: float
    end: float
    text: str
    tokens: Sequence[int]
    mean_logprob: float
    window_start: float
    """The window of audio in which the model heard it starts here."""
    no_speech_probability: float
    """This is the model's own estimate that the window holds no speech, or 0 if it makes none."""


@dataclass(frozen=True)
class TimedTranscript:
    """Holds what a speech model has learned of a recording, besides its text. The duration is in seconds."""

    language: str
    duration: float
    segments: Sequence[Segment]


@dataclass(frozen=True)
class ChoiceEnded:
    """This is the last event of one choice."""

    choice: int
    reason: FinishReason
    stop_string: str | None = None
    """This is the request's stop string that ended the choice, if one did."""


@dataclass(frozen=True)
class Finished:
    """This is the last event of an answer, and holds its final token counts."""

    prompt: PromptUsage
    completion_tokens: int
    reasoning_tokens: int
    transcript: TimedTranscript | None = None
    """Only a speech model gives this."""


@dataclass(frozen=True)
class RelayedBody:
    """This is an upstream's whole answer, unchanged."""

    status: int
    headers: Mapping[str, str]
    content: bytes


@dataclass(frozen=True)
class RelayedEvent:
    """This is one server-sent event of an upstream's stream, unchanged."""

    content: bytes


@dataclass(frozen=True)
class UpstreamUsage:
    """Holds the token counts that an upstream reported, for the totals and headers. One that it left out is None."""

    tokens: int | None
    cached: int | None
    completion: int | None = None
    lost: Mapping[Cause, int] = field(default_factory=dict)
    request_id: str | None = None
    """This is the upstream's own id for an answer that is passed on with its headers."""
    explanation: "Explanation | None" = None
    """This compares the prompt with those that were relayed before it."""
    tier: str = "upstream"
    """The cached tokens count for this tier."""


@dataclass(frozen=True)
class Pooled:
    """This is the whole answer of an embedding or reranking model."""

    values: Sequence[Sequence[float]]
    """Each input has its embedding, or its one score."""
    tokens: int


Delta = TextDelta | ReasoningDelta | ToolCallStarted | ArgumentsDelta
ChatEvent = Started | Delta | ChoiceEnded | Finished
"""A backend that generates yields these."""
RelayEvent = PromptFacts | Started | RelayedBody | RelayedEvent | UpstreamUsage
"""A backend that relays yields these. Only one that keeps its server's state knows enough to yield the first two."""


@dataclass(frozen=True)
class Finding:
    """Names the cause of a divergence, where it is a common one that has a mend."""

    kind: Literal["changing_line", "long_line", "tool_order", "template_date"]
    patterns: tuple[str, ...] = ()
    """These `defer` patterns match the lines that change."""


@dataclass(frozen=True)
class Divergence:
    """Shows where a prompt first differs from the closest one that the cache has seen."""

    place: str
    """This is the JSON path of the request's field that differs. /cache/explain publishes it under this name."""
    character: int | None
    """The offset within that field, from 0, if the difference is inside a text."""
    before: str
    """Both prompts have this text just before the difference."""
    after: str
    """The request's prompt goes on with this text."""
    cached_after: str | None
    """The other prompt has this text in place of `after`."""
    finding: Finding | None = None
    is_new_question: bool = False
    """This is True if the user only asks something else, which no cache could have had."""

    @classmethod
    def between(
        cls, json_path: str, character: int | None, sent: str, cached: str, offset: int, finding: Finding | None = None
    ) -> Self:
        """Quotes two texts around `offset`, the first position at which they differ."""
        before = slice(max(offset - _QUOTED_CHARACTERS, 0), offset)
        after = slice(offset, offset + _QUOTED_CHARACTERS)
        return cls(json_path, character, sent[before], sent[after], cached[after], finding)


@dataclass(frozen=True)
class Explanation:
    """Says how much of a prompt would hit if it were sent now, and why the rest would not."""

    unit: Literal["tokens", "characters"]
    length: int
    tiers: Mapping[str, int]
    """Counts what would hit, by tier."""
    lost: Mapping[Cause, int]
    """Counts what would miss, by cause, in the prompt's order."""
    prompt_key: bytes
    """This is a hash of the prompt, as in `Accepted`."""
    divergence: Divergence | None = None
    replica: int | None = None
    """For a pool of upstreams, this is the index of the URL that was sent the prefix."""
