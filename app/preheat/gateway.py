"""Wires tenants, the cache and the backends together."""

import asyncio
import time
from collections import Counter
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager

from preheat.backends import open_backends
from preheat.cache.books import Books
from preheat.cache.identity import Scope
from preheat.cache.prefix_cache import PrefixCache
from preheat.cache.tiers.registry import open_tiers
from preheat.chat import Call, unknown_response
from preheat.config import Settings
from preheat.errors import InvalidRequest, NotFound, Overloaded
from preheat.events import Event, Started, UpstreamUsage
from preheat.stats import Stats
from preheat.tenants import Tenant, Tenants


class Gateway:
    def __init__(self, settings: Settings) -> None:
        """Loads the models, which can take minutes. `start` does the rest."""
        self.settings = settings
        self.tenants = Tenants(settings)
        self.stats = Stats()
        quotas = {name: t.cache_quota for name, t in settings.tenants.items() if t.cache_quota is not None}
        self.cache = PrefixCache(Books(quotas, settings.cache_max_age))
        self.backends = open_backends(settings, self.cache)
        self.started = int(time.time())
        self._in_flight: dict[str, Counter[str]] = {name: Counter() for name in self.backends}

    async def start(self) -> None:
        for backend in self.backends.values():
            await backend.start()
        if models := {backend.identity.tag for backend in self.backends.values() if backend.identity}:
            self.cache.tiers += open_tiers(self.settings, self.cache.books, models)
            self.cache.start_upkeep()

    @property
    def faults(self) -> dict[str, str]:
        return {name: backend.fault for name, backend in self.backends.items() if backend.fault}

    @property
    def offered(self) -> dict[str, str]:
        """Each name that clients may send, and its backend's. A configured name beats an upstream's own."""
        named = {name: name for name, backend in self.backends.items() if backend.names is None}
        return {own: name for name, backend in self.backends.items() for own in backend.names or ()} | named

    def resolve(self, model: str | None, tenant: Tenant, response_id: str | None = None) -> str:
        """The backend that a request is for."""
        if response_id is not None:
            for name, backend in self.backends.items():
                if backend.knows_response(tenant.name, response_id):
                    return name
            raise unknown_response(response_id)
        if len(self.backends) == 1:
            return next(iter(self.backends))
        offered = self.offered
        if model is not None and model in offered:
            return offered[model]
        served = f"This server has: {', '.join(offered)}."
        if model is None:
            raise InvalidRequest(f"Name a model. {served}", param="model")
        raise NotFound(f"There is no model {model[:200]!r}. {served}", code="model_not_found", param="model")

    async def answer(self, model: str, call: Call, scope: Scope) -> AsyncGenerator[Event, None]:
        """The answer's events. Closing the generator stops the work."""
        with self._place_in_queue(model, scope.tenant):
            async with aclosing(self.backends[model].answer(call, scope)) as events:
                async for event in events:
                    if isinstance(event, Started | UpstreamUsage) and not call.route.startswith("responses/"):
                        self.stats.record(scope.tenant, model, event)
                    yield event

    async def purge(self, tenant: str | None) -> dict[str, int]:
        for backend in self.backends.values():
            await backend.forget(tenant)
        return await asyncio.to_thread(self.cache.purge, tenant)

    async def close(self) -> None:
        await asyncio.gather(*(backend.close() for backend in self.backends.values()))
        await asyncio.to_thread(self.cache.close)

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
