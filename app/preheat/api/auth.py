"""Reads a request's key, and keeps strangers away from a server that has no tenants."""

import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from preheat.api.errors import client_errors, error_response
from preheat.errors import Forbidden, Unauthorized


def api_key(headers: Headers) -> str | None:
    """Returns the bearer key, or else the one in `x-api-key`, or None. Another scheme with no key is refused."""
    scheme, _, credentials = headers.get("authorization", "").strip().partition(" ")
    is_bearer = scheme.lower() == "bearer"
    key = (credentials.strip() if is_bearer else "") or headers.get("x-api-key", "").strip()
    if scheme and not is_bearer and not key:
        raise Unauthorized("Send the API key as `Authorization: Bearer KEY`.", code="invalid_api_key")
    return key or None


def is_loopback(host: str) -> bool:
    """Says whether a host is a loopback address, `localhost`, or a name under `localhost`."""
    if host == "127.0.0.1" or f".{host.lower().rstrip('.')}".endswith(".localhost"):
        return True
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class LocalOnlyMiddleware:
    """Refuses requests from foreign web pages, for a server that needs no key.

    Any page can post to a loopback port, which shows in `Origin`, or use DNS rebinding, which shows in `Host`.
    """

    def __init__(self, app: ASGIApp, origins: Collection[str]) -> None:
        self._app = app
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        name = self._find_foreign_header(headers)
        if name is None:
            await self._app(scope, receive, send)
            return
        message = (
            f"{name} {headers[name][:200]!r} is not this machine, and the server has no tenants. "
            "Start it with --allow-remote or --cors-origins, or configure tenants."
        )
        await error_response(Forbidden(message, code="remote_not_allowed"), client_errors(scope))(scope, receive, send)

    def _find_foreign_header(self, headers: Headers) -> str | None:
        """Returns the name of a header that points away from this machine and from the allowed origins, if any."""
        origin = headers.get("Origin")
        if origin is not None and not ("*" in self._origins or origin in self._origins or _is_local_url(origin)):
            return "Origin"
        host = headers.get("Host")
        if host is not None and not _is_local_url(f"//{host}"):
            return "Host"
        return None


def _is_local_url(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False
