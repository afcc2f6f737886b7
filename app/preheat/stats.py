"""Counts of what was asked and what was cached. The event loop owns them."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from preheat.chat import PromptUsage


@dataclass
class Traffic:
    requests: int = 0
    prompt_tokens: int = 0
    hits: Counter[str] = field(default_factory=Counter)
    """Cached tokens, by tier."""

    @property
    def cached_tokens(self) -> int:
        return self.hits.total()

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / self.prompt_tokens if self.prompt_tokens else 0.0


class Stats:
    def __init__(self) -> None:
        # Each request counts under its tenant and model, and under None, for all, in place of either.
        self._traffic: defaultdict[tuple[str | None, str | None], Traffic] = defaultdict(Traffic)

    @property
    def tenants(self) -> set[str]:
        return {tenant for tenant, _ in self._traffic if tenant is not None}

    def record(self, tenant: str, model: str, usage: PromptUsage) -> None:
        for key in ((tenant, model), (tenant, None), (None, model), (None, None)):
            traffic = self._traffic[key]
            traffic.requests += 1
            traffic.prompt_tokens += usage.tokens
            traffic.hits.update(usage.hits)

    def traffic(self, tenant: str | None = None, model: str | None = None) -> Traffic:
        return self._traffic.get((tenant, model)) or Traffic()
