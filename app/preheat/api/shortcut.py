"""Takes a request to one of the APIs straight to its endpoint."""

from collections.abc import Awaitable, Callable, Iterable

from fastapi import Request, Response
from fastapi.routing import APIRoute
from starlette.types import ASGIApp, Receive, Scope, Send


class ShortcutMiddleware:
    """Skips FastAPI's routing and dependency injection, which would take a tenth of a warm request's time.

    The routes stay in FastAPI as well, which describes them, and answers other methods and other spellings of a path.
    """

    def __init__(self, app: ASGIApp, routes: Iterable[APIRoute]) -> None:
        """Each route must be a POST whose endpoint takes only the request, and returns its errors as responses."""
        self._app = app
        self._routes = {route.path: route for route in routes}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = self._routes.get(scope["path"]) if scope.get("method") == "POST" else None
        if route is None:
            await self._app(scope, receive, send)
            return
        scope["route"] = route
        endpoint: Callable[[Request], Awaitable[Response]] = route.endpoint
        response = await endpoint(Request(scope, receive))
        await response(scope, receive, send)
