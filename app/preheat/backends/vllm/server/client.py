"""Calls vLLM's HTTP API over its Unix socket, and turns its failures into preheat's errors."""

import json
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

import aiohttp

from preheat.backends.relaying.connections import CONNECTION_ERRORS, KEEP_ALIVE_SECONDS, Connections
from preheat.backends.relaying.requests import dump_body
from preheat.backends.vllm.chunks import Ticket
from preheat.errors import EngineLost, InvalidRequest, RequestError, Unavailable

ENGINE_NAME = "vLLM"

_QUOTED_CHARACTERS = 2000


class VllmClient:
    """A call has no time-out: on a frozen vLLM it ends when the supervisor kills the process."""

    def __init__(self, socket_path: Path) -> None:
        self._socket_path = socket_path
        self._connections = Connections(self._make_session)

    @asynccontextmanager
    async def send(
        self, path: str, body: bytes | None, headers: Mapping[str, str] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Posts a body, or with none sends a GET, and yields the response as soon as its headers have come."""
        method = "GET" if body is None else "POST"
        try:
            response = await self._connections.session.request(method, path, data=body, headers=headers)
            async with self._connections.reading(response):
                yield response
        except CONNECTION_ERRORS as error:
            raise EngineLost(ENGINE_NAME) from error

    async def call(self, path: str, fields: Mapping[str, Any] | None = None, *, is_large: bool = False) -> Any:
        """Returns the parsed answer, which is None if it has no body. Any status but 200 raises a `RequestError`."""
        async with self.send(path, None if fields is None else dump_body(fields, is_large=is_large)) as response:
            content = await response.read()
        if response.status != 200:
            raise _error_for(response.status, content)
        return json.loads(content) if content else None

    async def tokenize(self, fields: Mapping[str, Any], *, is_large: bool = False) -> list[int]:
        """Returns the tokens that vLLM makes of a prompt, which may be longer than the model's context."""
        return list((await self.call("/tokenize", fields, is_large=is_large))["tokens"])

    async def prefill(self, tokens: Sequence[int], ticket: Ticket) -> None:
        """Has vLLM compute a prompt under a ticket."""
        await self.call("/v1/completions", {"prompt": list(tokens), "max_tokens": 1} | ticket_fields(ticket))

    async def close(self) -> None:
        """Closes the connections, which fails the requests that are in flight."""
        await self._connections.close()

    def _make_session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            "http://localhost",
            connector=aiohttp.UnixConnector(str(self._socket_path), limit=0, keepalive_timeout=KEEP_ALIVE_SECONDS),
            headers={"content-type": "application/json"},
            timeout=aiohttp.ClientTimeout(),
        )


def ticket_fields(ticket: Ticket) -> dict[str, Any]:
    """Returns the fields that keep a request within its namespace: in vLLM's own caches, and in preheat's tiers."""
    return {"cache_salt": ticket.cache_salt, "kv_transfer_params": ticket.transfer_params}


def _error_for(status: int, content: bytes) -> RequestError:
    try:
        message = str(json.loads(content)["error"]["message"])
    except (ValueError, LookupError, TypeError):
        message = f"it answered {status}"
    message = f"{ENGINE_NAME}: {message[:_QUOTED_CHARACTERS]}"
    return InvalidRequest(message) if status < 500 else Unavailable(message)
