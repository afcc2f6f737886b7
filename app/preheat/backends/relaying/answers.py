"""This module turns a server's HTTP response into events for the client, and reads the usage as the answer passes."""

from collections.abc import AsyncGenerator
from dataclasses import replace

import aiohttp

from preheat.backends.relay import UsageReader
from preheat.backends.relaying.requests import select_headers
from preheat.events import RelayedBody, RelayedEvent, RelayEvent
from preheat.frontend.blocking import run_blocking
from preheat.utils.safe_json import LARGE_BYTES
from preheat.utils.sse import split_events

_RELAYED_RESPONSE_HEADERS = ("content-type", "retry-after", "retry-after-ms", "x-request-id")


async def read_answer(response: aiohttp.ClientResponse, reader: UsageReader) -> AsyncGenerator[RelayEvent, None]:
    """Yields an answer, whole or event by event. The usage comes just before a successful answer's last piece.

    A stream that breaks off yields no usage, and leaves `reader.is_complete` False.
    """
    if response.status != 200 or response.content_type != "text/event-stream":
        headers = select_headers(response.headers, _RELAYED_RESPONSE_HEADERS)
        answer = RelayedBody(response.status, headers, await response.read())
        if 200 <= response.status < 300:
            await run_blocking(reader.read_body, answer.content, inline=len(answer.content) <= LARGE_BYTES)
            yield replace(reader.usage, request_id=headers.get("x-request-id"))
        yield answer
        return

    has_sent_usage = False
    async for event in split_events(response.content.iter_any()):
        await run_blocking(reader.read_event, event, inline=len(event) <= LARGE_BYTES)
        if reader.has_ended and not reader.is_complete:
            return  # the client would hang up at this event, and miss the error
        # Clients hang up at the last event, so the usage must be counted before that one is sent.
        if reader.has_ended and not has_sent_usage:
            has_sent_usage = True
            yield reader.usage
        yield RelayedEvent(event)
