"""The operator's routes."""

import asyncio
from dataclasses import asdict
from statistics import median
from typing import Any, get_args

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from preheat.api.access_log import stats_of
from preheat.api.auth import api_key
from preheat.api.routes.dashboard import dashboard
from preheat.api.routes.metrics import Metrics
from preheat.cache import TIER_NAMES, Holdings
from preheat.errors import Forbidden, InvalidRequest, NotFound
from preheat.events import Cause
from preheat.gateway import Gateway
from preheat.telemetry.totals import BUCKET_SECONDS, Recent, Traffic


def admin_routes(gateway: Gateway, metrics: Metrics) -> APIRouter:
    router = APIRouter()

    async def known_tenants() -> set[str]:
        return {
            *gateway.tenants.configured,
            *gateway.totals.tenants,
            *await asyncio.to_thread(gateway.cache.prefixes.tenants),
        }

    @router.get("/health", summary="200 while every model can answer")
    async def health() -> JSONResponse:
        if reasons := gateway.unavailable_models:
            return JSONResponse({"status": "unavailable", "models": reasons}, 503)
        return JSONResponse({"status": "ok"})

    router.get("/cache", summary="The dashboard", response_class=HTMLResponse)(dashboard)

    @router.get("/metrics", summary="Figures for Prometheus", response_class=PlainTextResponse)
    async def prometheus(request: Request) -> PlainTextResponse:
        if gateway.tenants.admin_view(api_key(request.headers)) is not None:
            raise Forbidden("/metrics shows every tenant, so it needs the admin key.")
        return PlainTextResponse(await asyncio.to_thread(metrics.render), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @router.get("/cache/stats", summary="Hits, misses and what each tier holds")
    async def cache_stats(request: Request) -> JSONResponse:
        viewer = gateway.tenants.admin_view(api_key(request.headers))
        names = [viewer] if viewer else sorted(await known_tenants())
        held = await asyncio.to_thread(gateway.cache.prefixes.holdings, [viewer, *names])
        figures = {name: _figures(gateway.totals.traffic(name), holdings) for name, holdings in held.items()}
        own = gateway.tenants.configured.get(viewer or "")
        models = {
            name: {
                "kind": backend.kind,
                "device": backend.device,
                "context": backend.context,
                "isolation": backend.isolation,
            }
            | dict({} if viewer else backend.details)
            | _counts(gateway.totals.traffic(viewer, name))
            for name, backend in gateway.backends.items()
            if own is None or own.models is None or name in gateway.offered(own).values()
        }
        tenants = {name: figures[name] for name in names}
        return JSONResponse(
            figures[viewer] | _recent(gateway.totals.recent(viewer)) | {"tenants": tenants, "models": models}
        )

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
        # Only another replica may have seen its key.
        may_be_elsewhere = gateway.cache.is_shared and gateway.tenants.is_open
        if viewer is None and tenant is not None and not may_be_elsewhere and tenant not in await known_tenants():
            raise NotFound(f"There is no tenant {tenant[:200]!r}. /cache/stats lists them.", param="tenant")
        stats_of(request.scope).tenant = tenant
        freed = await gateway.purge(tenant)
        return JSONResponse({"tenant": tenant, "purged_bytes": {name: freed.get(name, 0) for name in TIER_NAMES}})

    return router


def _figures(traffic: Traffic, holdings: Holdings) -> dict[str, Any]:
    pages, usage, pins = holdings
    tiers = {}
    for name, tier in usage.items():
        own = asdict(tier)
        details = own.pop("details")
        tiers[name] = own | {"hit_tokens": traffic.hits[name]} | details
    return _counts(traffic) | {"pages": asdict(pages), "tiers": tiers, "pins": asdict(pins)}


def _recent(recent: Recent) -> dict[str, Any]:
    asked, cached = recent.history()
    first_token = {
        warmth: {"requests": len(own), "median_ms": round(median(own) * 1000, 2) if own else None}
        for warmth, own in recent.first_tokens.items()
    }
    history = {"seconds": BUCKET_SECONDS, "prompt_tokens": asked, "cached_tokens": cached}
    return {"first_token": first_token, "history": history}


def _counts(traffic: Traffic) -> dict[str, Any]:
    return {
        "requests": traffic.requests,
        "prompt_tokens": traffic.prompt_tokens,
        "cached_tokens": traffic.cached_tokens,
        "hit_rate": traffic.hit_rate,
        "lost_tokens": {cause: traffic.lost[cause] for cause in get_args(Cause)},
        "unknown": {"requests": traffic.unknown_requests, "prompt_tokens": traffic.unknown_tokens},
    }
