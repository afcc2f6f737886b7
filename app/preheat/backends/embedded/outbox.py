"""Carries what the engine has to say to the event loop."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_PATIENCE = 0.001  # seconds


class Outbox:
    """The device's thread owns it.

    The two threads share one interpreter, so whatever the event loop does with a step's tokens delays the next
    step's launch. They are therefore handed over together, at a moment that the engine chooses.
    """

    def __init__(self) -> None:
        self.loop: asyncio.AbstractEventLoop | None = None
        self._held: list[tuple[Callable[[Any], None], object]] = []

    def post(self, receiver: Callable[[Any], None], message: object) -> None:
        self._held.append((receiver, message))

    def flush(self, *, urgent: bool = False) -> None:
        """If `urgent`, it also lets the event loop have the interpreter until that has taken them."""
        if self._held and self.loop:
            held, self._held = self._held, []
            taken = threading.Event()
            with suppress(RuntimeError):  # the loop has closed, so no one is listening
                self.loop.call_soon_threadsafe(_deliver, held, taken)
                if urgent:
                    taken.wait(_PATIENCE)


def _deliver(messages: list[tuple[Callable[[Any], None], object]], taken: threading.Event) -> None:
    for receiver, message in messages:
        receiver(message)
    asyncio.get_running_loop().call_soon(taken.set)  # after the tasks that this has woken
