"""Runs one vLLM, on a private Unix socket."""

import asyncio
import glob
import logging
import secrets
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from preheat.backends.managed.process import EngineProcess
from preheat.backends.managed.reaper import members_of
from preheat.backends.managed.supervisor import Supervisor
from preheat.backends.vllm.server.client import ENGINE_NAME, VllmClient
from preheat.backends.vllm.server.output import OutputReader
from preheat.backends.vllm.server.program import environment
from preheat.backends.vllm.server.region import SHARED_MEMORY

logger = logging.getLogger(__name__)

_PROGRESS_SECONDS = 10
_PROGRESS_CHARACTERS = 120
_QUIET_SECONDS = 2  # a vLLM that has sent something within this time is not asked whether it is stuck
_IDLE_SHARE_OF_STUCK_TIME = 0.1  # a vLLM that uses no CPU either is given only this much of the time
_IDLE_CPU_SHARE = 0.02  # its HTTP server and its timers alone use less of a core than this
_FIXED_FLAGS = ("--enable-prompt-tokens-details", "--disable-uvicorn-access-log")


class VllmServer(Supervisor):
    """A managed vLLM: its processes, its client and its private folder."""

    name = ENGINE_NAME
    client: VllmClient

    def __init__(self, program: Path, model_name: str) -> None:
        # A socket's path has at most 107 bytes, so the folder is not under TMPDIR, which may be long.
        self.folder = Path(tempfile.mkdtemp(prefix="preheat-", dir=SHARED_MEMORY))
        self.engine_id = f"preheat-{secrets.token_hex(8)}"
        """vLLM names its offloading region after this."""
        self._last_activity = 0.0
        self._program = program
        self._socket_folder = self.folder / "sockets"
        self._socket_folder.mkdir()
        socket_path = self._socket_folder / "http"
        self.client = VllmClient(socket_path)
        self._output = OutputReader()
        files = [f"{glob.escape(str(self._socket_folder))}/*", f"{SHARED_MEMORY}/vllm_offload_{self.engine_id}*"]
        super().__init__(EngineProcess([self.folder], files, self._output.read_line), socket_path, model_name)

    async def launch(self, weights: Path, flags: Sequence[str], module_folder: Path) -> int:
        """Replaces any running process, and returns the model's context once the new one has loaded it."""
        if exceptions := self._output.exceptions if self.restarts else "":
            logger.error("Before it ended, vLLM said:\n%s", exceptions)
        self._output.clear()
        own_flags = [*_FIXED_FLAGS, f"--served-model-name={self._model_name}", f"--uds={self._socket}"]
        command = [str(self._program), "serve", str(weights), *flags, *own_flags]
        progress = asyncio.create_task(self._log_progress())
        try:
            variables = environment(self._program, module_folder, self._socket_folder)
            models = await self._run(command, variables, "/v1/models")
        finally:
            progress.cancel()
        self._output.clear()  # an exception that it has got over is not why it dies later
        return int(models["data"][0]["max_model_len"])

    def note_activity(self) -> None:
        """Call this when vLLM sends any part of an answer, or is given work while it has none."""
        self._last_activity = time.monotonic()

    async def _is_stuck(self, seconds: float) -> bool:
        """The engine core itself answers `/health_generate`, between batches.

        A core that waits for a hung GPU or for another rank spins, so its use of a CPU is no sign of life.
        """
        if time.monotonic() - self._last_activity < _QUIET_SECONDS:
            return False
        deadline = time.monotonic() + seconds
        interval = seconds * _IDLE_SHARE_OF_STUCK_TIME
        while time.monotonic() < deadline:
            cpu_seconds = await asyncio.to_thread(self._total_cpu_seconds)
            if await self._answers_within(f"/health_generate?timeout_s={seconds}", interval):
                return False
            if abs(await asyncio.to_thread(self._total_cpu_seconds) - cpu_seconds) < interval * _IDLE_CPU_SHARE:
                break
        return True

    @property
    def _last_words(self) -> str:
        advice = "Set VLLM_LOGGING_LEVEL=INFO to see all of its output."
        return f"{self._output.exceptions or super()._last_words}\n{advice}"

    def _total_cpu_seconds(self) -> float:
        """Adds up the CPU time of vLLM's processes, with that of the compilers which they have run."""
        total = 0.0
        for process in members_of(pid) if (pid := self.pid) else ():
            with suppress(psutil.Error):
                times = process.cpu_times()
                total += times.user + times.system + times.children_user + times.children_system
        return total

    async def _log_progress(self) -> None:
        logger.info("Starting vLLM for %s, which can take minutes", self._model_name)
        began = time.monotonic()
        while True:
            await asyncio.sleep(_PROGRESS_SECONDS)
            latest = self._output.latest[:_PROGRESS_CHARACTERS] or "it is importing its libraries"
            logger.info("vLLM has been loading %s for %d s: %s", self._model_name, time.monotonic() - began, latest)
