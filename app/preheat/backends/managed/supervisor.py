"""Runs one engine: starts it, notices when it has crashed or hung, and restarts it."""

import asyncio
import errno
import logging
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Protocol

from preheat.backends.managed.process import EngineProcess
from preheat.errors import EngineLost, RequestError, StartupError, Unavailable

logger = logging.getLogger(__name__)

STUCK_SECONDS = 300
"""An engine that has work, and finishes no batch in this time, is stuck. No one batch takes nearly so long."""

_TICK_SECONDS = 0.1
_POLL_SECONDS = 0.02
_HEALTH_CHECK_SECONDS = 2  # both the time between checks and the time-out of one
_MAX_FAILED_HEALTH_CHECKS = 8  # in a row
_MAX_REFUSED_CONNECTIONS = 3  # in a row, since macOS also refuses one while the socket's backlog is full
_FIRST_RETRY_SECONDS = 1.0
_MAX_RETRY_SECONDS = 30

SetUp = Callable[[], Awaitable[None]]


class EngineClient(Protocol):
    """This is what a supervisor needs of its engine's HTTP client."""

    async def call(self, path: str) -> Any:
        """Returns the parsed answer to a GET, or raises a `RequestError`."""

    async def close(self) -> None: ...


class Supervisor(ABC):
    """A managed engine, which has an HTTP server.

    The backend that owns it supplies a `set_up` function, which launches the engine and learns what it needs from the
    new process. `start` runs that function for the first time, and `supervise` runs it again after each crash.
    """

    name: str
    """Messages call the engine by this name."""
    client: EngineClient

    def __init__(self, process: EngineProcess, socket_path: Path, model: object) -> None:
        """`model` is only named in messages."""
        self.unavailable_reason: str | None = f"{self.name} is starting."
        """The reason why no request can be served now, or None while the server is up."""
        self.restarts = 0
        self.is_draining = False
        """True once preheat is stopping. An engine that fails is then ended without delay, and is not restarted."""
        self._process = process
        self._socket = socket_path
        self._model_name = str(model)
        self._watchers: list[asyncio.Task[None]] = []

    @property
    def pid(self) -> int | None:
        return self._process.pid

    def raise_if_unavailable(self) -> None:
        """Raises `Unavailable` unless the server is up."""
        if self.unavailable_reason:
            raise Unavailable(self.unavailable_reason)

    async def start(self, set_up: SetUp) -> None:
        """Runs `set_up`. If that fails, raises a `StartupError`, with the engine's last output if it has died."""
        try:
            await set_up()
        except (RequestError, OSError) as error:
            status = await asyncio.to_thread(self._process.kill)
            reason = str(error)
            if isinstance(error, EngineLost):
                reason = f"It ended with status {status}, having said:\n{self._last_words}"
            raise StartupError(f"{self.name} cannot serve {self._model_name}. {reason}") from error
        self.unavailable_reason = None

    def supervise(self, set_up: SetUp, on_tick: Callable[[], None], is_in_use: Callable[[], bool]) -> None:
        """Starts to watch the process. One that has hung is ended, and one that has ended is set up again.

        `on_tick` is called ten times a second while the process runs. `is_in_use` says whether any request or
        background work is using the process.
        """
        self._watchers = [
            asyncio.create_task(self._watch_process(set_up, on_tick, is_in_use)),
            asyncio.create_task(self._watch_health()),
            asyncio.create_task(self._watch_progress(is_in_use)),
        ]

    async def end_if_frozen(self, probes: int) -> None:
        """Ends the process if it fails so many health checks in a row, and uses no CPU meanwhile.

        A busy engine still answers `/health`, which its computing plays no part in. A starved one uses some CPU.
        """
        await self._end_if_not_listening()
        pid = self.pid
        cpu_seconds = self._process.cpu_seconds
        for _ in range(probes):
            if await self._answers_within("/health", _HEALTH_CHECK_SECONDS):
                return
        if pid and self.pid == pid and self._process.cpu_seconds == cpu_seconds:
            self.abort(f"has done nothing for {probes * _HEALTH_CHECK_SECONDS} s")

    def abort(self, fault: str) -> None:
        """Ends the process as a crash would, so that it is restarted. `fault` says what it has done."""
        logger.error("%s %s, so it is ended", self.name, fault)
        self._process.abort()

    def stop_supervising(self) -> None:
        """Begins the shutdown. New requests are refused, but the process stays up so that its state can be saved."""
        self.unavailable_reason = "The server is shutting down."
        for watcher in self._watchers:
            watcher.cancel()

    async def close(self) -> None:
        self.stop_supervising()
        await self.client.close()
        await asyncio.to_thread(self._process.close)

    @abstractmethod
    async def _is_stuck(self, seconds: float) -> bool:
        """Says whether the engine's computing stands still for this long, as it does under a hung GPU driver."""

    async def _tidy(self) -> None:  # noqa: B027
        """Does whatever upkeep is due. It is called ten times a second, whether or not the process runs."""

    @property
    def _last_words(self) -> str:
        """The part of a dead process's output that says why it died."""
        return self._process.last_output

    async def _run(self, command: Sequence[str], environment: Mapping[str, str], ready_path: str) -> Any:
        """Replaces any running process, and returns the new one's first answer to a GET of `ready_path`."""
        await asyncio.to_thread(self._process.kill)
        self._process.start(command, environment)
        while self._process.pid:
            with suppress(RequestError):
                return await self.client.call(ready_path)
            await asyncio.sleep(_POLL_SECONDS)
        raise EngineLost(self.name)

    async def _watch_process(self, set_up: SetUp, on_tick: Callable[[], None], is_in_use: Callable[[], bool]) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            await self._tidy()
            if self.is_draining:
                await self._end_if_not_listening()
            if self._process.pid:
                on_tick()
            elif self.is_draining:
                logger.warning("%s has ended before the drain has, so its requests fail", self.name)
                self.stop_supervising()
                return
            else:
                await self._restart(set_up, is_in_use)

    async def _restart(self, set_up: SetUp, is_in_use: Callable[[], bool]) -> None:
        """Replaces a process that has ended, and tries again, with exponential back-off, until that works."""
        self.unavailable_reason = str(EngineLost(self.name))
        status = await asyncio.to_thread(self._process.kill)
        logger.error("%s ended with status %s, and is being restarted", self.name, status)
        # The work in flight must fail before a new process starts, since it knows nothing of the new one's state.
        while is_in_use():
            await asyncio.sleep(_POLL_SECONDS)
        self.restarts += 1
        retry_seconds = _FIRST_RETRY_SECONDS
        while self.unavailable_reason:
            try:
                await self.start(set_up)
            except StartupError as error:
                logger.error("%s", error)
                await asyncio.sleep(retry_seconds)
                retry_seconds = min(2 * retry_seconds, _MAX_RETRY_SECONDS)

    async def _watch_health(self) -> None:
        while True:
            await asyncio.sleep(_HEALTH_CHECK_SECONDS)
            if not self.unavailable_reason:
                await self.end_if_frozen(_MAX_FAILED_HEALTH_CHECKS)

    async def _watch_progress(self, is_in_use: Callable[[], bool]) -> None:
        """Ends a process whose computing is stuck, though it still answers `/health`."""
        while True:
            await asyncio.sleep(_HEALTH_CHECK_SECONDS)
            if self.unavailable_reason or not is_in_use():
                continue
            pid = self.pid
            began = time.monotonic()
            if await self._is_stuck(STUCK_SECONDS) and self.pid == pid:
                self.abort(f"has finished no batch for {time.monotonic() - began:.0f} s")

    async def _end_if_not_listening(self) -> None:
        """Ends a process that has closed its socket. One that a signal has told to stop leaves its requests hanging."""
        pid = self.pid
        for _ in range(_MAX_REFUSED_CONNECTIONS):
            if not _refuses_connections(self._socket):
                return
            await asyncio.sleep(_POLL_SECONDS)
        if pid and self.pid == pid:
            self.abort("has closed its socket")

    async def _answers_within(self, path: str, seconds: float) -> bool:
        """Says whether a GET of the path ends in time. An error counts as an answer too."""
        try:
            async with asyncio.timeout(seconds):
                with suppress(RequestError):
                    await self.client.call(path)
        except TimeoutError:
            return False
        return True


def _refuses_connections(socket_path: Path) -> bool:
    with suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        return connection.connect_ex(str(socket_path)) in (errno.ECONNREFUSED, errno.ENOENT)
    return False
