"""The operator's routes: health, the dashboard, metrics, the cache's stats, and purging."""

import asyncio

from fastapi import APIRouter, Request
from fastapi.responses import HTMLResponse, JSONResponse, PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from preheat.api.access_log import stats_of
from preheat.api.auth import api_key
from preheat.api.routes.cache_stats import cache_stats_json, known_tenants
from preheat.api.routes.cache_warnings import TierWarnings
from preheat.api.routes.dashboard import dashboard
from preheat.api.routes.metrics import Metrics
from preheat.cache import TIER_NAMES
from preheat.errors import Forbidden, InvalidRequest, NotFound
from preheat.gateway import Gateway


def admin_routes(gateway: Gateway, metrics: Metrics) -> APIRouter:
    """Returns the operator's routes. The admin key reaches every tenant through them, and a tenant's key only its own.

    The endpoints have no docstrings, which FastAPI would publish.
    """
    router = APIRouter()
    tier_warnings = TierWarnings()

    def viewer_of(request: Request) -> str | None:
        """Returns the one tenant that the request's key may reach, or None if it may reach all."""
        return gateway.tenants.admin_view(api_key(request.headers))

    @router.get("/health", summary="200 while every model can answer")
    async def health() -> JSONResponse:
        if reasons := gateway.unavailable_models:
            return JSONResponse({"status": "unavailable", "models": reasons}, 503)
        return JSONResponse({"status": "ok"})

    router.get("/cache", summary="The dashboard", response_class=HTMLResponse)(dashboard)
    router.get("/cache/", include_in_schema=False)(dashboard)  # so `DELETE /cache/$UNSET` gets 405, and purges nothing

    @router.get("/metrics", summary="Figures for Prometheus", response_class=PlainTextResponse)
    async def prometheus(request: Request) -> PlainTextResponse:
        if viewer_of(request) is not None:
            raise Forbidden("/metrics shows every tenant, so it needs the admin key.")
        return PlainTextResponse(await asyncio.to_thread(metrics.render), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @router.get("/cache/stats", summary="Hits, misses and what each tier holds")
    async def cache_stats(request: Request) -> JSONResponse:
        return JSONResponse(await cache_stats_json(gateway, viewer_of(request), tier_warnings))

    @router.delete("/cache", summary="Purge a tenant, or all that the key may")
    async def purge(request: Request, tenant: str | None = None) -> JSONResponse:
        viewer = viewer_of(request)
        _refuse_stray_arguments(request)
        if viewer is not None:
            if tenant not in (None, viewer):
                raise Forbidden("A tenant's key purges only its own pages.", param="tenant")
            tenant = viewer
        elif tenant is not None and not await _may_exist(gateway, tenant):
            raise NotFound(f"There is no tenant {tenant[:200]!r}. /cache/stats lists them.", param="tenant")
        stats_of(request.scope).tenant = tenant
        freed = await gateway.purge(tenant)
        return JSONResponse({"tenant": tenant, "purged_bytes": {name: freed.get(name, 0) for name in TIER_NAMES}})

    return router


def _refuse_stray_arguments(request: Request) -> None:
    """Refuses a purge with a body or an unknown parameter. Ignoring a misplaced tenant would purge every tenant."""
    has_body = request.headers.get("content-length", "0") != "0" or "transfer-encoding" in request.headers
    parameter_names = [name for name, _ in request.query_params.multi_items()]
    if has_body or parameter_names not in ([], ["tenant"]):
        raise InvalidRequest("DELETE /cache takes no body, and one optional parameter: ?tenant=NAME.")


async def _may_exist(gateway: Gateway, tenant: str) -> bool:
    """In open mode with a shared tier any tenant may exist, since perhaps only another replica has seen its key."""
    if gateway.cache.is_shared and gateway.tenants.is_open:
        return True
    return tenant in await known_tenants(gateway)
