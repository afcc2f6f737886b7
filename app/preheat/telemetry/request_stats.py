"""What one request has done, for its limits, the figures and its line in the log. It holds none of its text."""

import secrets
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from preheat.cache import TIER_NAMES
from preheat.events import (
    ChatEvent,
    Delta,
    Finished,
    Pooled,
    RelayedEvent,
    RelayEvent,
    Started,
    UpstreamUsage,
)

_BYTES_A_TOKEN = 4
_SLOWEST_FIRST = ("upstream", *reversed(TIER_NAMES))


@dataclass
class RequestStats:
    id: str = field(default_factory=lambda: f"req_{secrets.token_hex(16)}")
    began: float = field(default_factory=time.monotonic)
    headers: dict[str, str] = field(default_factory=dict)
    """For its response."""
    tenant: str | None = None
    model: str | None = None
    error: str | None = None
    body_bytes: int = 0
    prompt_tokens: int | None = None
    hits: Mapping[str, int] | None = None
    completion_tokens: int = 0
    """Until the answer says, a count of its pieces."""
    first_token: float | None = None
    """Seconds after it began."""
    per_token: float | None = None
    was_refused: bool = False
    _choices: int = 1
    _has_ended: bool = False

    @property
    def guessed_prompt(self) -> int:
        return self.body_bytes // _BYTES_A_TOKEN

    @property
    def tokens_used(self) -> int:
        if self.prompt_tokens is None and self.was_refused:
            return 0
        return (self.guessed_prompt if self.prompt_tokens is None else self.prompt_tokens) + self.completion_tokens

    @property
    def cached_tokens(self) -> int | None:
        return None if self.hits is None else sum(self.hits.values())

    @property
    def tier(self) -> str:
        """The slowest that its hit needed."""
        return next((tier for tier in _SLOWEST_FIRST if self.hits and self.hits.get(tier)), "none")

    @property
    def warmth(self) -> str:
        if self.cached_tokens is None:
            return "unknown"
        return "warm" if 2 * self.cached_tokens >= (self.prompt_tokens or 1) else "cold"

    def observe_generated(self, event: ChatEvent) -> None:
        if isinstance(event, Delta):
            self.completion_tokens += 1
        elif isinstance(event, Started):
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
            self.prompt_tokens = event.tokens
            self.hits = None if event.cached is None else {"upstream": event.cached}
            self._end(self.completion_tokens if event.completion is None else event.completion, 1)
        else:
            self.was_refused = event.status >= 400

    def _end(self, tokens: int, choices: int) -> None:
        self.completion_tokens, self._has_ended = tokens, True
        if self.first_token is not None and tokens > choices:
            self.per_token = (time.monotonic() - self.began - self.first_token) / (tokens / choices - 1)
