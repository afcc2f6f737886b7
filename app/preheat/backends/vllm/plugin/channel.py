"""A `Channel` is the scheduler's end of the socket. Once it has greeted, it never waits unless it is asked to."""

import select
import socket
from collections.abc import Sequence

from .protocol import Greeting, Message, decode, encode

_RECEIVE_BYTES = 1 << 16


class Channel:
    """It has no thread, which would have to win the interpreter from the scheduler's for every message."""

    def __init__(self, path: str, greeting: Greeting, descriptors: Sequence[int]) -> None:
        """Connects, and passes preheat the descriptors of the region's files."""
        self.is_closed = False
        """It turns true once preheat has closed its end, and so has let go of the region."""
        self._unsent = bytearray()
        self._unread = bytearray()
        self._socket = socket.socket(socket.AF_UNIX)
        self._socket.connect(path)
        socket.send_fds(self._socket, [b"\n"], descriptors)
        self._socket.sendall(encode(greeting))
        self._socket.setblocking(False)

    @property
    def has_unsent(self) -> bool:
        return bool(self._unsent)

    def send(self, message: Message) -> None:
        self._unsent += encode(message)
        self.flush()

    def flush(self) -> None:
        """Sends as much as the socket has room for."""
        try:
            while self._unsent:
                del self._unsent[: self._socket.send(self._unsent)]
        except BlockingIOError:
            pass
        except OSError:  # preheat has stopped reading. It may still be busy with its jobs, so this closes nothing.
            self._unsent.clear()

    def receive(self) -> list[Message]:
        """Returns the messages that have arrived."""
        try:
            while data := self._socket.recv(_RECEIVE_BYTES):
                self._unread += data
            self.is_closed = True
        except BlockingIOError:
            pass
        except ConnectionResetError:
            self.is_closed = True
        *lines, self._unread = self._unread.split(b"\n")
        return [decode(line) for line in lines]

    def wait(self) -> None:
        """Waits until there is something to receive, or room for what is unsent."""
        poller = select.poll()
        poller.register(self._socket, select.POLLIN | (select.POLLOUT if self._unsent else 0))
        poller.poll()

    def close(self) -> None:
        self._socket.close()
