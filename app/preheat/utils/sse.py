"""These functions read a stream of server-sent events (SSE), keeping its bytes so that it can be relayed unchanged."""

import re
from collections.abc import AsyncIterable, AsyncIterator

from preheat.utils.units import MIB

# Two line breaks end an event. A lone CR counts only once the next byte shows that it does not start a CR LF.
_EVENT_END = re.compile(rb"(?:\r\n|\n|\r(?=[^\n])){2}")
_MAX_EVENT_END_BYTES = 4
_MAX_EVENT_BYTES = 64 * MIB
_DATA_FIELD = b"data:"


async def split_events(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Yields each event as soon as it is whole, byte for byte, with its closing blank line.

    An event that is cut off is dropped. One that grows beyond the size limit ends the stream.
    """
    pending = bytearray()
    async for chunk in chunks:
        search_start = max(len(pending) - _MAX_EVENT_END_BYTES, 0)  # an event's end may span two chunks
        pending += chunk
        # The search finishes first, since a bytearray cannot be resized while a regex is scanning it.
        event_ends = [match.end() for match in _EVENT_END.finditer(pending, search_start)]
        start = 0
        for end in event_ends:
            yield bytes(pending[start:end])
            start = end
        del pending[:start]
        if len(pending) > _MAX_EVENT_BYTES:
            return


def event_data(event: bytes) -> bytes:
    """Returns the joined values of an event's `data:` lines. The result is empty for an event that is a comment."""
    values = [line.removeprefix(_DATA_FIELD).strip() for line in event.splitlines() if line.startswith(_DATA_FIELD)]
    return b"\n".join(values)
