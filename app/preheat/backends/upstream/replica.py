"""One upstream server: its connections, its health and its load."""

import asyncio
import json
import logging
import urllib.request
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from urllib.parse import urlencode

import aiohttp  # it takes less time than httpx for each request, and its pool does not slow down as it grows
from yarl import URL

from preheat.backends.upstream.kinds import TRAITS, Traits, detect_kind
from preheat.config import ModelSettings
from preheat.errors import StartupError

logger = logging.getLogger(__name__)

CONNECTION_ERRORS = (aiohttp.ClientError, TimeoutError)
_CONNECT_SECONDS = _CHECK_SECONDS = 5
_KEEP_ALIVE_SECONDS = 4  # servers commonly close an idle connection after 5


class Replica:
    def __init__(self, url: str, model: ModelSettings, timeout: float) -> None:
        try:
            given = URL(url)
        except ValueError as error:
            raise StartupError(f"An upstream's URL is not valid: {error}.") from error
        if given.scheme not in ("http", "https") or not given.host or given.user or given.password:
            raise StartupError("An upstream's URL looks like http://host:port/v1, and its key goes in api_key.")
        self._base = given.with_path(given.path.rstrip("/").removesuffix("/chat/completions") or "/v1")
        self._query = given.raw_query_string
        self._host = given.host
        self.name = str(self._base)
        self.kind = model.upstream_kind or detect_kind(given.host, ())
        self.can_be_salted = model.upstream_kind is not None
        """Until it has said what it is, a request would go without the salt that it may take."""
        self._is_kind_known = self.can_be_salted
        self.has_answered = False
        """Whether a relayed request has succeeded since it was last down."""
        self.models: list[str] = []
        self.fault: str | None = "it has not been reached yet"
        self.in_flight = self.requests = self.failures = 0
        self._timeout = timeout
        self._headers = {"content-type": "application/json", "user-agent": "preheat"}
        if model.api_key:
            self._headers["authorization"] = f"Bearer {model.api_key.get_secret_value()}"
        self._proxy = None if urllib.request.proxy_bypass(given.host) else urllib.request.getproxies().get(given.scheme)
        self._session: aiohttp.ClientSession | None = None
        self._reading: set[aiohttp.ClientResponse] = set()

    @property
    def traits(self) -> Traits:
        return TRAITS[self.kind]

    @property
    def may_be_starting(self) -> bool:
        """A server that has listed no models, and has answered nothing either, may say what it is at any moment."""
        return not (self._is_kind_known or self.has_answered)

    @asynccontextmanager
    async def request(
        self, method: str, route: str, body: bytes = b"", headers: Mapping[str, str] | None = None, timeout: float = 0
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A route with a leading slash is beside /v1, not under it."""
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEP_ALIVE_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),  # cookies would pass between tenants
            headers=self._headers,
            proxy=self._proxy,
        )
        if self._session.closed:
            raise aiohttp.ClientConnectionError
        path, _, query = route.partition("?")
        url = self._base.parent / path[1:] if path.startswith("/") else self._base / path
        seconds = timeout or self._timeout
        async with asyncio.timeout(_CONNECT_SECONDS + seconds):  # aiohttp's own limit starts once the body is sent
            response = await self._session.request(
                method,
                url.with_query("&".join(filter(None, [self._query, query]))),
                data=body or None,
                headers=headers,
                allow_redirects=False,
                timeout=aiohttp.ClientTimeout(sock_connect=_CONNECT_SECONDS, sock_read=seconds),
            )
        async with response:
            self._reading.add(response)
            try:
                yield response
            finally:
                self._reading.remove(response)

    async def check(self) -> None:
        try:
            async with self.request("GET", "models", timeout=_CHECK_SECONDS) as response:
                content = await response.read()
        except CONNECTION_ERRORS as error:
            return self.set_fault(describe(error))
        if response.status in (401, 403):
            return self.set_fault("it refuses preheat's key; set api_key")
        if response.status >= 500:
            return self.set_fault(f"it answers {response.status}")
        try:
            cards = [card for card in json.loads(content)["data"] if isinstance(card["id"], str)]
        except (ValueError, LookupError, TypeError):  # not every server lists its models
            cards = []
        self.models = [card["id"] for card in cards] or self.models
        if not self._is_kind_known and response.status != 429:
            self.kind = detect_kind(self._host, [card.get("owned_by") for card in cards])
            self.can_be_salted = True
            self._is_kind_known = bool(cards)  # a server that is still starting may list nothing yet
        return self.set_fault(None)

    async def purge(self, tenant: str, authorization: str) -> str | None:
        """Returns why it failed. It names the tenant, since a key that is an admin's there would purge all."""
        route = f"/cache?{urlencode({'tenant': tenant})}"
        try:
            async with self.request("DELETE", route, headers={"authorization": authorization}) as response:
                return None if response.ok else f"it answers {response.status}"
        except CONNECTION_ERRORS as error:
            return describe(error)

    def set_fault(self, fault: str | None) -> None:
        if fault != self.fault and fault:
            logger.warning("%s is down: %s", self.name, fault)
        elif fault != self.fault and self.failures:
            logger.info("%s is up", self.name)
        self.failures += fault is not None
        self.has_answered &= fault is None
        self.fault = fault

    async def close(self) -> None:
        """Requests in flight fail."""
        for response in self._reading:  # closing the session alone would leave their readers waiting
            response.close()
        if self._session:
            await self._session.close()


def describe(error: Exception) -> str:
    if isinstance(error, aiohttp.ClientConnectorCertificateError):
        return "its certificate is not trusted"
    if isinstance(error, aiohttp.ClientConnectorError | aiohttp.ConnectionTimeoutError):
        return "it cannot be reached"
    return "it timed out" if isinstance(error, TimeoutError) else "its connection broke"
