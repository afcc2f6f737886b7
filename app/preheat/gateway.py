"""Wires tenants, the cache and the backends together."""

import asyncio
import logging
import time
from collections.abc import Callable

from preheat.backends import open_backends
from preheat.backends.base import RelayingBackend
from preheat.cache import Cache, open_cache
from preheat.chat import unknown_response
from preheat.config import Settings
from preheat.errors import InvalidRequest, NotFound, StartupError, Unavailable
from preheat.telemetry.totals import Totals
from preheat.tenancy.admission import Admission
from preheat.tenancy.tenants import Tenant, Tenants

logger = logging.getLogger(__name__)

_RELOADED = {"tenants": True, "admin_key": True, "models": {"__all__": {"tenant_keys"}}}


class Gateway:
    def __init__(self, settings: Settings) -> None:
        """Loads the models, which can take minutes. `start` does the rest."""
        self.settings = settings
        self.tenants = Tenants(settings)
        self.totals = Totals()
        self.backends = open_backends(settings)
        self.started = int(time.time())
        self.on_purge: list[Callable[[str | None], None]] = []
        """Whatever else holds something of a tenant's prompts."""
        self.admission = Admission(self.backends, settings.max_queue)
        self._models_with_sorted_tools = {name for name, model in settings.served_models.items() if model.sort_tools}
        self._cache: Cache | None = None

    async def start(self) -> None:
        """Starts the backends' processes, opens the cache beside them, and hands it to them."""
        backends = self.backends.values()
        for backend in backends:
            await backend.start()
        models = [backend.identity for backend in backends if backend.identity]
        has_upstreams = any(backend.capabilities.follows_purge_marks for backend in backends)
        self._cache = open_cache(self.settings, models, self, has_upstreams=has_upstreams)
        for backend in backends:
            backend.attach(self._cache)

    @property
    def cache(self) -> Cache:
        if self._cache is None:
            raise Unavailable("The gateway has not started: await its start() first.")
        return self._cache

    async def reload(self, settings: Settings) -> None:
        """Keys and tenants. Running requests, the cache and the figures stay."""
        if bool(settings.tenants) != bool(self.settings.tenants):
            raise StartupError("Going into or out of open mode needs a restart.")
        self.tenants = Tenants(settings)
        for name, model in settings.served_models.items():
            if name in self.backends:
                self.backends[name].reload(model)
        await asyncio.to_thread(self.cache.prefixes.set_quotas, settings.cache_quotas)
        old, new = (own.model_dump(exclude=_RELOADED) for own in (self.settings, settings))  # type: ignore[arg-type]
        if changed := [key for key in new if new[key] != old[key]]:
            logger.warning("These have changed, and need a restart: %s", ", ".join(changed))
        logger.info("Reloaded keys and tenants: %s", ", ".join(settings.tenants) or "open mode")

    @property
    def unavailable_models(self) -> dict[str, str]:
        """Maps each model that cannot answer now to the reason."""
        reasons = {name: backend.unavailable_reason for name, backend in self.backends.items()}
        return {name: reason for name, reason in reasons.items() if reason}

    def sorts_tools(self, model: str) -> bool:
        """Says whether this model's tools are put in one order, so that a client's reordering costs no hit."""
        return model in self._models_with_sorted_tools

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
                if isinstance(backend, RelayingBackend) and backend.knows_response(tenant.name, response_id):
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

    async def purge(self, tenant: str | None) -> dict[str, int]:
        """Here, and on every other replica. Returns the bytes that each tier held."""
        return await self.cache.purger.purge(tenant)

    async def forget(self, tenant: str | None) -> None:
        """The cache calls this during a purge, so that nothing outside it holds the tenant's prompts either."""
        for forget in self.on_purge:
            forget(tenant)
        for backend in self.backends.values():
            await backend.forget(tenant)

    async def purge_elsewhere(self, tenant: str | None) -> None:
        """The cache calls this during a purge. Every backend is tried before the first error is raised."""
        purges = (backend.purge_elsewhere(tenant) for backend in self.backends.values())
        for error in filter(None, await asyncio.gather(*purges, return_exceptions=True)):
            raise error

    async def close(self) -> None:
        if self._cache:
            self._cache.stop_following_purges()
        await asyncio.gather(*(backend.close() for backend in self.backends.values()))
        if self._cache:
            await self._cache.close()
