"""This module holds the connections to one server."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

import aiohttp  # it takes less time than httpx for each request, and its pool does not slow down as it grows

CONNECTION_ERRORS = (aiohttp.ClientError, TimeoutError)
KEEP_ALIVE_SECONDS = 4
"""A connection is reused only for this long, since servers commonly close an idle one after 5 seconds."""


class Connections:
    """Wraps an HTTP session, so that closing it also fails the requests that are in flight."""

    def __init__(self, make_session: Callable[[], aiohttp.ClientSession]) -> None:
        """The session is made at the first request, because aiohttp needs a running event loop."""
        self._make_session = make_session
        self._session: aiohttp.ClientSession | None = None
        self._open_responses: set[aiohttp.ClientResponse] = set()

    @property
    def session(self) -> aiohttp.ClientSession:
        if self._session is None:
            self._session = self._make_session()
        if self._session.closed:
            raise aiohttp.ClientConnectionError
        return self._session

    @asynccontextmanager
    async def reading(self, response: aiohttp.ClientResponse) -> AsyncIterator[None]:
        """Keeps track of a response while it is being read, and then releases it."""
        async with response:
            self._open_responses.add(response)
            try:
                yield
            finally:
                self._open_responses.remove(response)

    async def close(self) -> None:
        for response in self._open_responses:  # closing only the session would leave their readers waiting
            response.close()
        if self._session:
            await self._session.close()
