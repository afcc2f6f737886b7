"""Wires tenants, the cache and the backends together."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping
from typing import Any

from preheat.backends import open_backends
from preheat.backends.base import RelayingBackend
from preheat.backends.token_backend import TokenBackend
from preheat.cache import Cache, open_cache
from preheat.chat import unknown_response
from preheat.config import Settings
from preheat.errors import InvalidRequest, NotFound, StartupError, Unavailable
from preheat.frontend.text_model import TextModel
from preheat.telemetry.misses import MissRecord
from preheat.telemetry.totals import Totals
from preheat.tenancy.admission import Admission
from preheat.tenancy.tenants import Tenant, Tenants
from preheat.utils.concurrency import finish_all

logger = logging.getLogger(__name__)

_RELOADABLE_SETTINGS: dict[str, Any] = {
    "tenants": True,
    "admin_key": True,
    "defer": True,
    "models": {"__all__": {"tenant_keys", "defer", "defaults"}},
}
"""These settings take effect without a restart. They are written as pydantic's `exclude` takes them."""


class Gateway:
    """Holds all that outlives a request: the backends, the cache, the tenants, their limits and their totals."""

    def __init__(self, settings: Settings) -> None:
        """Loads the models, which can take minutes. The gateway can serve once `start` has been awaited."""
        self.settings = settings
        self.tenants = Tenants(settings)
        self.totals = Totals()
        self.misses = MissRecord(settings.cache_max_age)
        self.backends = open_backends(settings)
        self.started = int(time.time())
        self.on_purge: list[Callable[[str | None], None]] = [self.misses.forget]
        """A purge calls these with its tenant, for whatever holds prompts outside the cache and the backends."""
        self.admission = Admission(self.backends, settings.max_queue)
        self._models_with_sorted_tools = {name for name, model in settings.served_models.items() if model.sort_tools}
        self._cache: Cache | None = None
        self._defer_by_model: dict[str, list[str]] = {}
        self._defaults_by_model: dict[str, dict[str, Any]] = {}
        self._take_reloadable_settings(settings)

    def _take_reloadable_settings(self, settings: Settings) -> None:
        self.cache_quotas = settings.cache_quotas
        for name, model in settings.served_models.items():
            self._defer_by_model[name] = [*settings.defer, *model.defer]
            self._defaults_by_model[name] = model.defaults.model_dump(exclude_none=True)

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
            if isinstance(backend, TokenBackend) and isinstance(codec := backend.input_processor.codec, TextModel):
                codec.token_memory.max_age = self.settings.cache_max_age
                self.on_purge.append(codec.token_memory.forget)

    @property
    def cache(self) -> Cache:
        if self._cache is None:
            raise Unavailable("The gateway has not started: await its start() first.")
        return self._cache

    async def reload(self, settings: Settings) -> None:
        """Takes on new keys, tenants, `defer` and `defaults`, and warns of other changes. Running requests stay."""
        if bool(settings.tenants) != bool(self.settings.tenants):
            raise StartupError("Going into or out of open mode needs a restart.")
        self.tenants = Tenants(settings)
        self._take_reloadable_settings(settings)
        for name, model in settings.served_models.items():
            if name in self.backends:
                self.backends[name].reload(model)
        await asyncio.to_thread(self.cache.prefixes.set_quotas, settings.cache_quotas)
        old = self.settings.model_dump(exclude=_RELOADABLE_SETTINGS)
        new = settings.model_dump(exclude=_RELOADABLE_SETTINGS)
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

    def defer_patterns(self, model: str, tenant: Tenant | None) -> tuple[str, ...]:
        """Returns the patterns of the system text's lines that move to the first user message."""
        return (*self._defer_by_model[model], *(tenant.defer if tenant else ()))

    def defaults(self, model: str) -> Mapping[str, Any]:
        """Returns the fields that a request for this model gets if it leaves them out."""
        return self._defaults_by_model[model]

    def offered(self, tenant: Tenant) -> dict[str, str]:
        """Maps each model name that the tenant may send to the name of the backend that serves it.

        An upstream may offer its own models' names. A configured name wins over one of those.
        """
        backend_by_model = {}
        for name, backend in self.backends.items():
            for upstream_model in backend.names or ():
                backend_by_model[upstream_model] = name
        for name, backend in self.backends.items():
            if backend.names is None:
                backend_by_model[name] = name
        return {
            model: name for model, name in backend_by_model.items() if tenant.may_use(model) or tenant.may_use(name)
        }

    def resolve(self, model: str | None, tenant: Tenant, response_id: str | None = None) -> str:
        """Returns the name of the backend that a request is for. A lone backend answers to any model name.

        A request that names an upstream's stored response, with `response_id`, can only go to that upstream.
        """
        if response_id is None and len(self.backends) == 1:
            [name] = self.backends
            if tenant.may_use(name):
                return name
        offered = self.offered(tenant)
        if response_id is not None:
            name = self._upstream_with_response(tenant, response_id)
            # A request that continues the response may name another of that upstream's models.
            if tenant.may_use(name) or model is None or offered.get(model) == name:
                return name
        elif model is not None and model in offered:
            return offered[model]
        hint = f"This key may use: {', '.join(offered) or 'none'}."
        if model is None:
            raise InvalidRequest(f"Name a model. {hint}", param="model")
        raise NotFound(f"There is no model {model[:200]!r}. {hint}", code="model_not_found", param="model")

    def _upstream_with_response(self, tenant: Tenant, response_id: str) -> str:
        for name, backend in self.backends.items():
            if isinstance(backend, RelayingBackend) and backend.knows_response(tenant.name, response_id):
                return name
        raise unknown_response(response_id)

    async def purge(self, tenant: str | None) -> dict[str, int]:
        """Purges a tenant, or all if it is None, here and on every replica. Returns the bytes that each tier held."""
        return await self.cache.purger.purge(tenant)

    async def forget(self, tenant: str | None) -> None:
        """The cache calls this during a purge, so that nothing outside it holds the tenant's prompts either."""
        for forget in self.on_purge:
            forget(tenant)
        for backend in self.backends.values():
            await backend.forget(tenant)

    async def purge_elsewhere(self, tenant: str | None) -> None:
        """The cache calls this during a purge. Every backend is tried before the first error is raised."""
        await finish_all(*(backend.purge_elsewhere(tenant) for backend in self.backends.values()))

    async def close(self) -> None:
        """Closes the backends before the cache, since they offload their last pages into it."""
        if self._cache:
            self._cache.stop_following_purges()
        await asyncio.gather(*(backend.close() for backend in self.backends.values()))
        if self._cache:
            await self._cache.close()
