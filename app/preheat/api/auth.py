"""Reads a request's key, and keeps strangers away from a server that has no tenants."""

import ipaddress
from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from preheat.api.errors import error_response
from preheat.errors import Forbidden, Unauthorized


def api_key(headers: Headers) -> str | None:
    scheme, _, key = headers.get("authorization", "").strip().partition(" ")
    if scheme and scheme.lower() != "bearer":
        raise Unauthorized("Send the API key as `Authorization: Bearer KEY`.", code="invalid_api_key")
    return key.strip() or None


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return f".{host.lower().rstrip('.')}".endswith(".localhost")


class LocalOnly:
    """Any web page can post to a loopback port, or rebind its own name to it. These headers give it away."""

    def __init__(self, app: ASGIApp, origins: Collection[str]) -> None:
        self._app = app
        self._origins = origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        headers = Headers(scope=scope)
        for name, prefix in (("Host", "//"), ("Origin", "")):
            is_allowed = name == "Origin" and ("*" in self._origins or headers.get(name) in self._origins)
            if name in headers and not is_allowed and not _is_local_url(prefix + headers[name]):
                message = (
                    f"{name} {headers[name][:200]!r} is not this machine, and the server has no tenants. "
                    "Start it with --allow-remote or --cors-origins, or configure tenants."
                )
                app = error_response(Forbidden(message, code="remote_not_allowed"))
        await app(scope, receive, send)


def _is_local_url(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False
