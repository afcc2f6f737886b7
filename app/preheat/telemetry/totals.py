"""Counts of what was asked and what was cached. The event loop owns them."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from preheat.events import Cause
from preheat.telemetry.request_stats import RequestStats

BUCKET_SECONDS, _BUCKETS = 10, 360
_TIMED = 256  # requests of each warmth


@dataclass
class Traffic:
    requests: int = 0
    prompt_tokens: int = 0
    hits: Counter[str] = field(default_factory=Counter)
    """Cached tokens, by tier."""
    lost: Counter[Cause] = field(default_factory=Counter)
    unknown_requests: int = 0
    """Those whose upstream did not say how much it had cached."""
    unknown_tokens: int = 0

    @property
    def cached_tokens(self) -> int:
        return self.hits.total()

    @property
    def hit_rate(self) -> float:
        known = self.prompt_tokens - self.unknown_tokens
        return self.cached_tokens / known if known else 0.0


class Recent:
    """The last hour's hits, and the last requests' first tokens."""

    def __init__(self) -> None:
        self.first_tokens: dict[str, deque[float]] = {warmth: deque(maxlen=_TIMED) for warmth in ("warm", "cold")}
        self._buckets: deque[list[int]] = deque(maxlen=_BUCKETS)  # a bucket's number, prompt tokens, cached tokens

    def record(self, request_stats: RequestStats) -> None:
        if request_stats.first_token is not None and request_stats.warmth in self.first_tokens:
            self.first_tokens[request_stats.warmth].append(request_stats.first_token)
        if request_stats.prompt_tokens is not None and request_stats.cached_tokens is not None:
            if not self._buckets or self._buckets[-1][0] != _bucket():
                self._buckets.append([_bucket(), 0, 0])
            self._buckets[-1][1] += request_stats.prompt_tokens
            self._buckets[-1][2] += request_stats.cached_tokens

    def history(self) -> tuple[list[int], list[int]]:
        """Prompt tokens and cached tokens in each bucket, from the first that has any up to now."""
        now = _bucket()
        known = {number: counts for number, *counts in self._buckets if number > now - _BUCKETS}
        buckets = [known.get(number, [0, 0]) for number in range(min(known, default=now), now + 1)]
        return [asked for asked, _ in buckets], [cached for _, cached in buckets]


def _bucket() -> int:
    return int(time.monotonic() // BUCKET_SECONDS)


class Totals:
    def __init__(self) -> None:
        # Each request counts under its tenant and model, and under None, for all, in place of either.
        self._traffic: defaultdict[tuple[str | None, str | None], Traffic] = defaultdict(Traffic)
        self._recent: defaultdict[str | None, Recent] = defaultdict(Recent)

    @property
    def tenants(self) -> set[str]:
        return {tenant for tenant, _ in self._traffic if tenant is not None}

    def record(self, request_stats: RequestStats, lost: Mapping[Cause, int]) -> None:
        """Counts a request, as soon as its prompt's usage is known. `lost` holds the tokens that missed, by cause."""
        tenant, model = request_stats.tenant, request_stats.model
        prompt_tokens = request_stats.prompt_tokens or 0
        self._recent[tenant].record(request_stats)
        self._recent[None].record(request_stats)
        for key in ((tenant, model), (tenant, None), (None, model), (None, None)):
            traffic = self._traffic[key]
            traffic.requests += 1
            traffic.prompt_tokens += prompt_tokens
            traffic.lost.update(lost)
            if request_stats.hits is None:
                traffic.unknown_requests += 1
                traffic.unknown_tokens += prompt_tokens
            else:
                traffic.hits.update(request_stats.hits)

    def recent(self, tenant: str | None) -> Recent:
        return self._recent.get(tenant) or Recent()

    def traffic(self, tenant: str | None = None, model: str | None = None) -> Traffic:
        return self._traffic.get((tenant, model)) or Traffic()
