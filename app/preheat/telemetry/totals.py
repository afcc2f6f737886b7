"""Sums up requests' prompt tokens and cache hits, by tenant and model. Only the event loop may change the sums."""

import time
from collections import Counter, defaultdict, deque
from collections.abc import Mapping
from dataclasses import dataclass, field

from preheat.events import Cause
from preheat.telemetry.request_stats import RequestStats

BUCKET_SECONDS = 10
_HISTORY_BUCKETS = 360  # one hour
_FIRST_TOKEN_SAMPLES = 256  # for each warmth


@dataclass
class Traffic:
    """These are the sums over a set of requests, since the server started."""

    requests: int = 0
    prompt_tokens: int = 0
    hits: Counter[str] = field(default_factory=Counter)
    """Counts the cached tokens, by the tier that had them."""
    lost: Counter[Cause] = field(default_factory=Counter)
    """Counts the tokens that missed, by cause."""
    unknown_requests: int = 0
    """Counts the requests whose backend did not say how much it had cached."""
    unknown_tokens: int = 0
    """Counts those requests' prompt tokens."""

    @property
    def cached_tokens(self) -> int:
        return self.hits.total()

    @property
    def hit_rate(self) -> float:
        """Returns the share of prompt tokens that were cached, among the requests for which that is known."""
        known_tokens = self.prompt_tokens - self.unknown_tokens
        return self.cached_tokens / known_tokens if known_tokens else 0.0


@dataclass
class HistoryBucket:
    """These are the sums over the requests of one interval of `BUCKET_SECONDS`."""

    number: int
    prompt_tokens: int = 0
    cached_tokens: int = 0


class RecentTraffic:
    """Keeps the last hour's hits and the latest times to the first token, for the dashboard."""

    def __init__(self) -> None:
        self.first_tokens: dict[str, deque[float]] = {
            warmth: deque(maxlen=_FIRST_TOKEN_SAMPLES) for warmth in ("warm", "cold", "unknown")
        }
        self._buckets: deque[HistoryBucket] = deque(maxlen=_HISTORY_BUCKETS)  # an idle interval has none

    def record(self, request_stats: RequestStats) -> None:
        if request_stats.first_token is not None:
            self.first_tokens[request_stats.warmth].append(request_stats.first_token)
        if request_stats.prompt_tokens is not None and request_stats.cached_tokens is not None:
            now = _current_bucket_number()
            if not self._buckets or self._buckets[-1].number != now:
                self._buckets.append(HistoryBucket(now))
            self._buckets[-1].prompt_tokens += request_stats.prompt_tokens
            self._buckets[-1].cached_tokens += request_stats.cached_tokens

    def history(self) -> list[HistoryBucket]:
        """Returns a bucket for every interval, from the first of the last hour that had a request up to now."""
        now = _current_bucket_number()
        by_number = {bucket.number: bucket for bucket in self._buckets if bucket.number > now - _HISTORY_BUCKETS}
        first = min(by_number, default=now)
        return [by_number.get(number, HistoryBucket(number)) for number in range(first, now + 1)]


def _current_bucket_number() -> int:
    return int(time.monotonic() // BUCKET_SECONDS)


class Totals:
    """Holds the traffic of each tenant on each model. None in place of a tenant or a model stands for all of them."""

    def __init__(self) -> None:
        self._traffic: defaultdict[tuple[str | None, str | None], Traffic] = defaultdict(Traffic)
        self._recent: defaultdict[str | None, RecentTraffic] = defaultdict(RecentTraffic)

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

    def recent(self, tenant: str | None) -> RecentTraffic:
        return self._recent.get(tenant) or RecentTraffic()

    def traffic(self, tenant: str | None = None, model: str | None = None) -> Traffic:
        return self._traffic.get((tenant, model)) or Traffic()
