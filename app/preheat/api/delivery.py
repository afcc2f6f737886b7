"""Sends an answer as one body or as server-sent events, and stops the work if the client hangs up."""

import asyncio
import json
from abc import abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import islice

from fastapi.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from preheat.api.errors import error_code, error_response
from preheat.api.observe import meter_of
from preheat.api.wire.pooling import PoolingTranslator
from preheat.api.wire.translator import Json, Translator
from preheat.errors import BadGateway, RequestError
from preheat.events import ChatEvent, Event, Pooled, RelayedBody, RelayedEvent, TextDelta, UpstreamUsage

KEEP_ALIVE_SECONDS = 3.0
_BRIEF_ANSWER = 4096  # events and logprobs, which the event loop can turn into JSON in a few milliseconds
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
]


class _Answer(Response):
    def __init__(self, events: AsyncGenerator[Event, None], translator: Translator) -> None:
        super().__init__()
        self._events = events
        self._translator = translator

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def deliver() -> None:
            try:
                async with aclosing(self._events):
                    await self._deliver(scope, receive, send)
            except RequestError as error:
                meter_of(scope).error = error_code(error)
                await error_response(error)(scope, receive, send)
            hang_up.cancel()

        async def watch() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            delivery.cancel()

        async with asyncio.TaskGroup() as tasks:
            delivery, hang_up = tasks.create_task(deliver()), tasks.create_task(watch())

    @abstractmethod
    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Raises a `RequestError` only while nothing has been sent."""


class WholeAnswer(_Answer):
    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        events = [event async for event in self._events]
        match [event for event in events if not isinstance(event, UpstreamUsage)]:
            case [RelayedBody(status, headers, content)]:
                response = Response(content, status, headers)
            case [Pooled() as pooled]:
                translator = self._translator
                assert isinstance(translator, PoolingTranslator)
                response = await asyncio.to_thread(lambda: _long_json(translator.pooled(pooled)))
            case [RelayedEvent(), *_]:
                raise BadGateway("The upstream streamed an answer that was not asked for as a stream.")
            case _:
                response = await self._response([event for event in events if isinstance(event, ChatEvent)])
        await response(scope, receive, send)

    async def _response(self, events: Sequence[ChatEvent]) -> Response:
        translator = self._translator
        logprobs = (entry for event in events if isinstance(event, TextDelta) for entry in event.logprobs)
        if len(events) + sum(len(entry.top) for entry in islice(logprobs, _BRIEF_ANSWER)) < _BRIEF_ANSWER:
            whole = translator.whole(events)
            return PlainTextResponse(whole) if isinstance(whole, str) else JSONResponse(whole)
        if translator.needs_event_loop:
            return await asyncio.to_thread(_long_json, translator.whole(events))
        return await asyncio.to_thread(lambda: _long_json(translator.whole(events)))


def _long_json(payload: object) -> Response:
    """Unlike `json.dumps`, this lets the event loop have the interpreter meanwhile."""
    pieces = json.JSONEncoder(ensure_ascii=False, allow_nan=False, separators=(",", ":")).iterencode(payload)
    return Response("".join(pieces), media_type="application/json")


class StreamedAnswer(_Answer):
    """The 200 waits for the first event or keep-alive, so that an early error gets its own status."""

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = _Stream(send)
        ticker = asyncio.create_task(stream.keep_alive())
        ending = b""  # an upstream sends its own
        try:
            async for event in self._events:
                if isinstance(event, RelayedEvent):
                    await stream.write(event.content)
                elif isinstance(event, RelayedBody) and not stream.started:
                    ticker.cancel()
                    return await Response(event.content, event.status, event.headers)(scope, receive, send)
                elif isinstance(event, RelayedBody):
                    raise BadGateway(
                        f"The upstream answered {event.status}: {event.content[:2000].decode(errors='replace')}"
                    )
                elif not isinstance(event, UpstreamUsage | Pooled):
                    await stream.write(b"".join(map(_data, self._translator.chunks(event))))
                    ending = self._translator.ending
        except RequestError as error:
            if not stream.started:
                raise
            meter_of(scope).error = error_code(error)
            ending = b"".join(map(_data, self._translator.failure(error)))
        finally:
            ticker.cancel()
        return await stream.write(ending, more=False)


class _Stream:
    def __init__(self, send: Send) -> None:
        self.started = False
        self._send = send
        self._silent = True

    async def write(self, content: bytes, *, more: bool = True) -> None:
        self._silent = False
        if not self.started:
            self.started = True
            await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await self._send({"type": "http.response.body", "body": content, "more_body": more})

    async def keep_alive(self) -> None:
        while True:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            if self._silent:
                await self.write(b": keep-alive\n\n")
            self._silent = True


def _data(payload: Json) -> bytes:
    name = f"event: {payload['type']}\n" if "type" in payload else ""
    # ASCII only: some clients split lines at U+2028 and its kin.
    return f"{name}data: {json.dumps(payload, separators=(',', ':'))}\n\n".encode()
