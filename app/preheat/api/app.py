"""Assembles the ASGI application from its routes and middleware."""

from functools import cache
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.routing import APIRoute
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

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
        exception_handlers={RequestError: on_request_error, HTTPException: on_routing_error},
    )
    app.openapi = cache(lambda: describe(app))  # type: ignore[method-assign]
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
    origins = settings.cors_origins
    if origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=origins,
            allow_methods=["*"],
            allow_headers=["*"],
            expose_headers=_CORS_EXPOSED_HEADERS,
        )
    if gateway.tenants.is_open and not settings.allow_remote:
        app.add_middleware(LocalOnlyMiddleware, origins=origins)
    app.add_middleware(AccessLogMiddleware, metrics=metrics, log_requests=settings.log_requests)
    return app
