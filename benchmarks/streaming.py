"""Times a streamed request over a bare socket, since an HTTP library would add a millisecond to it.

Once a stream's first token has come, each read costs a reading of the clock and a short search, and nothing is parsed.
"""

import asyncio
import json
import re
import time
from dataclasses import dataclass, field
from typing import Any

_ACCEPT_SECONDS = 0.002  # the pause after connecting, so that the server's accept is not timed
_TAIL_BYTES = 2000  # enough of a stream's end to hold its usage chunk
_END_BYTES = 40  # enough of it to hold the last event, and the end of the HTTP body

_TEXT = re.compile(rb'"(?:content|text)": ?("(?:[^"\\]|\\.)+")')
_FINISH = re.compile(rb'"finish_reason": ?"')


class RequestFailedError(Exception):
    """The server refused a request, or did not answer it in full."""


@dataclass
class Stream:
    """The record of one streamed request, which fills as the answer comes. Times are from `time.perf_counter`."""

    sent: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    """When each piece of the answer arrived, from the first token on. A chunk with only the role does not count."""
    first_text: str = ""
    """The text of the first piece, into which a server may have merged several tokens."""
    tokens: int = 0
    """The number of tokens that were generated."""
    prompt_tokens: int = 0
    cached_tokens: int = 0

    @property
    def first_token(self) -> float:
        """Returns the seconds from sending the request to its first token."""
        return self.arrivals[0] - self.sent


class StreamReader(asyncio.Protocol):
    """Records an answer in a `Stream` as its bytes arrive. `ended` completes with the answer, or fails with it."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream
        self._tail = b""
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def data_received(self, data: bytes) -> None:
        now = time.perf_counter()
        if self.ended.done():
            return
        stream = self._stream
        self._tail = self._tail[-_TAIL_BYTES:] + data
        if stream.arrivals:
            stream.arrivals.append(now)
        elif (texts := _TEXT.findall(self._tail)) or _FINISH.search(self._tail):  # a token may have no text
            stream.arrivals.append(now)
            stream.first_text = "".join(map(json.loads, texts))
        if b'"error":' in data:
            self._fail()
        elif b"data: [DONE]" in self._tail[-_END_BYTES:]:
            self._read_usage()

    def connection_lost(self, exc: Exception | None) -> None:
        if not self.ended.done():
            self._fail()

    def _read_usage(self) -> None:
        counts = dict(re.findall(rb'"(completion|prompt|cached)_tokens": ?(\d+)', self._tail))
        if b"completion" not in counts or not self._stream.arrivals:
            self._fail()
            return
        self._stream.tokens = int(counts[b"completion"])
        self._stream.prompt_tokens = int(counts.get(b"prompt", 0))
        self._stream.cached_tokens = int(counts.get(b"cached", 0))
        self.ended.set_result(None)

    def _fail(self) -> None:
        self.ended.set_exception(RequestFailedError(f"the answer ends in {self._tail[-400:]!r}"))


async def send(port: int, path: str, body: dict[str, Any], stream: Stream) -> None:
    """Posts a request to a loopback port, and records its answer in `stream`. Encoding the body is not timed."""
    content = json.dumps(body | {"stream": True, "stream_options": {"include_usage": True}}).encode()
    headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(content)}\r\n"
    request = f"POST {path} HTTP/1.1\r\n{headers}\r\n".encode() + content
    loop = asyncio.get_running_loop()
    transport, reader = await loop.create_connection(lambda: StreamReader(stream), "127.0.0.1", port)
    try:
        await asyncio.sleep(_ACCEPT_SECONDS)
        stream.sent = time.perf_counter()
        transport.write(request)
        await reader.ended
    finally:
        reader.ended.cancel()
        transport.close()
