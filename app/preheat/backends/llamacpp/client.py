"""llama-server's HTTP API, over its socket."""

import json
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import httpx

from preheat.backends.llamacpp.staging import StagedFile
from preheat.backends.llamacpp.wire import prefill_body
from preheat.errors import InvalidRequest, RequestError, Unavailable
from preheat.utils.sse import event_data, split_events


class LlamaClient:
    def __init__(self, socket: Path) -> None:
        # It closes a connection after a few requests, and a new one costs little on a local socket.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._transport = httpx.AsyncHTTPTransport(uds=str(socket), limits=limits, verify=False)

    async def call(self, path: str, body: Mapping[str, Any] | None = None) -> Any:
        with _lost_connection():
            response = await self._send(path, body)
            return json.loads((await response.aread()).decode(errors="replace"))

    async def stream(self, path: str, body: Mapping[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        with _lost_connection():
            response = await self._send(path, {**body, "stream": True})
            try:
                async for event in split_events(response.aiter_raw()):
                    if (data := event_data(event)).startswith(b"{"):
                        chunk = json.loads(data.decode(errors="replace"))
                        if "error" in chunk:
                            raise _failure(chunk)
                        yield chunk
            finally:
                await response.aclose()

    async def erase(self, slot: int) -> None:
        await self.call(f"/slots/{slot}?action=erase", {})

    async def save(self, slot: int, file: StagedFile) -> float:
        """Returns the seconds that it took, without the wait for other slots' work."""
        answer = await self.call(f"/slots/{slot}?action=save", {"filename": file.name})
        if not answer["n_written"]:  # which is how some builds report a full disk
            raise Unavailable("llama-server could not write the slot's file.")
        return float(answer["timings"]["save_ms"]) / 1000

    async def restore(self, slot: int, file: StagedFile) -> float:
        """Returns the seconds that it took, as `save` does. The slot must be erased first."""
        answer = await self.call(f"/slots/{slot}?action=restore", {"filename": file.name})
        return float(answer["timings"]["restore_ms"]) / 1000

    async def clear_checkpoints(self, slot: int, tokens: Sequence[int]) -> None:
        """llama-server's in-slot checkpoints can outlive an erase. A tiny prompt that reuses nothing drops them."""
        await self.call("/completion", prefill_body(tokens[:2], slot) | {"cache_prompt": False})

    async def close(self) -> None:
        await self._transport.aclose()

    async def _send(self, path: str, body: Mapping[str, Any] | None) -> httpx.Response:
        request = httpx.Request("GET" if body is None else "POST", f"http://localhost{path}", json=body)
        response = await self._transport.handle_async_request(request)
        if response.status_code != 200:
            content = await response.aread()
            try:
                raise _failure(json.loads(content))
            except ValueError:
                raise Unavailable(f"llama-server answered {path} with {response.status_code}.") from None
        return response


def _failure(body: Mapping[str, Any]) -> RequestError:
    error = body.get("error") or {}
    message = f"llama-server: {error.get('message', 'unknown error')}"
    if error.get("type") == "exceed_context_size_error":
        return InvalidRequest(message, code="context_length_exceeded", param="messages")
    if "Failed to parse input" in message or "does not match the expected" in message:
        return NotText(message)
    if "JSON schema" in message or "parse grammar" in message:
        return InvalidRequest(message, code="invalid_schema")
    if "too large to process" in message:
        return InvalidRequest(message, code="context_length_exceeded")
    return InvalidRequest(message) if error.get("code") == 400 else Unavailable(message)


class NotText(Unavailable):
    """llama-server gives a reply up at the first bytes that cannot be UTF-8, or that break its format."""


class EngineLost(Unavailable):
    def __init__(self) -> None:
        super().__init__("llama-server has stopped, and is being restarted. Try again shortly.", code="engine_lost")


@contextmanager
def _lost_connection() -> Iterator[None]:
    try:
        yield
    except httpx.TransportError as error:
        raise EngineLost from error
