"""Calls llama-server's HTTP API over its Unix socket, and turns its failures into preheat's errors."""

import http.client
import json
import socket
from collections.abc import AsyncGenerator, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx

from preheat.backends.llamacpp.http.bodies import AdapterScales, adapters_body, prefill_body
from preheat.backends.llamacpp.slot_file.staging import StagedFile
from preheat.errors import EngineLost, InvalidRequest, RequestError, Unavailable
from preheat.utils.sse import event_data, split_events

ENGINE_NAME = "llama-server"

# Threads start only as they are needed. There are so many that one tenant's long prompts do not queue up another's.
_MAX_BLOCKING_CALLS = 256


class NotText(Unavailable):
    """llama-server has given up on a reply, at the first bytes that cannot be UTF-8 or that break its format."""


class BlockingLlamaClient:
    """Makes the prompt codec's calls, which apply the template, tokenize and detokenize.

    A call has no time-out: on a frozen llama-server it ends only when the supervisor kills the process. Calls therefore
    belong on `executor`, where they cannot use up the threads that other models share.
    """

    def __init__(self, socket_path: Path) -> None:
        self.executor = ThreadPoolExecutor(_MAX_BLOCKING_CALLS, thread_name_prefix="llama-codec")
        self._socket_path = socket_path

    def call(self, path: str, body: Mapping[str, Any]) -> Any:
        """Posts JSON, and returns the parsed answer. Each call has its own connection, so threads share nothing."""
        payload = json.dumps(body, ensure_ascii=False, separators=(",", ":"), allow_nan=False).encode()
        with _detect_engine_loss(), closing(http.client.HTTPConnection("localhost")) as connection:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(str(self._socket_path))
            with suppress(ConnectionError):  # llama-server may refuse a body before reading it all, and still says why
                connection.request("POST", path, payload, {"content-type": "application/json"})
            with connection.getresponse() as response:
                content = response.read()
        if response.status != 200:
            raise _error_for_status(path, response.status, content)
        return json.loads(content.decode(errors="replace"))


class LlamaClient:
    """Makes the event loop's calls to llama-server. A call that fails raises a `RequestError`."""

    def __init__(self, socket_path: Path) -> None:
        # llama-server closes a connection after a few requests, and a new one costs little on a local socket.
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        self._transport = httpx.AsyncHTTPTransport(uds=str(socket_path), limits=limits, verify=False)
        self.blocking = BlockingLlamaClient(socket_path)

    async def call(self, path: str, body: object = None) -> Any:
        """Posts a JSON body, or with none sends a GET, and returns the parsed answer."""
        with _detect_engine_loss():
            response = await self._send(path, body)
            return json.loads((await response.aread()).decode(errors="replace"))

    async def stream(self, path: str, body: Mapping[str, Any]) -> AsyncGenerator[dict[str, Any], None]:
        """Posts a streaming request, and yields each server-sent event's JSON. Closing the generator hangs up."""
        with _detect_engine_loss():
            response = await self._send(path, {**body, "stream": True})
            try:
                async for event in split_events(response.aiter_raw()):
                    data = event_data(event)
                    if not data.startswith(b"{"):  # such as the closing `[DONE]`
                        continue
                    chunk = json.loads(data.decode(errors="replace"))
                    if "error" in chunk:
                        raise _error_from_body(chunk)
                    yield chunk
            finally:
                await response.aclose()

    async def vocabulary_size(self) -> int:
        models = await self.call("/v1/models")
        return int(models["data"][0]["meta"]["n_vocab"])

    async def erase(self, slot: int) -> None:
        await self.call(f"/slots/{slot}?action=erase", {})

    async def save(self, slot: int, file: StagedFile) -> float:
        """Writes a slot's state to the file. Returns the seconds that took, without the wait for other slots' work."""
        answer = await self.call(f"/slots/{slot}?action=save", {"filename": file.name})
        if not answer["n_written"]:  # some builds report a full disk only in this way
            raise Unavailable("llama-server could not write the slot's file.")
        return float(answer["timings"]["save_ms"]) / 1000

    async def restore(self, slot: int, file: StagedFile) -> float:
        """Reads the file into a slot, which must have been erased. Returns the seconds that took, as `save` does."""
        answer = await self.call(f"/slots/{slot}?action=restore", {"filename": file.name})
        return float(answer["timings"]["restore_ms"]) / 1000

    async def clear_checkpoints(self, slot: int, tokens: Sequence[int], adapter_scales: AdapterScales = ()) -> None:
        """Drops in-slot checkpoints, which can outlive an erase, by sending a tiny prompt that reuses nothing."""
        body = prefill_body(tokens[:2], slot) | adapters_body(adapter_scales)
        await self.call("/completion", body | {"cache_prompt": False})

    async def close(self) -> None:
        await self._transport.aclose()

    async def _send(self, path: str, body: object) -> httpx.Response:
        request = httpx.Request("GET" if body is None else "POST", f"http://localhost{path}", json=body)
        response = await self._transport.handle_async_request(request)
        if response.status_code != 200:
            raise _error_for_status(path, response.status_code, await response.aread())
        return response


def _error_for_status(path: str, status: int, content: bytes) -> RequestError:
    """Returns the error for an answer whose status is not 200."""
    try:
        return _error_from_body(json.loads(content))
    except ValueError:
        return Unavailable(f"llama-server answered {path} with {status}.")


def _error_from_body(body: Mapping[str, Any]) -> RequestError:
    """Classifies one of llama-server's errors. Most kinds can be told apart only by the words of their message."""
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


@contextmanager
def _detect_engine_loss() -> Iterator[None]:
    """Raises `EngineLost` in place of any error of the connection."""
    try:
        yield
    except (httpx.TransportError, http.client.HTTPException, OSError) as error:
        raise EngineLost(ENGINE_NAME) from error
