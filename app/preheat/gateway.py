"""Wires tenants, the cache and the backends together."""

import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager

from preheat.backends import open_backends
from preheat.cache.books import Books
from preheat.cache.prefix_cache import PrefixCache
from preheat.cache.tiers.registry import open_tiers
from preheat.chat import ChatRequest, Event, PromptUsage
from preheat.config import Settings
from preheat.errors import InvalidRequest, NotFound, Overloaded
from preheat.stats import Stats
from preheat.tenants import Tenant, Tenants


class Gateway:
    def __init__(self, settings: Settings) -> None:
        """Loads the models, which can take minutes."""
        self.settings = settings
        self.tenants = Tenants(settings)
        self.stats = Stats()
        quotas = {name: t.cache_quota for name, t in settings.tenants.items() if t.cache_quota is not None}
        self.cache = PrefixCache(Books(quotas, settings.cache_max_age))
        self.backends = open_backends(settings, self.cache)
        models = {backend.identity.tag for backend in self.backends.values() if backend.identity}
        self.cache.tiers += open_tiers(settings, self.cache.books, models) if models else ()
        self.cache.start_upkeep()
        self.started = int(time.time())
        self._in_flight: dict[str, Counter[str]] = {name: Counter() for name in self.backends}

    @property
    def faults(self) -> dict[str, str]:
        return {name: backend.fault for name, backend in self.backends.items() if backend.fault}

    def resolve(self, model: str | None) -> str:
        """The served model that a request's `model` means."""
        if model is not None and model in self.backends:
            return model
        if len(self.backends) == 1:
            return next(iter(self.backends))
        served = f"This server has: {', '.join(self.backends)}."
        if model is None:
            raise InvalidRequest(f"Name a model. {served}", param="model")
        raise NotFound(f"There is no model {model[:200]!r}. {served}", code="model_not_found", param="model")

    async def chat(self, tenant: Tenant, request: ChatRequest) -> AsyncGenerator[Event, None]:
        """The answer's events. Closing the generator stops the work."""
        model = self.resolve(request.model)
        with self._place_in_queue(model, tenant.name):
            async with aclosing(self.backends[model].chat(request, tenant.scope(request))) as events:
                async for event in events:
                    if isinstance(event, PromptUsage):
                        self.stats.record(tenant.name, model, event)
                    yield event

    def close(self) -> None:
        for backend in self.backends.values():
            backend.close()
        self.cache.close()

    @contextmanager
    def _place_in_queue(self, model: str, tenant: str) -> Iterator[None]:
        """A full queue still takes a tenant that has less than its share, so one cannot lock others out."""
        queue, limit = self._in_flight[model], self.settings.max_queue
        share = max(limit // len({tenant, *queue}), 1)
        if queue.total() >= limit and queue[tenant] >= share:
            raise Overloaded(
                f"The queue is full, at {limit} requests (--max-queue). Try again shortly.", code="queue_full"
            )
        queue[tenant] += 1
        try:
            yield
        finally:
            queue[tenant] -= 1
            if not queue[tenant]:
                del queue[tenant]
