"""Counts of what was asked and what was cached. The event loop owns them."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from preheat.events import Cause, Started, UpstreamUsage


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


class Stats:
    def __init__(self) -> None:
        # Each request counts under its tenant and model, and under None, for all, in place of either.
        self._traffic: defaultdict[tuple[str | None, str | None], Traffic] = defaultdict(Traffic)

    @property
    def tenants(self) -> set[str]:
        return {tenant for tenant, _ in self._traffic if tenant is not None}

    def record(self, tenant: str, model: str, event: Started | UpstreamUsage) -> None:
        usage = event.usage if isinstance(event, Started) else event
        for key in ((tenant, model), (tenant, None), (None, model), (None, None)):
            traffic = self._traffic[key]
            traffic.requests += 1
            traffic.prompt_tokens += usage.tokens or 0
            traffic.lost.update(event.lost)
            if not isinstance(usage, UpstreamUsage):
                traffic.hits.update(usage.hits)
            elif usage.cached is not None:
                traffic.hits["upstream"] += usage.cached
            else:
                traffic.unknown_requests += 1
                traffic.unknown_tokens += usage.tokens or 0

    def traffic(self, tenant: str | None = None, model: str | None = None) -> Traffic:
        return self._traffic.get((tenant, model)) or Traffic()
