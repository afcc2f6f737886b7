"""A managed llama-server: its process, its client and its folders, and its restart after a crash."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from preheat.backends.llamacpp.client import EngineLost, LlamaClient
from preheat.backends.llamacpp.process import LlamaProcess
from preheat.backends.llamacpp.staging import Staging
from preheat.errors import RequestError, StartupError, Unavailable

logger = logging.getLogger(__name__)

_TICK = 0.1
_POLL_SECONDS = 0.02
_PROBE_SECONDS = 2
_FROZEN_PROBES = 8  # it is given up after so many in a row
STUCK_SECONDS = 300  # far longer than any one batch takes
_IDLE_CPU_SHARE = 0.01  # its HTTP threads alone use less
_LONGEST_PAUSE = 30  # seconds between tries to restart
# Its own prompt cache outlives erasing a slot, and so would pass state between tenants.
_OUR_FLAGS = ("--cache-ram", "0", "--no-webui", "--jinja", "--no-prefill-assistant")


class LlamaServer:
    def __init__(self, program: str, model: Path) -> None:
        self.program = program
        self.model = model
        self.staging = Staging()
        self._process = LlamaProcess(program, self.staging.folders)
        self.client = LlamaClient(self._process.socket)
        self.fault: str | None = "llama-server is starting."
        self.restarts = 0
        self._watchers: list[asyncio.Task[None]] = []

    @property
    def pid(self) -> int | None:
        return self._process.pid

    def check(self) -> None:
        if self.fault:
            raise Unavailable(self.fault)

    async def launch(self, flags: Sequence[str]) -> Mapping[str, Any]:
        """Replaces any running process, and returns the new one's `/props` once it has loaded the model."""
        places = ["--host", str(self._process.socket), "--slot-save-path", f"{self.staging.folders[0]}/"]
        await asyncio.to_thread(self._process.kill)
        self._process.start(["-m", str(self.model), *flags, *_OUR_FLAGS, *places])
        while self._process.pid:
            with suppress(RequestError):
                return dict(await self.client.call("/props"))
            await asyncio.sleep(_POLL_SECONDS)
        raise EngineLost

    def supervise(
        self, set_up: Callable[[], Awaitable[None]], on_tick: Callable[[], None], is_in_use: Callable[[], bool]
    ) -> None:
        """`set_up` launches it again after each crash, but not while anything `is_in_use` of the old process."""
        watchers = (
            self._supervise(set_up, on_tick, is_in_use),
            self._watch_for_freezing(),
            self._watch_the_queue(is_in_use),
        )
        self._watchers = list(map(asyncio.create_task, watchers))

    async def end_if_frozen(self, probes: int) -> None:
        """A busy llama-server still answers `/health`, from another thread. A starved one at least uses the CPU."""
        pid, cpu_seconds = self.pid, self._process.cpu_seconds
        for _ in range(probes):
            if await self._answers("/health", _PROBE_SECONDS):
                return
        if (self.pid, self._process.cpu_seconds) == (pid, cpu_seconds):
            logger.error("llama-server has done nothing for %d s, so it is ended", probes * _PROBE_SECONDS)
            self._process.abort()

    def stop_supervising(self) -> None:
        self.fault = "The server is shutting down."
        for watcher in self._watchers:
            watcher.cancel()

    async def close(self) -> None:
        self.stop_supervising()
        await self.client.close()
        await asyncio.to_thread(self._process.close)

    async def start(self, set_up: Callable[[], Awaitable[None]]) -> None:
        """Runs `set_up`, which launches it, and turns a failure into a `StartupError` with what it has said."""
        try:
            await set_up()
        except (RequestError, OSError) as error:
            status = await asyncio.to_thread(self._process.kill)
            said = f"It ended with status {status}, having said:\n{self._process.last_output}"
            reason = said if isinstance(error, EngineLost) else error
            raise StartupError(f"llama-server cannot serve {self.model}. {reason}") from error
        self.fault = None

    async def _watch_for_freezing(self) -> None:
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            if not self.fault:
                await self.end_if_frozen(_FROZEN_PROBES)

    async def _watch_the_queue(self, is_in_use: Callable[[], bool]) -> None:
        """Its HTTP threads can outlive a hung driver. `/slots` is answered between batches, by the computing thread."""
        while True:
            await asyncio.sleep(_PROBE_SECONDS)
            if self.fault or not is_in_use():
                continue
            pid, cpu_seconds = self.pid, self._process.cpu_seconds
            if await self._answers("/slots", STUCK_SECONDS) or self.pid != pid:
                continue
            if self._process.cpu_seconds - cpu_seconds < STUCK_SECONDS * _IDLE_CPU_SHARE:
                logger.error("llama-server has finished no batch for %d s, so it is ended", STUCK_SECONDS)
                self._process.abort()

    async def _answers(self, path: str, seconds: float) -> bool:
        """An error is an answer too."""
        try:
            async with asyncio.timeout(seconds):
                with suppress(RequestError):
                    await self.client.call(path)
        except TimeoutError:
            return False
        return True

    async def _supervise(
        self, set_up: Callable[[], Awaitable[None]], on_tick: Callable[[], None], is_in_use: Callable[[], bool]
    ) -> None:
        while True:
            await asyncio.sleep(_TICK)
            if self.staging.has_stale_spare:
                await asyncio.to_thread(self.staging.drop_spare)
            if self._process.pid:
                on_tick()
                continue
            self.fault = str(EngineLost())
            status = await asyncio.to_thread(self._process.kill)
            logger.error("llama-server ended with status %s, and is being restarted", status)
            # Old jobs must fail against the old process: they know nothing of the new one's slots.
            while is_in_use():
                await asyncio.sleep(_POLL_SECONDS)
            self.restarts += 1
            pause = 0.5
            while self.fault:
                try:
                    await self.start(set_up)
                except StartupError as error:
                    logger.error("%s", error)
                    await asyncio.sleep(pause := min(2 * pause, _LONGEST_PAUSE))
