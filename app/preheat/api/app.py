"""Assembles the ASGI application from its routes and middleware."""

from functools import cache, partial
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Router
from starlette.types import Receive, Scope, Send

from preheat.api.access_log import AccessLogMiddleware
from preheat.api.auth import LocalOnlyMiddleware
from preheat.api.errors import on_request_error, on_routing_error
from preheat.api.openai.responses.store import ResponseStore
from preheat.api.openapi import describe
from preheat.api.routes.admin import admin_routes
from preheat.api.routes.inference import InferenceRoutes
from preheat.api.routes.metrics import Metrics
from preheat.api.routes.misses import miss_routes
from preheat.api.shortcut import ShortcutMiddleware
from preheat.config.origins import origins_pattern
from preheat.errors import RequestError
from preheat.gateway import Gateway

_CORS_EXPOSED_HEADERS = [
    "x-request-id",
    "x-preheat-cached-tokens",
    "x-preheat-cache-tier",
    "x-preheat-cache-ttl",
    "x-preheat-miss-reason",
    "x-preheat-miss-place",
    "x-preheat-skipped",
    "x-preheat-tenant",
    "request-id",
    "retry-after",
    "retry-after-ms",
    "x-ratelimit-reset-tokens",
    "x-ratelimit-limit-requests",
    "x-ratelimit-limit-tokens",
    "x-ratelimit-remaining-requests",
    "x-ratelimit-remaining-tokens",
]


def create_app(gateway: Gateway) -> FastAPI:
    """Returns the application that serves a gateway. The caller starts and closes the gateway."""
    settings = gateway.settings
    app = FastAPI(
        title="preheat",
        version=version("preheat"),
        docs_url=None,  # these pages load scripts from elsewhere
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={RequestError: on_request_error, HTTPException: on_routing_error},
    )
    app.openapi = cache(lambda: describe(app))  # type: ignore[method-assign]
    app.router.default = partial(_route_without_final_slash, app.router)
    store = ResponseStore(settings.response_store, settings.cache_max_age)
    metrics = Metrics(gateway)
    gateway.on_purge.append(store.forget)
    inference = InferenceRoutes(gateway, store)
    api_router = inference.api_router()
    app.include_router(api_router)
    app.include_router(inference.router())
    app.include_router(miss_routes(gateway))
    app.include_router(admin_routes(gateway, metrics))

    # The middleware that is added last sees a request first.
    app.add_middleware(ShortcutMiddleware, routes=[route for route in api_router.routes if isinstance(route, APIRoute)])
    allowed_origins = origins_pattern(settings.cors_origins)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_origin_regex=allowed_origins.pattern,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=_CORS_EXPOSED_HEADERS,
        )
    if gateway.tenants.is_open and not settings.allow_remote:
        app.add_middleware(LocalOnlyMiddleware, allowed_origins=allowed_origins)
    app.add_middleware(AccessLogMiddleware, metrics=metrics, log_requests=settings.log_requests)
    return app


async def _route_without_final_slash(router: Router, scope: Scope, receive: Receive, send: Send) -> None:
    """Answers an unknown path as if it had no slash at its end. A redirect would lose a proxy's scheme and prefix."""
    path = scope["path"].rstrip("/")
    if path in ("", scope["path"]):
        await router.not_found(scope, receive, send)
    else:
        scope["path"] = path
        await router(scope, receive, send)
