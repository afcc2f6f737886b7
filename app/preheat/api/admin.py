"""The operator's routes."""

from dataclasses import asdict
from typing import Any

from fastapi import APIRouter, Request
from fastapi.responses import JSONResponse

from preheat.api.auth import api_key
from preheat.cache.prefix_cache import TierUsage
from preheat.gateway import Gateway
from preheat.stats import Traffic

_TIERS = ("device", "ram", "disk", "shared")
_OFF = TierUsage(0, 0, 0)


def admin_routes(gateway: Gateway) -> APIRouter:
    router = APIRouter()

    @router.get("/health")
    async def health() -> JSONResponse:
        if faults := gateway.faults:
            return JSONResponse({"status": "unavailable", "models": faults}, 503)
        return JSONResponse({"status": "ok"})

    @router.get("/cache/stats")
    async def cache_stats(request: Request) -> JSONResponse:
        viewer = gateway.tenants.admin_view(api_key(request.headers))
        names = [viewer] if viewer else sorted({*gateway.settings.tenants, *gateway.stats.tenants})
        models = {
            name: {"kind": backend.kind, "device": backend.device, "context": backend.context}
            | _counts(gateway.stats.traffic(viewer, name))
            for name, backend in gateway.backends.items()
        }
        tenants = {name: _figures(gateway, name) for name in names}
        return JSONResponse(_figures(gateway, viewer) | {"tenants": tenants, "models": models})

    return router


def _figures(gateway: Gateway, tenant: str | None) -> dict[str, Any]:
    traffic, usage = gateway.stats.traffic(tenant), gateway.cache.tiers(tenant)
    tiers = {name: asdict(usage.get(name, _OFF)) | {"hit_tokens": traffic.hits[name]} for name in _TIERS}
    return _counts(traffic) | {"pages": asdict(gateway.cache.pages(tenant)), "tiers": tiers}


def _counts(traffic: Traffic) -> dict[str, Any]:
    return {
        "requests": traffic.requests,
        "prompt_tokens": traffic.prompt_tokens,
        "cached_tokens": traffic.cached_tokens,
        "hit_rate": traffic.hit_rate,
    }
