"""The ASGI application."""

import secrets
from functools import cache
from importlib.metadata import version

from fastapi import FastAPI
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from preheat.api.admin import admin_routes
from preheat.api.auth import LocalOnly
from preheat.api.errors import on_request_error, on_routing_error
from preheat.api.inference import inference_routes
from preheat.api.openapi import describe
from preheat.api.wire.responses.store import ResponseStore
from preheat.errors import RequestError
from preheat.gateway import Gateway


def create_app(gateway: Gateway) -> FastAPI:
    app = FastAPI(
        title="preheat",
        version=version("preheat"),
        docs_url=None,  # these pages load scripts from elsewhere
        redoc_url=None,
        exception_handlers={RequestError: on_request_error, HTTPException: on_routing_error},
    )
    app.openapi = cache(lambda: describe(app))  # type: ignore[method-assign]
    store = ResponseStore(gateway.settings.response_store, gateway.settings.cache_max_age)
    app.include_router(inference_routes(gateway, store))
    app.include_router(admin_routes(gateway, store))
    if gateway.tenants.is_open and not gateway.settings.allow_remote:
        app.add_middleware(LocalOnly)
    app.add_middleware(_RequestId)
    return app


class _RequestId:
    """An upstream's own id stands, since its operator knows the request by that."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start" and b"x-request-id" not in dict(message["headers"]):
                message["headers"] = [*message["headers"], (b"x-request-id", f"req_{secrets.token_hex(16)}".encode())]
            await send(message)

        await self._app(scope, receive, send_with_id)
