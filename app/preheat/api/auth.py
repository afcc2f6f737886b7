"""Reads a request's key, and keeps strangers away from a server that has no tenants."""

import ipaddress
import re
import shlex
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from preheat.api.errors import client_errors, error_response
from preheat.errors import Forbidden, Unauthorized

_PLAIN_ORIGIN = re.compile(r"file://|[a-z][a-z\d+.-]{0,40}://([\w.-]{1,253}|\[[\da-f:]+\])(:\d+)?", re.ASCII)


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

    def __init__(self, app: ASGIApp, allowed_origins: re.Pattern[str]) -> None:
        self._app = app
        self._allowed_origins = allowed_origins

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        problems = self._problems(Headers(scope=scope))
        if not problems:
            await self._app(scope, receive, send)
            return
        error = Forbidden(" ".join(problems), code="remote_not_allowed")
        await error_response(error, client_errors(scope))(scope, receive, send)

    def _problems(self, headers: Headers) -> list[str]:
        """Returns a complaint about each header that is foreign, with the option that would admit it."""
        problems = []
        host = headers.get("Host")
        if host is not None and not _is_local_url(f"//{host}"):
            problems.append(
                f"Host {host[:200]!r} is not this machine, and the server has no tenants. Configure tenants, or "
                "start it with `--allow-remote`, which admits anyone who can reach it."
            )
        origin = headers.get("Origin")
        if origin is not None and not (self._allowed_origins.fullmatch(origin) or _is_local_url(origin)):
            problems.append(f"Origin {origin[:200]!r} is not this machine. {_advice_for_origin(origin)}")
        return problems


def _advice_for_origin(origin: str) -> str:
    if _PLAIN_ORIGIN.fullmatch(origin):
        return f"To admit that web page, start the server with `--cors-origins {shlex.quote(origin)}`."
    return "Such a page has no name to list, so only `--cors-origins '*'` admits it, along with every other."


def _is_local_url(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False
