"""Reads server-sent events."""

import re
from collections.abc import AsyncIterable, AsyncIterator

_END = re.compile(rb"(?:\r\n|\n|\r(?=[^\n])){2}")
_LONGEST_EVENT = 64 << 20


async def split_events(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Each event as soon as it is whole, byte for byte, with its blank line. A cut-off one is dropped."""
    pending = bytearray()
    async for chunk in chunks:
        searched, start = max(len(pending) - 4, 0), 0
        pending += chunk
        for end in [found.end() for found in _END.finditer(pending, searched)]:
            yield bytes(pending[start:end])
            start = end
        del pending[:start]
        if len(pending) > _LONGEST_EVENT:
            return


def event_data(event: bytes) -> bytes:
    """Empty for a comment."""
    return b"\n".join(line[5:].strip() for line in event.splitlines() if line.startswith(b"data:"))
