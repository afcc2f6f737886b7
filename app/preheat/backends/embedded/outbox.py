"""Carries the engine's output from the device's thread to the event loop."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_URGENT_WAIT_SECONDS = 0.001

_Receiver = Callable[[Any], None]


class Outbox:
    """Collects messages, and hands them over together. Only the device's thread calls it.

    The two threads share one interpreter, so whatever the event loop does with a step's tokens delays the next
    step's launch. The engine therefore chooses the moment at which they are handed over.
    """

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._messages: list[tuple[_Receiver, object]] = []

    def post(self, receiver: _Receiver, message: object) -> None:
        """Arranges for the event loop to call `receiver(message)` after the next flush."""
        self._messages.append((receiver, message))

    def flush(self, *, urgent: bool = False) -> None:
        """Hands the messages over. If `urgent`, it briefly yields the interpreter so that they are sent at once."""
        if self._messages and self.loop:
            messages, self._messages = self._messages, []
            delivered = threading.Event()
            with suppress(RuntimeError):  # The loop has closed, so no one is listening.
                self.loop.call_soon_threadsafe(_deliver, messages, delivered)
                if urgent:
                    delivered.wait(_URGENT_WAIT_SECONDS)


def _deliver(messages: list[tuple[_Receiver, object]], delivered: threading.Event) -> None:
    for receiver, message in messages:
        receiver(message)
    # This runs after the tasks that the messages have woken.
    asyncio.get_running_loop().call_soon(delivered.set)
