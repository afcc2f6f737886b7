"""These limits apply to a client's connection before it has shown any key."""

import asyncio
import json

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from preheat.api.errors import error_body
from preheat.errors import TooLarge
from preheat.utils.units import KIB, format_size

MAX_HEADER_BYTES = 64 * KIB
CLIENT_TIMEOUT_SECONDS = 75
"""The server waits this many seconds for headers, or for a client to read on. Clients' pools close sooner."""

_LINGER_SECONDS = 2  # closing at once would reset the connection, and the client would not see why


class LimitedConnection(HttpToolsProtocol):
    """It bounds the headers, and closes a connection whose client neither sends nor reads. uvicorn does neither."""

    _header_bytes = 0
    _is_refused = False
    _idle_timer: asyncio.TimerHandle | None = None
    _stall_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._close_after(CLIENT_TIMEOUT_SECONDS)

    def connection_lost(self, exc: Exception | None) -> None:
        for timer in filter(None, (self._idle_timer, self._stall_timer)):
            timer.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        """The parser's callbacks reset the count, so it grows only while the parser is collecting headers."""
        while data and not (self._is_refused or self.transport.is_closing()):
            room = MAX_HEADER_BYTES - self._header_bytes
            piece, data = data[:room], data[room:]
            self._header_bytes += len(piece)
            super().data_received(piece)
            if self._header_bytes == MAX_HEADER_BYTES:
                self._refuse()

    def on_headers_complete(self) -> None:
        self._header_bytes = 0
        if self._idle_timer:
            self._idle_timer.cancel()
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        super().on_body(body)

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.cycle.response_complete and not self.transport.is_closing():  # so no pipelined request is waiting
            self._close_after(CLIENT_TIMEOUT_SECONDS)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._watch_reader(float("inf"))

    def resume_writing(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()
        super().resume_writing()

    def _watch_reader(self, unsent_before: float) -> None:
        """Aborts the connection if the client has read nothing since the last look, which also stops its reply."""
        unsent = self.transport.get_write_buffer_size()
        if unsent < unsent_before:
            self._stall_timer = self.loop.call_later(CLIENT_TIMEOUT_SECONDS, self._watch_reader, unsent)
        else:
            self.transport.abort()

    def _close_after(self, seconds: float) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()
        self._idle_timer = self.loop.call_later(seconds, self.transport.close)

    def _refuse(self) -> None:
        """Answers 431, for headers that are too large."""
        self._is_refused = True
        if self.cycle and not self.cycle.response_complete:  # a second response would corrupt the first
            self.transport.abort()
            return
        message = f"The URL and headers are over the limit of {format_size(MAX_HEADER_BYTES)}."
        body = json.dumps(error_body(TooLarge(message, code="headers_too_large")))
        head = ["HTTP/1.1 431 Request Header Fields Too Large", "content-type: application/json", "connection: close"]
        self.transport.write("\r\n".join([*head, f"content-length: {len(body)}", "", body]).encode())
        self._close_after(_LINGER_SECONDS)
