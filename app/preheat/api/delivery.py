"""Sends an answer as one body or as server-sent events, and stops the work if the client hangs up."""

import asyncio
import json
from abc import abstractmethod
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, Protocol

from fastapi.responses import JSONResponse, Response
from starlette.types import Receive, Scope, Send

from preheat.api.errors import error_body, error_response
from preheat.chat import Event
from preheat.errors import RequestError

KEEP_ALIVE_SECONDS = 3.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx holds events back
]


class Writer(Protocol):
    def whole(self, events: list[Event]) -> dict[str, Any]: ...

    def chunks(self, event: Event) -> list[dict[str, Any]]: ...


class _Answer(Response):
    def __init__(self, events: AsyncGenerator[Event, None], writer: Writer) -> None:
        super().__init__()
        self._events = events
        self._writer = writer

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def deliver() -> None:
            try:
                async with aclosing(self._events):
                    await self._deliver(scope, receive, send)
            except RequestError as error:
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
        await JSONResponse(self._writer.whole(events))(scope, receive, send)


class StreamedAnswer(_Answer):
    """The 200 waits for the first event or keep-alive, so that an early error gets its own status."""

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, idle = False, True

        async def write(text: str, *, more: bool = True) -> None:
            nonlocal started
            if not started:
                started = True
                await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})

        async def keep_alive() -> None:
            nonlocal idle
            while True:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                if idle:
                    await write(": keep-alive\n\n")
                idle = True

        ticker = asyncio.create_task(keep_alive())
        try:
            async for event in self._events:
                idle = False
                await write("".join(map(_data, self._writer.chunks(event))))
            ending = "data: [DONE]\n\n"
        except RequestError as error:
            if not started:
                raise
            ending = _data(error_body(error))
        finally:
            ticker.cancel()
        await write(ending, more=False)


def _data(payload: dict[str, Any]) -> str:
    # ASCII only: some clients split lines at U+2028 and its kin.
    return f"data: {json.dumps(payload, separators=(',', ':'))}\n\n"
