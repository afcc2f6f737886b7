"""The operator's routes."""

import asyncio
from dataclasses import asdict
from typing import Any, get_args

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse

from preheat.api.auth import api_key
from preheat.api.wire.responses.store import ResponseStore
from preheat.cache.prefix_cache import PageCounts, PinCounts, PrefixCache, TierUsage
from preheat.errors import Forbidden, InvalidRequest, NotFound, Unavailable
from preheat.events import Cause
from preheat.gateway import Gateway
from preheat.stats import Traffic

_TIERS = ("device", "ram", "disk", "shared")
_OFF = TierUsage(0, 0, 0)

_Holdings = tuple[PageCounts, dict[str, TierUsage], PinCounts]


def admin_routes(gateway: Gateway, store: ResponseStore) -> APIRouter:
    router = APIRouter()

    async def known_tenants() -> set[str]:
        return {*gateway.settings.tenants, *gateway.stats.tenants, *await asyncio.to_thread(gateway.cache.tenants)}

    @router.get("/health", summary="200 while every model can answer")
    async def health() -> JSONResponse:
        if faults := gateway.faults:
            return JSONResponse({"status": "unavailable", "models": faults}, 503)
        return JSONResponse({"status": "ok"})

    @router.get("/cache/stats", summary="Hits, misses and what each tier holds")
    async def cache_stats(request: Request) -> JSONResponse:
        viewer = gateway.tenants.admin_view(api_key(request.headers))
        names = [viewer] if viewer else sorted(await known_tenants())
        held = await asyncio.to_thread(_holdings, gateway.cache, [viewer, *names])
        figures = {name: _figures(gateway.stats.traffic(name), own) for name, own in held.items()}
        models = {
            name: {
                "kind": backend.kind,
                "device": backend.device,
                "context": backend.context,
                "isolation": backend.isolation,
            }
            | dict({} if viewer else backend.details)
            | _counts(gateway.stats.traffic(viewer, name))
            for name, backend in gateway.backends.items()
        }
        return JSONResponse(figures[viewer] | {"tenants": {name: figures[name] for name in names}, "models": models})

    @router.delete("/cache", summary="Purge a tenant, or all that the key may")
    async def purge(request: Request, tenant: str | None = None) -> JSONResponse:
        viewer = gateway.tenants.admin_view(api_key(request.headers))
        # A slip here must not widen the purge to everything.
        has_body = request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers
        if has_body or [key for key, _ in request.query_params.multi_items()] not in ([], ["tenant"]):
            raise InvalidRequest("DELETE /cache takes no body, and one optional parameter: ?tenant=NAME.")
        tenant = viewer if tenant is None else tenant
        if viewer is not None and tenant != viewer:
            raise Forbidden("A tenant's key purges only its own pages.", param="tenant")
        if viewer is None and tenant is not None and tenant not in await known_tenants():
            raise NotFound(f"There is no tenant {tenant[:200]!r}. /cache/stats lists them.", param="tenant")
        store.forget(tenant)
        try:
            freed = await gateway.purge(tenant)
        except OSError as error:
            reason = error.strerror or "the disk is too slow"
            raise Unavailable(f"The pages are out of use, but not all files could be deleted: {reason}.") from error
        return JSONResponse({"tenant": tenant, "purged_bytes": {name: freed.get(name, 0) for name in _TIERS}})

    return router


def _holdings(cache: PrefixCache, tenants: list[str | None]) -> dict[str | None, _Holdings]:
    with cache.books.lock:  # so that the tenants' figures add up to the totals
        return {tenant: (cache.pages(tenant), cache.usage(tenant), cache.pins(tenant)) for tenant in tenants}


def _figures(traffic: Traffic, holdings: _Holdings) -> dict[str, Any]:
    pages, usage, pins = holdings
    tiers = {}
    for name in _TIERS:
        own = asdict(usage.get(name, _OFF))
        details = own.pop("details")
        tiers[name] = own | {"hit_tokens": traffic.hits[name]} | details
    return _counts(traffic) | {"pages": asdict(pages), "tiers": tiers, "pins": asdict(pins)}


def _counts(traffic: Traffic) -> dict[str, Any]:
    return {
        "requests": traffic.requests,
        "prompt_tokens": traffic.prompt_tokens,
        "cached_tokens": traffic.cached_tokens,
        "hit_rate": traffic.hit_rate,
        "lost_tokens": {cause: traffic.lost[cause] for cause in get_args(Cause)},
        "unknown": {"requests": traffic.unknown_requests, "prompt_tokens": traffic.unknown_tokens},
    }
