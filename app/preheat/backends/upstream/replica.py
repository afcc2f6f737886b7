"""One upstream server: its connections, its health and its load."""

import json
import logging
import ssl
import urllib.request
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cache, lru_cache

import httpx

from preheat.backends.upstream.kinds import TRAITS, Traits, detect_kind
from preheat.config import ModelSettings
from preheat.errors import StartupError

logger = logging.getLogger(__name__)

_CONNECT_SECONDS = _CHECK_SECONDS = 5
_SPARE_CONNECTIONS = 64


class Replica:
    def __init__(self, url: str, model: ModelSettings, timeout: float) -> None:
        try:
            self._url = httpx.URL(url)
        except httpx.InvalidURL as error:
            raise StartupError(f"An upstream's URL is not valid: {error}.") from error
        if self._url.scheme not in ("http", "https") or not self._url.host or self._url.userinfo:
            raise StartupError("An upstream's URL looks like http://host:port/v1, and its key goes in api_key.")
        self._path = self._url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self.name = str(self._url.copy_with(path=self._path, query=None))
        self.kind = model.upstream_kind or detect_kind(self._url.host, ())
        self.models: list[str] = []
        self.fault: str | None = "it has not been reached yet"
        self.in_flight = self.requests = self.failures = 0
        self._is_kind_known = model.upstream_kind is not None
        self._timeout = timeout
        self._headers = {"content-type": "application/json", "user-agent": "preheat"}
        if model.api_key:
            self._headers["authorization"] = f"Bearer {model.api_key.get_secret_value()}"
        direct = urllib.request.proxy_bypass(self._url.host)
        self._proxy = None if direct else urllib.request.getproxies().get(self._url.scheme)
        # A transport for each connection: httpx's pool looks through all of its own for every request.
        # Transports also keep no cookies, which would pass between tenants.
        self._spare: list[httpx.AsyncHTTPTransport] = []
        self._busy: set[httpx.AsyncHTTPTransport] = set()

    @property
    def traits(self) -> Traits:
        return TRAITS[self.kind]

    @property
    def can_be_salted(self) -> bool:
        """Until it has said what it is, a request would go without the salt that it may take."""
        return self._is_kind_known

    @asynccontextmanager
    async def request(
        self, method: str, route: str, body: bytes = b"", headers: Mapping[str, str] | None = None, timeout: float = 0
    ) -> AsyncIterator[httpx.Response]:
        limits = httpx.Timeout(timeout or self._timeout, connect=_CONNECT_SECONDS).as_dict()
        request = httpx.Request(
            method,
            _url_of(self._url, self._path, route),
            content=body,
            headers={**(headers or {}), **self._headers},
            extensions={"timeout": limits},
        )
        transport = self._spare.pop() if self._spare else httpx.AsyncHTTPTransport(_trust(), proxy=self._proxy)
        self._busy.add(transport)
        try:
            response = await transport.handle_async_request(request)
            try:
                yield response
            finally:
                await response.aclose()
        finally:
            self._busy.remove(transport)
            if len(self._spare) < _SPARE_CONNECTIONS:
                self._spare.append(transport)
            else:
                await transport.aclose()

    async def check(self) -> None:
        try:
            async with self.request("GET", "models", timeout=_CHECK_SECONDS) as response:
                content = await response.aread()
        except httpx.HTTPError as error:
            return self.set_fault(describe(error))
        if response.status_code in (401, 403):
            return self.set_fault("it refuses preheat's key; set api_key")
        if response.status_code >= 500:
            return self.set_fault(f"it answers {response.status_code}")
        try:
            cards = [card for card in json.loads(content)["data"] if isinstance(card["id"], str)]
        except (ValueError, LookupError, TypeError):  # not every server lists its models
            cards = []
        self.models = [card["id"] for card in cards] or self.models
        if not self._is_kind_known and response.status_code != 429:
            self.kind = detect_kind(self._url.host, [card.get("owned_by") for card in cards])
            self._is_kind_known = True
        return self.set_fault(None)

    def set_fault(self, fault: str | None) -> None:
        if fault != self.fault and fault:
            logger.warning("%s is down: %s", self.name, fault)
        elif fault != self.fault and self.failures:
            logger.info("%s is up", self.name)
        self.failures += fault is not None
        self.fault = fault

    async def close(self) -> None:
        """Requests in flight fail."""
        for transport in [*self._spare, *self._busy]:
            await transport.aclose()


def describe(error: httpx.HTTPError) -> str:
    if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
        return "its certificate is not trusted" if "CERTIFICATE" in str(error) else "it cannot be reached"
    return "it timed out" if isinstance(error, httpx.TimeoutException) else "its connection broke"


@lru_cache(maxsize=256)
def _url_of(base: httpx.URL, prefix: str, route: str) -> httpx.URL:
    path, _, query = route.partition("?")
    return base.copy_with(path=f"{prefix}/{path}", query=b"&".join(filter(None, [base.query, query.encode()])) or None)


@cache
def _trust() -> ssl.SSLContext:
    return httpx.create_ssl_context()
