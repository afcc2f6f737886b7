"""Records one request's token counts and times, for its rate limits, its headers, the metrics and the log."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from preheat.cache import TIER_NAMES
from preheat.events import (
    ChatEvent,
    Finished,
    Pooled,
    PromptFacts,
    RelayedBody,
    RelayedEvent,
    RelayEvent,
    Started,
    UpstreamUsage,
)
from preheat.telemetry.misses import Miss

_ESTIMATED_BYTES_PER_TOKEN = 4
_TIERS_SLOWEST_FIRST = ("upstream", *reversed(TIER_NAMES))


@dataclass
class RequestStats:
    """The stages of a request fill this in as they learn more. Only `miss` holds any of the request's text."""

    id: str = field(default_factory=lambda: f"req_{secrets.token_hex(16)}")
    began: float = field(default_factory=time.monotonic)
    headers: dict[str, str] = field(default_factory=dict)
    """These headers are added to the response."""
    skipped: list[str] = field(default_factory=list)
    """These are the JSON paths of the request's parts that its answer does without."""
    miss: Miss | None = None
    lifetime: float | None = None
    """The cache has promised to keep some of the prompt for this many seconds."""
    tenant: str | None = None
    model: str | None = None
    error: str | None = None
    body_bytes: int = 0
    prompt_tokens: int | None = None
    hits: Mapping[str, int] | None = None
    """Maps each tier to the prompt tokens that it had. It stays None unless the backend reports them."""
    completion_tokens: int = 0
    """This is set when the answer ends or is cut off. A relayed stream's events count until it reports its usage."""
    first_token: float | None = None
    """The time to the first token, in seconds."""
    per_token: float | None = None
    """The mean time between one choice's tokens, in seconds."""
    was_refused: bool = False
    _choices: int = 1
    _has_ended: bool = False
    _is_prompt_reported: bool = False

    @property
    def estimated_prompt_tokens(self) -> int:
        """Guesses the prompt's length from the body's size, for use until the prompt has been tokenized."""
        return self.body_bytes // _ESTIMATED_BYTES_PER_TOKEN

    @property
    def tokens_used(self) -> int:
        """Returns the tokens to charge the tenant. A request that is refused before its prompt is counted is free."""
        if self.prompt_tokens is not None:
            return self.prompt_tokens + self.completion_tokens
        if self.was_refused:
            return 0
        return self.estimated_prompt_tokens + self.completion_tokens

    @property
    def cached_tokens(self) -> int | None:
        return None if self.hits is None else sum(self.hits.values())

    @property
    def tier(self) -> str:
        """Returns the slowest tier that the hit needed, or "none" if nothing hit."""
        hits = self.hits or {}
        return next((tier for tier in _TIERS_SLOWEST_FIRST if hits.get(tier)), "none")

    @property
    def warmth(self) -> str:
        """Returns "warm" if at least half of the prompt was cached, "cold" if less was, and otherwise "unknown"."""
        if self.cached_tokens is None:
            return "unknown"
        return "warm" if 2 * self.cached_tokens >= (self.prompt_tokens or 1) else "cold"

    def observe_accepted(self, accepted: PromptFacts) -> None:
        self.skipped += accepted.skipped
        self.lifetime = max(accepted.lifetimes.values(), default=None)

    def observe_generated(self, event: ChatEvent) -> None:
        """Takes the counts and times from one event of a generating backend."""
        if isinstance(event, Started):
            self.prompt_tokens = event.usage.tokens
            self.hits = event.usage.hits
            self.first_token = time.monotonic() - self.began
            self._choices = event.choices
        elif isinstance(event, Finished):
            self._end(event.completion_tokens, self._choices)

    def observe_pooled(self, pooled: Pooled) -> None:
        """Counts the inputs against the tenant's limits. `hits` stays None, which keeps them out of the hit rate."""
        self.prompt_tokens = pooled.tokens

    def observe_relayed(self, event: RelayEvent) -> None:
        """Counts each event of an upstream's stream as one token, until the upstream reports its usage."""
        if isinstance(event, RelayedEvent):
            is_comment = event.content.startswith(b":")
            if not (self._has_ended or is_comment):
                self.completion_tokens += 1
                self.first_token = self.first_token or time.monotonic() - self.began
        elif isinstance(event, UpstreamUsage):
            self.was_refused = False  # an earlier try may have been
            self.id = event.request_id or self.id
            if self._is_prompt_reported:
                self.prompt_tokens = event.tokens or self.prompt_tokens
            else:
                self.prompt_tokens = event.tokens
                self.hits = None if event.cached is None else {event.tier: event.cached}
            self._end(self.completion_tokens if event.completion is None else event.completion, self._choices)
        elif isinstance(event, RelayedBody):
            self.was_refused = event.status >= 400
        elif isinstance(event, Started):  # it comes with an answer's first piece, which may be all of it
            self.prompt_tokens = event.usage.tokens
            self.hits = event.usage.hits
            self._choices = event.choices
            self._is_prompt_reported = True
        else:
            self.observe_accepted(event)

    def _end(self, completion_tokens: int, choices: int) -> None:
        self.completion_tokens = completion_tokens
        self._has_ended = True
        if self.first_token is not None and completion_tokens > choices:
            decode_seconds = time.monotonic() - self.began - self.first_token
            decode_steps = completion_tokens / choices - 1  # choices run side by side, and prefill gives a first token
            self.per_token = decode_seconds / decode_steps
