"""Sends an answer as one body or as server-sent events, and stops the work if the client hangs up."""

import asyncio
import json
from abc import abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing

from fastapi.responses import JSONResponse, PlainTextResponse, Response
from starlette.types import Receive, Scope, Send

from preheat.api.access_log import stats_of
from preheat.api.errors import error_code, error_response
from preheat.api.openai.pooling import PoolingTranslator
from preheat.api.translator import Json, Translator
from preheat.errors import BadGateway, RequestError
from preheat.events import (
    ChatEvent,
    ChoiceEnded,
    Event,
    Finished,
    Pooled,
    RelayedBody,
    RelayedEvent,
    TextDelta,
    UpstreamUsage,
)
from preheat.utils.safe_json import dump_large_json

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
                stats_of(scope).error = error_code(error)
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
                response = await asyncio.to_thread(lambda: long_json(translator.pooled(pooled)))
            case [RelayedEvent(), *_]:
                raise BadGateway("The upstream streamed an answer that was not asked for as a stream.")
            case _:
                response = await self._response([event for event in events if isinstance(event, ChatEvent)])
        await response(scope, receive, send)

    async def _response(self, events: Sequence[ChatEvent]) -> Response:
        translator = self._translator
        response: Response
        if len(events) < _BRIEF_ANSWER and sum(map(_weight, events)) < _BRIEF_ANSWER:
            whole = translator.whole(events)
            response = PlainTextResponse(whole) if isinstance(whole, str) else JSONResponse(whole)
        else:
            response = await asyncio.to_thread(lambda: long_json(translator.whole(events)))
        translator.commit()
        return response


def long_json(payload: object) -> Response:
    """Makes a JSON response, in a way that lets the event loop run meanwhile if it is called in a thread."""
    return Response(dump_large_json(payload, ensure_ascii=False, allow_nan=False), media_type="application/json")


def _weight(event: ChatEvent) -> int:
    """Counts an event and its alternative tokens, since the time to write an answer grows with both."""
    return 1 + (sum(len(entry.top) for entry in event.logprobs) if isinstance(event, TextDelta) else 0)


class StreamedAnswer(_Answer):
    """The 200 waits for the first event or keep-alive, so that an early error gets its own status."""

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        stream = _Stream(send)
        ticker = asyncio.create_task(stream.keep_alive())
        ending = b""  # an upstream sends its own
        weight = 0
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
                    weight += _weight(event)
                    await stream.write(await self._translated(event, weight))
                    ending = self._translator.ending
        except RequestError as error:
            if not stream.started:
                raise
            stats_of(scope).error = error_code(error)
            ending = b"".join(map(_data, self._translator.failure(error)))
        finally:
            ticker.cancel()
        return await stream.write(ending, more=False)

    async def _translated(self, event: ChatEvent, weight_so_far: int) -> bytes:
        """The last events of a stream may repeat the whole answer, so those of a long one are made in a thread."""
        translator = self._translator
        if isinstance(event, ChoiceEnded | Finished) and weight_so_far >= _BRIEF_ANSWER:
            chunks = await asyncio.to_thread(lambda: [_data(each, is_long=True) for each in translator.chunks(event)])
        else:
            chunks = [_data(each) for each in translator.chunks(event)]
        if isinstance(event, Finished):
            translator.commit()
        return b"".join(chunks)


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


def _data(payload: Json, *, is_long: bool = False) -> bytes:
    name = f"event: {payload['type']}\n" if "type" in payload else ""
    # ASCII only: some clients split lines at U+2028 and its kin.
    content = dump_large_json(payload) if is_long else json.dumps(payload, separators=(",", ":")).encode()
    return b"%sdata: %s\n\n" % (name.encode(), content)
