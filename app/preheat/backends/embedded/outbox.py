"""Carries the engine's output from the device's thread to the event loop, and paces the work that it causes there.

The two threads share one interpreter, which the event loop keeps even while it writes to a socket. The engine gives
the interpreter up in each call to its device, and then has to wait until the event loop has nothing left to do.
Writing a token to each of many streams takes longer than a GPU's step, so the GPU would stand idle. The streams
therefore take turns, a few at a time, and each sends all the text that has come since its last turn in one write.
"""

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from typing import Any

from preheat.errors import RequestError
from preheat.frontend.engine_request import EngineOutput, TextChunk, TextRun

STREAMS_PER_TURN = 8
"""The event loop writes to this many streams in about half a millisecond. So few never wait for a turn."""
MAX_RUN_CHUNKS = 64
"""A longer backlog is read in several runs, which bounds the size of an event and the time that it takes to make."""

_PAUSE_SECONDS = 0.001  # The engine has the interpreter for this long between two turns.
_URGENT_WAIT_SECONDS = 0.001

_Receiver = Callable[[Any], None]


class Outbox:
    """Collects messages, and hands them over together. Only the device's thread calls `post` and `flush`.

    Whatever the event loop does with a step's tokens delays the next step's launch. The engine therefore chooses the
    moment at which they are handed over.
    """

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self.turns = Turns()
        self._messages: list[tuple[_Receiver, object]] = []

    def post(self, receiver: _Receiver, message: object) -> None:
        """Arranges for the event loop to call `receiver(message)` after the next flush."""
        self._messages.append((receiver, message))

    def flush(self, *, urgent: bool = False) -> None:
        """Hands the messages over. If `urgent`, it briefly yields the interpreter so that they are sent at once."""
        if self._messages and self.loop:
            messages, self._messages = self._messages, []
            delivered = threading.Event() if urgent else None
            with suppress(RuntimeError):  # The loop has closed, so no one is listening.
                self.loop.call_soon_threadsafe(self._deliver, messages, delivered)
                if delivered:
                    delivered.wait(_URGENT_WAIT_SECONDS)

    def _deliver(self, messages: list[tuple[_Receiver, object]], delivered: threading.Event | None) -> None:
        for receiver, message in messages:
            receiver(message)
        self.turns.start()
        if delivered:
            # This runs after the tasks that the messages have woken.
            asyncio.get_running_loop().call_soon(delivered.set)


class Turns:
    """Wakes the readers of the inboxes that have text, in the order in which they got it. The event loop owns it."""

    def __init__(self) -> None:
        self.waiting: dict[Inbox, None] = {}
        """These inboxes wait for a turn. It is a dict because a set has no order."""
        self._is_pausing = False

    def start(self) -> None:
        """Gives the first turn at once, unless turns are being taken already."""
        if not self._is_pausing:
            self._take_turn()

    def _take_turn(self) -> None:
        for inbox in list(islice(self.waiting, STREAMS_PER_TURN)):
            del self.waiting[inbox]
            inbox.wake_reader()
        self._is_pausing = bool(self.waiting)
        if self._is_pausing:
            # The timer starts after the readers have run, so that a slow turn does not use the pause up.
            loop = asyncio.get_running_loop()
            loop.call_soon(loop.call_later, _PAUSE_SECONDS, self._take_turn)


class Inbox:
    """Holds one sequence's outputs until its request reads them. The event loop owns it."""

    def __init__(self, turns: Turns) -> None:
        self._turns = turns
        self._outputs: deque[EngineOutput | RequestError] = deque()
        self._reader: asyncio.Future[None] | None = None

    def put(self, output: EngineOutput | RequestError) -> None:
        """Only text waits for a turn. A first token does not, since it comes together with its `PrefillDone`."""
        self._outputs.append(output)
        if isinstance(output, TextChunk):
            self._turns.waiting[self] = None
        else:
            self.wake_reader()

    def wake_reader(self) -> None:
        if self._reader and not self._reader.done():
            self._reader.set_result(None)

    async def get(self) -> EngineOutput:
        """Returns the next output, or raises the sequence's error. Text that has piled up comes as one `TextRun`."""
        outputs = self._outputs
        while not outputs:
            self._reader = asyncio.get_running_loop().create_future()
            await self._reader
        output = outputs.popleft()
        if isinstance(output, RequestError):
            raise output
        # A token with logprobs keeps an event of its own, since those can take kilobytes.
        if not isinstance(output, TextChunk) or output.logprobs:
            return output
        chunks = [output]
        while outputs and isinstance(chunk := outputs[0], TextChunk) and len(chunks) < MAX_RUN_CHUNKS:
            chunks.append(chunk)
            outputs.popleft()
        return TextRun(chunks) if len(chunks) > 1 else output
