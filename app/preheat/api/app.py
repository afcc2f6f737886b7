"""The ASGI application."""

from fastapi import FastAPI
from starlette.exceptions import HTTPException

from preheat.api.admin import admin_routes
from preheat.api.auth import LocalOnly
from preheat.api.errors import on_request_error, on_routing_error
from preheat.api.inference import inference_routes
from preheat.errors import RequestError
from preheat.gateway import Gateway


def create_app(gateway: Gateway) -> FastAPI:
    app = FastAPI(
        title="preheat",
        openapi_url=None,
        exception_handlers={RequestError: on_request_error, HTTPException: on_routing_error},
    )
    app.include_router(inference_routes(gateway))
    app.include_router(admin_routes(gateway))
    if gateway.tenants.is_open and not gateway.settings.allow_remote:
        app.add_middleware(LocalOnly)
    return app
