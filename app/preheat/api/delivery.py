"""Sends an answer as one body or as server-sent events, and stops the work if the client hangs up."""

import asyncio
import json
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable

from fastapi.responses import Response
from starlette.types import Receive, Scope, Send

from preheat.api.access_log import stats_of
from preheat.api.errors import ErrorFormat, error_code, fail_request
from preheat.api.translator import Json
from preheat.errors import RequestError, Unavailable
from preheat.utils.safe_json import dump_large_json

KEEP_ALIVE_SECONDS = 3.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
]
_encode_json = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode  # `dumps` makes one in each call


class EventStream:
    """Writes server-sent events, and a keep-alive whenever there has been none for a while.

    The 200 waits for the first event or keep-alive, so that an early error gets its own status.
    """

    def __init__(self, send: Send, keep_alive_events: Callable[[], Awaitable[list[Json]]]) -> None:
        """A keep-alive is what `keep_alive_events` returns, or a comment if that is nothing."""
        self.has_started = False
        self._send = send
        self._keep_alive_events = keep_alive_events
        self._is_silent = True
        self._keep_alive = asyncio.create_task(self._send_keep_alives())

    async def write(self, content: bytes, *, is_last: bool = False) -> None:
        self._is_silent = False
        if not self.has_started:
            self.has_started = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await self._send({"type": "http.response.body", "body": content, "more_body": not is_last})

    def stop_keep_alives(self) -> None:
        self._keep_alive.cancel()

    async def _send_keep_alives(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._is_silent:
                await self.write(encode_events(await self._keep_alive_events()) or b": keep-alive\n\n")
            self._is_silent = True


class Answer(ABC):
    """Produces the answer to one request. No work starts until `whole` or `stream` is called."""

    errors: ErrorFormat

    @abstractmethod
    async def whole(self) -> Response:
        """Returns the answer as one response."""

    @abstractmethod
    async def stream(self, stream: EventStream) -> bytes | Response:
        """Writes the answer's events, and returns the bytes that close the stream.

        While the stream has not started, it may instead stop the keep-alives and return a response of its own.
        """

    async def keep_alive(self) -> list[Json]:
        """Returns the events that fill a silence, for an API whose clients pay no heed to a comment."""
        return []

    def error_events(self, error: RequestError) -> list[Json]:
        """Returns the events that close a stream which failed after its 200 was sent."""
        return [self.errors.stream_event(error)]


class Delivery(Response):
    """The ASGI response that runs an `Answer`, and cancels it as soon as the client hangs up."""

    def __init__(self, answer: Answer, *, is_streamed: bool) -> None:
        super().__init__()
        self._answer = answer
        self._is_streamed = is_streamed
        self._events: EventStream | None = None
        self._is_sending_whole = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def deliver() -> None:
            await self._deliver(scope, receive, send)
            watcher.cancel()

        async def watch_for_hang_up() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            delivery.cancel()

        try:
            async with asyncio.TaskGroup() as tasks:
                delivery = tasks.create_task(deliver())
                watcher = tasks.create_task(watch_for_hang_up())
        except asyncio.CancelledError:  # uvicorn does that to a request whose engine has not let go after the drain
            error = Unavailable("The server is shutting down.")
            if self._events and self._events.has_started:
                await self._events.write(self._error_ending(scope, error), is_last=True)
            elif not self._is_sending_whole:
                await fail_request(scope, error, self._answer.errors)(scope, receive, send)

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        response: Response | None
        try:
            if self._is_streamed:
                response = await self._stream(scope, send)
            else:
                response = await self._answer.whole()
        except RequestError as error:
            response = fail_request(scope, error, self._answer.errors)
        if response is not None:
            self._is_sending_whole = True
            await response(scope, receive, send)

    async def _stream(self, scope: Scope, send: Send) -> Response | None:
        """Sends the stream, or returns the response that replaces it. It raises only while nothing has been sent."""
        stream = self._events = EventStream(send, self._answer.keep_alive)
        try:
            ending = await self._answer.stream(stream)
        except RequestError as error:
            if not stream.has_started:
                raise
            ending = self._error_ending(scope, error)
        finally:
            stream.stop_keep_alives()
        if isinstance(ending, Response):
            return ending
        await stream.write(ending, is_last=True)
        return None

    def _error_ending(self, scope: Scope, error: RequestError) -> bytes:
        """Notes the error for the request's log line, and returns the events that close the stream with it."""
        stats_of(scope).error = error_code(error)
        return encode_events(self._answer.error_events(error))


def long_json(payload: object) -> Response:
    """Makes a JSON response, in a way that lets the event loop run meanwhile if it is called in a thread."""
    return Response(dump_large_json(payload, ensure_ascii=False, allow_nan=False), media_type="application/json")


def encode_events(payloads: list[Json], *, is_long: bool = False) -> bytes:
    """Writes each payload as a server-sent event, which is named if the payload has a type."""
    events = []
    for payload in payloads:
        name = f"event: {payload['type']}\n" if "type" in payload else ""
        # The JSON is ASCII only, because some clients split lines at U+2028 and the like.
        content = dump_large_json(payload) if is_long else _encode_json(payload).encode()
        events.append(b"%sdata: %s\n\n" % (name.encode(), content))
    return b"".join(events)
