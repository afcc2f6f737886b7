"""Runs one llama-server: starts it, notices when it has crashed or hung, and restarts it."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from preheat.backends.llamacpp.http.client import EngineLost, LlamaClient
from preheat.backends.llamacpp.server.process import LlamaProcess
from preheat.backends.llamacpp.slot_file.staging import Staging
from preheat.errors import RequestError, StartupError, Unavailable

logger = logging.getLogger(__name__)

STUCK_SECONDS = 300
"""A llama-server that has work, and finishes no batch in this time, is stuck. No one batch takes nearly so long."""

_TICK_SECONDS = 0.1
_POLL_SECONDS = 0.02
_HEALTH_CHECK_SECONDS = 2  # both the time between checks and the time-out of one
_MAX_FAILED_HEALTH_CHECKS = 8  # in a row
_IDLE_CPU_SHARE = 0.01  # llama-server's HTTP threads alone use less of a core than this
_FIRST_RETRY_SECONDS = 1.0
_MAX_RETRY_SECONDS = 30
# llama-server's own prompt cache is turned off, since it outlives erasing a slot and would pass state between tenants.
_FIXED_FLAGS = ("--cache-ram", "0", "--no-webui", "--jinja", "--no-prefill-assistant")


class LlamaServer:
    """A managed llama-server: its process, its client and its private folders.

    The backend that owns it supplies a `set_up` function, which calls `launch` and learns what it needs from the new
    process. `start` runs that function for the first time, and `supervise` runs it again after each crash.
    """

    def __init__(self, program: str, model: Path) -> None:
        self.program = program
        self.model = model
        self.staging = Staging()
        self._process = LlamaProcess(program, self.staging.folders)
        self.client = LlamaClient(self._process.socket)
        self.unavailable_reason: str | None = "llama-server is starting."
        """The reason why no request can be served now, or None while the server is up."""
        self.restarts = 0
        self._watchers: list[asyncio.Task[None]] = []

    @property
    def pid(self) -> int | None:
        return self._process.pid

    def raise_if_unavailable(self) -> None:
        """Raises `Unavailable` unless the server is up."""
        if self.unavailable_reason:
            raise Unavailable(self.unavailable_reason)

    async def start(self, set_up: Callable[[], Awaitable[None]]) -> None:
        """Runs `set_up`. If that fails, raises a `StartupError`, with llama-server's last output if it has died."""
        try:
            await set_up()
        except (RequestError, OSError) as error:
            status = await asyncio.to_thread(self._process.kill)
            reason = str(error)
            if isinstance(error, EngineLost):
                reason = f"It ended with status {status}, having said:\n{self._process.last_output}"
            raise StartupError(f"llama-server cannot serve {self.model}. {reason}") from error
        self.unavailable_reason = None

    async def launch(self, flags: Sequence[str]) -> Mapping[str, Any]:
        """Replaces any running process, and returns the new one's `/props` once it has loaded the model."""
        path_flags = ["--host", str(self._process.socket), "--slot-save-path", f"{self.staging.folders[0]}/"]
        await asyncio.to_thread(self._process.kill)
        self._process.start(["-m", str(self.model), *flags, *_FIXED_FLAGS, *path_flags])
        while self._process.pid:
            with suppress(RequestError):
                return dict(await self.client.call("/props"))
            await asyncio.sleep(_POLL_SECONDS)
        raise EngineLost

    def supervise(
        self, set_up: Callable[[], Awaitable[None]], on_tick: Callable[[], None], is_in_use: Callable[[], bool]
    ) -> None:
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

        A busy llama-server still answers `/health`, from another thread. A starved one at least uses some CPU.
        """
        pid = self.pid
        cpu_seconds = self._process.cpu_seconds
        for _ in range(probes):
            if await self._answers_within("/health", _HEALTH_CHECK_SECONDS):
                return
        if self.pid == pid and self._process.cpu_seconds == cpu_seconds:
            logger.error("llama-server has done nothing for %d s, so it is ended", probes * _HEALTH_CHECK_SECONDS)
            self._process.abort()

    def stop_supervising(self) -> None:
        """Begins the shutdown. New requests are refused, but the process stays up so that its slots can be saved."""
        self.unavailable_reason = "The server is shutting down."
        for watcher in self._watchers:
            watcher.cancel()

    async def close(self) -> None:
        self.stop_supervising()
        await self.client.close()
        await asyncio.to_thread(self._process.close)

    async def _watch_process(
        self, set_up: Callable[[], Awaitable[None]], on_tick: Callable[[], None], is_in_use: Callable[[], bool]
    ) -> None:
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            if self.staging.has_stale_spare:
                await asyncio.to_thread(self.staging.drop_spare)
            if self._process.pid:
                on_tick()
            else:
                await self._restart(set_up, is_in_use)

    async def _restart(self, set_up: Callable[[], Awaitable[None]], is_in_use: Callable[[], bool]) -> None:
        """Replaces a process that has ended, and tries again, with exponential back-off, until that works."""
        self.unavailable_reason = str(EngineLost())
        status = await asyncio.to_thread(self._process.kill)
        logger.error("llama-server ended with status %s, and is being restarted", status)
        # The work in flight must fail before a new process starts, since it knows nothing of the new one's slots.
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
        """Ends a process whose computing thread is stuck, as it is under a hung GPU driver.

        Such a process still answers `/health`. But the computing thread itself answers `/slots`, between batches.
        """
        while True:
            await asyncio.sleep(_HEALTH_CHECK_SECONDS)
            if self.unavailable_reason or not is_in_use():
                continue
            pid = self.pid
            cpu_seconds = self._process.cpu_seconds
            if await self._answers_within("/slots", STUCK_SECONDS) or self.pid != pid:
                continue
            if self._process.cpu_seconds - cpu_seconds < STUCK_SECONDS * _IDLE_CPU_SHARE:
                logger.error("llama-server has finished no batch for %d s, so it is ended", STUCK_SECONDS)
                self._process.abort()

    async def _answers_within(self, path: str, seconds: float) -> bool:
        """Says whether a GET of the path ends in time. An error counts as an answer too."""
        try:
            async with asyncio.timeout(seconds):
                with suppress(RequestError):
                    await self.client.call(path)
        except TimeoutError:
            return False
        return True
