"""This module represents one upstream server, with its connections, its health and its load."""

import asyncio
import json
import logging
import urllib.request
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import urlencode

import aiohttp
from yarl import URL

from preheat.backends.relaying.connections import CONNECTION_ERRORS, KEEP_ALIVE_SECONDS, Connections
from preheat.backends.upstream.kinds import TRAITS, Traits, detect_kind
from preheat.config import ModelSettings
from preheat.errors import StartupError
from preheat.utils.urls import has_broken_password

logger = logging.getLogger(__name__)

_CONNECT_TIMEOUT_SECONDS = 5
_HEALTH_CHECK_TIMEOUT_SECONDS = 5
_URL_ADVICE = "An upstream's URL looks like http://host:port/v1, with no password, and its key goes in api_key."


class Replica:
    """A replica is one server of a pool. Unless its kind is configured, that is learned from its list of models."""

    def __init__(self, url: str, model: ModelSettings, timeout: float) -> None:
        try:
            parsed = URL(url)
        except ValueError as error:
            if "@" in url:  # the error may quote a password
                raise StartupError(_URL_ADVICE) from None
            raise StartupError(f"An upstream's URL is not valid: {error}.") from error
        has_credentials = parsed.user or parsed.password or has_broken_password(url)
        if parsed.scheme not in ("http", "https") or not parsed.host or has_credentials:
            raise StartupError(_URL_ADVICE)
        self._base_url = parsed.with_path(parsed.path.rstrip("/").removesuffix("/chat/completions") or "/v1")
        self._base_query = parsed.raw_query_string
        self._host = parsed.host
        self.name = str(self._base_url)

        self.kind = model.upstream_kind or detect_kind(parsed.host, ())
        self._is_kind_final = model.upstream_kind is not None
        self.can_be_salted = model.upstream_kind is not None
        """This is False until the server has been asked its kind. Until then, a request might go without its salt."""
        self.has_answered = False
        """This is True if a relayed request has succeeded since the server was last down."""
        self.models: list[str] = []
        self.fault: str | None = "it has not been reached yet"
        """This says why the server is down, or is None while it is up."""
        self.in_flight = 0
        self.requests = 0
        self.failures = 0

        self._timeout = timeout
        self._headers = {"content-type": "application/json", "user-agent": "preheat"}
        if model.api_key:
            self._headers["authorization"] = f"Bearer {model.api_key.get_secret_value()}"
        self._proxy: str | None = None
        if not urllib.request.proxy_bypass(parsed.host):
            self._proxy = urllib.request.getproxies().get(parsed.scheme)
        self._connections = Connections(self._make_session)

    @property
    def traits(self) -> Traits:
        return TRAITS[self.kind]

    @property
    def may_be_starting(self) -> bool:
        """Says whether the server has neither listed models nor answered a request, and so may yet reveal its kind."""
        return not (self._is_kind_final or self.has_answered)

    @property
    def details(self) -> Mapping[str, object]:
        """Gives the replica's entry in /cache/stats."""
        return {
            "kind": self.kind,
            "fault": self.fault,
            "in_flight": self.in_flight,
            "requests": self.requests,
            "failures": self.failures,
        }

    @asynccontextmanager
    async def request(
        self,
        method: str,
        route: str,
        body: bytes = b"",
        headers: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Sends a request, and yields the response as soon as its headers have come.

        A route such as "models" lies under /v1. One with a leading slash, such as "/cache", lies beside /v1.
        `timeout` is the longest silence to wait through, in seconds. It defaults to the configured one.
        """
        session = self._connections.session
        url = self._url_of(route)
        timeout = timeout or self._timeout
        # aiohttp's read timeout starts only once the body is sent, and a server may never read the body.
        async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS + timeout):
            response = await session.request(
                method,
                url,
                data=body or None,
                headers=headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_SECONDS, sock_read=timeout),
            )
        async with self._connections.reading(response):
            yield response

    async def check_health(self) -> None:
        """Asks for the server's list of models, and updates `fault`, `models` and `kind` from the answer."""
        try:
            async with self.request("GET", "models", timeout=_HEALTH_CHECK_TIMEOUT_SECONDS) as response:
                content = await response.read()
        except CONNECTION_ERRORS as error:
            self.set_fault(describe_connection_error(error))
            return
        if response.status in (401, 403):
            self.set_fault("it refuses preheat's key; set api_key")
            return
        if response.status >= 500:
            self.set_fault(f"it answers {response.status}")
            return

        model_cards = _parse_model_cards(content)
        if model_cards:
            self.models = [card["id"] for card in model_cards]
        if not self._is_kind_final and response.status != 429:
            self.kind = detect_kind(self._host, [card.get("owned_by") for card in model_cards])
            self.can_be_salted = True
            self._is_kind_final = bool(model_cards)  # a server that is still starting may list nothing yet
        self.set_fault(None)

    async def purge(self, tenant: str, authorization: str) -> str | None:
        """Asks a preheat replica to purge a tenant. Returns why that failed, or None if it succeeded."""
        # The tenant is named because the key may be an admin's there, and would then purge every tenant.
        route = f"/cache?{urlencode({'tenant': tenant})}"
        try:
            async with self.request("DELETE", route, headers={"authorization": authorization}) as response:
                return None if response.ok else f"it answers {response.status}"
        except CONNECTION_ERRORS as error:
            return describe_connection_error(error)

    def set_fault(self, fault: str | None) -> None:
        """Marks the server as down for this reason, or as up if `fault` is None. Only a change is logged."""
        if fault != self.fault:
            if fault:
                logger.warning("%s is down: %s", self.name, fault)
            elif self.failures:
                logger.info("%s is up", self.name)
        if fault is not None:
            self.failures += 1
            self.has_answered = False
        self.fault = fault

    async def close(self) -> None:
        """Closes the connections, which fails the requests that are in flight."""
        await self._connections.close()

    def _make_session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),  # cookies would pass between tenants
            headers=self._headers,
            proxy=self._proxy,
        )

    def _url_of(self, route: str) -> URL:
        """Returns the route's full URL, with the configured URL's query string before the route's own."""
        path, _, query = route.partition("?")
        url = self._base_url.parent / path[1:] if path.startswith("/") else self._base_url / path
        return url.with_query("&".join(filter(None, [self._base_query, query])))


def describe_connection_error(error: Exception) -> str:
    """Returns what went wrong as a clause about the replica, which fits into log lines and error messages."""
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted"
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        return "it cannot be reached"
    if isinstance(error, TimeoutError):
        return "it timed out"
    return "its connection broke"


def _parse_model_cards(content: bytes) -> list[dict[str, Any]]:
    """Returns the entries of an answer from /v1/models. Not every server lists its models, so there may be none."""
    try:
        return [card for card in json.loads(content)["data"] if isinstance(card["id"], str)]
    except (ValueError, LookupError, TypeError):
        return []
