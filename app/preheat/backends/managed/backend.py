"""Joins a backend's life to that of the engine which it runs."""

import asyncio

from preheat.backends.base import Backend
from preheat.backends.managed.supervisor import Supervisor
from preheat.errors import Unavailable


class ManagedBackend(Backend):
    """A backend that is available while its engine is, and that stops the engine when it closes."""

    _server: Supervisor
    _closing: asyncio.Task[None] | None = None

    @property
    def unavailable_reason(self) -> str | None:
        return self._server.unavailable_reason

    def begin_drain(self) -> None:
        self._server.is_draining = True

    async def close(self) -> None:
        if self._closing is None:
            self._closing = asyncio.create_task(self._close())
        await self._closing

    async def _close(self) -> None:
        """Runs once, however often `close` is called. A backend that has state to save overrides it."""
        await self._server.close()

    def _raise_if_closing(self) -> None:
        """Call this when a request has failed, since a shutdown is then the real cause."""
        if self._closing and self.unavailable_reason:
            raise Unavailable(self.unavailable_reason) from None
