"""Wires tenants, the cache and the backends together."""

import asyncio
import logging
import secrets
import time
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing, contextmanager

from preheat.backends import open_backends
from preheat.cache.context import CacheContext
from preheat.cache.prefix_cache import PrefixCache
from preheat.cache.snapshot.folder import SnapshotFolder
from preheat.cache.tiers.registry import open_shared, open_tiers
from preheat.cache.tiers.shared.async_tier import AsyncSharedTier
from preheat.cache.tiers.shared.purges import Purges
from preheat.cache.tiers.shared.tier import SharedTier
from preheat.cache.tiers.shared.valkey_store import EVERYONE
from preheat.chat import MAX_CHOICES, RawRequest, unknown_response
from preheat.config import Settings
from preheat.errors import InvalidRequest, NotFound, Overloaded, RequestError, StartupError, Unavailable
from preheat.events import Event, Explanation, Started, UpstreamUsage
from preheat.identity import CacheScope
from preheat.telemetry.request_stats import RequestStats
from preheat.telemetry.totals import Totals
from preheat.tenancy.rate_limits import RateLimits
from preheat.tenancy.tenants import Tenant, Tenants

logger = logging.getLogger(__name__)

_PURGE_POLL_SECONDS = 1.0
_RELOADED = {"tenants": True, "admin_key": True, "models": {"__all__": {"tenant_keys"}}}


class Gateway:
    def __init__(self, settings: Settings) -> None:
        """Loads the models, which can take minutes. `start` does the rest."""
        self.settings = settings
        self.tenants = Tenants(settings)
        self.stats = Totals()
        self.cache = PrefixCache(CacheContext(_quotas(settings), settings.cache_max_age))
        self.sharing: AsyncSharedTier | None = None
        self.backends = open_backends(settings, self.cache)
        self.started = int(time.time())
        self.on_purge: list[Callable[[str | None], None]] = []
        """Whatever else holds something of a tenant's prompts."""
        self._limits = RateLimits()
        self._in_flight: dict[str, Counter[str]] = {name: Counter() for name in self.backends}
        self._has_upstreams = any(backend.follows_purge_marks for backend in self.backends.values())
        is_kept = settings.disk_cache != 0 or self._has_upstreams
        self._purges = Purges(SnapshotFolder(settings.cache_dir) if is_kept else None)
        self._purging = asyncio.Lock()
        self._watcher: asyncio.Task[None] | None = None

    async def start(self) -> None:
        for backend in self.backends.values():
            await backend.start()
        if models := {backend.identity.tag for backend in self.backends.values() if backend.identity}:
            self.cache.tiers += open_tiers(self.settings, self.cache.books, models, self._purges)
            self.cache.start_upkeep()
        elif shared := open_shared(self.settings, self.cache.books, self._purges, keeps_pages=False):
            self.cache.tiers.append(shared)
            self.cache.start_upkeep()
        for tier in self.cache.tiers:
            if isinstance(tier, SharedTier):
                self.sharing = AsyncSharedTier(tier, self.settings.shared_timeout)
                self._watcher = asyncio.create_task(self._watch_purges())
        for backend in self.backends.values():
            backend.sharing, backend.purge_marks = self.sharing, self._purges

    async def reload(self, settings: Settings) -> None:
        """Keys and tenants. Running requests, the cache and the figures stay."""
        if bool(settings.tenants) != bool(self.settings.tenants):
            raise StartupError("Going into or out of open mode needs a restart.")
        self.tenants = Tenants(settings)
        for name, model in settings.served_models.items():
            if name in self.backends:
                self.backends[name].reload(model)
        await asyncio.to_thread(self.cache.set_quotas, _quotas(settings))
        old, new = (own.model_dump(exclude=_RELOADED) for own in (self.settings, settings))  # type: ignore[arg-type]
        if changed := [key for key in new if new[key] != old[key]]:
            logger.warning("These have changed, and need a restart: %s", ", ".join(changed))
        logger.info("Reloaded keys and tenants: %s", ", ".join(settings.tenants) or "open mode")

    @property
    def queues(self) -> dict[str, int]:
        """Any thread may ask."""
        return {model: sum(list(queue.values())) for model, queue in self._in_flight.items()}

    @property
    def faults(self) -> dict[str, str]:
        return {name: backend.fault for name, backend in self.backends.items() if backend.fault}

    def offered(self, tenant: Tenant) -> dict[str, str]:
        """Each name that it may send, and its backend's. A configured name beats an upstream's own."""
        named = {name: name for name, backend in self.backends.items() if backend.names is None}
        offered = {own: name for name, backend in self.backends.items() for own in backend.names or ()} | named
        return {own: name for own, name in offered.items() if tenant.models is None or {own, name} & {*tenant.models}}

    def resolve(self, model: str | None, tenant: Tenant, response_id: str | None = None) -> str:
        """The backend that a request is for."""
        may_use_all = tenant.models is None or self.backends.keys() <= {*tenant.models}
        if response_id is None and len(self.backends) == 1 and may_use_all:
            return next(iter(self.backends))
        offered = self.offered(tenant)
        if response_id is not None:
            for name, backend in self.backends.items():
                if backend.knows_response(tenant.name, response_id):
                    # A request that goes on from it may name another of that upstream's models.
                    if tenant.models is None or name in tenant.models or model is None or offered.get(model) == name:
                        return name
                    break
            else:
                raise unknown_response(response_id)
        elif model is not None and model in offered:
            return offered[model]
        served = f"This key may use: {', '.join(offered) or 'none'}."
        if model is None:
            raise InvalidRequest(f"Name a model. {served}", param="model")
        raise NotFound(f"There is no model {model[:200]!r}. {served}", code="model_not_found", param="model")

    async def answer(
        self, model: str, call: RawRequest, scope: CacheScope, tenant: Tenant, request_stats: RequestStats
    ) -> AsyncGenerator[Event, None]:
        """The answer's events. Closing the generator stops the work."""
        is_new = not call.route.startswith("responses/")
        with self._admitted(model, tenant, request_stats, min(call.choices, MAX_CHOICES)):
            async with aclosing(self.backends[model].answer(call, scope)) as events:
                async for event in events:
                    if is_new:
                        request_stats.observe(event)
                        if isinstance(event, Started | UpstreamUsage):
                            self.stats.record(tenant.name, model, event, request_stats)
                    yield event

    async def explain(
        self, model: str, call: RawRequest, scope: CacheScope, tenant: Tenant, request_stats: RequestStats
    ) -> Explanation:
        """It renders and tokenizes as an answer does, so it counts against the same limits."""
        with self._admitted(model, tenant, request_stats, 1):
            return await self.backends[model].explain(call, scope)

    async def purge(self, tenant: str | None) -> dict[str, int]:
        """Here, and on every other replica. Returns the bytes that each tier held."""
        async with self._purging:
            try:
                freed = await self._purge_here(tenant)
            finally:
                others = [self._purge_shared(tenant), *(own.purge_elsewhere(tenant) for own in self.backends.values())]
                for error in filter(None, await asyncio.gather(*others, return_exceptions=True)):
                    raise error
        return freed

    async def apply_remote_purges(self, *tenants: str) -> None:
        """Carry out the purges of these tenants, or of all, that other replicas have made."""
        if not self.sharing:
            return
        for name, mark in (await self.sharing.new_purges(*tenants)).items():
            await asyncio.shield(self._follow_purge(name, mark))

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        await asyncio.gather(*(backend.close() for backend in self.backends.values()))
        await asyncio.to_thread(self.cache.close)

    async def _forget(self, tenant: str | None) -> None:
        for forget in self.on_purge:
            forget(tenant)
        for backend in self.backends.values():
            await backend.forget(tenant)

    async def _purge_here(self, tenant: str | None) -> dict[str, int]:
        """A running request can store something until the cache counts the purge, so the rest forget twice."""
        await self._forget(tenant)
        try:
            return await asyncio.to_thread(self.cache.purge, tenant)
        except OSError as error:
            reason = error.strerror or "the disk is too slow"
            raise Unavailable(f"The pages are out of use, but not all files could be deleted: {reason}.") from error
        finally:
            await self._forget(tenant)

    async def _purge_shared(self, tenant: str | None) -> None:
        try:
            if self.sharing:
                await self.sharing.announce_purge(tenant)
            elif self._has_upstreams:  # whose salts follow the mark
                await asyncio.to_thread(self._purges.record, tenant or EVERYONE, secrets.token_hex(8))
        except OSError as error:
            reason = str(error) or "it is too slow"
            raise Unavailable(f"This replica is purged, but the shared cache is not: {reason}.") from error

    async def _follow_purge(self, name: str, mark: str) -> None:
        async with self._purging:
            if self._purges.marks.get(name) != mark:
                try:
                    await self._purge_here(name or None)
                except Unavailable as error:
                    logger.error("Another replica's purge: %s", error)
                await asyncio.to_thread(self._purges.record, name, mark)

    async def _watch_purges(self) -> None:
        while True:
            await self.apply_remote_purges()
            await asyncio.sleep(_PURGE_POLL_SECONDS)

    @contextmanager
    def _admitted(self, model: str, tenant: Tenant, request_stats: RequestStats, choices: int) -> Iterator[None]:
        """Each choice takes a place. A request is admitted while one is free, and may overdraw the rest."""
        with self._places_in_queue(model, tenant.name, choices), self._limits.admit(tenant, request_stats, choices):
            try:
                yield
            except RequestError:
                request_stats.was_refused = True
                raise

    @contextmanager
    def _places_in_queue(self, model: str, tenant: str, places: int) -> Iterator[None]:
        """A full queue still takes a tenant that has less than its share, so one cannot lock others out."""
        queue, limit = self._in_flight[model], self.settings.max_queue
        share = max(limit // len({tenant, *queue}), 1)
        if queue.total() >= limit and queue[tenant] >= share:
            raise Overloaded(
                f"The queue is full, at {limit} requests (--max-queue). Try again shortly.", code="queue_full"
            )
        queue[tenant] += places
        try:
            yield
        finally:
            queue[tenant] -= places
            if not queue[tenant]:
                del queue[tenant]


def _quotas(settings: Settings) -> dict[str, int]:
    return {name: own.cache_quota for name, own in settings.tenants.items() if own.cache_quota is not None}
