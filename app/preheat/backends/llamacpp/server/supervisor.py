"""Runs one llama-server, on a private Unix socket."""

import asyncio
import glob
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from preheat.backends.llamacpp.http.client import ENGINE_NAME, LlamaClient
from preheat.backends.llamacpp.server.program import environment
from preheat.backends.llamacpp.slot_file.staging import Staging
from preheat.backends.managed.process import EngineProcess
from preheat.backends.managed.supervisor import Supervisor

_IDLE_CPU_SHARE = 0.01  # llama-server's HTTP threads alone use less of a core than this
# llama-server's own prompt cache is turned off, since it outlives erasing a slot and would pass state between tenants.
_FIXED_FLAGS = ("--cache-ram", "0", "--no-webui", "--jinja", "--no-prefill-assistant")


class LlamaServer(Supervisor):
    """A managed llama-server: its process, its client and its private folders."""

    name = ENGINE_NAME
    client: LlamaClient

    def __init__(self, program: str, model: Path) -> None:
        self.program = program
        self.model = model
        self.staging = Staging()
        socket_path = self.staging.folders[0] / "llama.sock"
        self.client = LlamaClient(socket_path)
        super().__init__(EngineProcess(self.staging.folders, [glob.escape(str(socket_path))]), socket_path, model)

    async def launch(self, flags: Sequence[str]) -> Mapping[str, Any]:
        """Replaces any running process, and returns the new one's `/props` once it has loaded the model."""
        path_flags = ["--host", str(self._socket), "--slot-save-path", f"{self.staging.folders[0]}/"]
        command = [self.program, "-m", str(self.model), *flags, *_FIXED_FLAGS, *path_flags]
        return dict(await self._run(command, environment(), "/props"))

    async def _is_stuck(self, seconds: float) -> bool:
        """The computing thread itself answers `/slots`, between batches. One that is only slow keeps a CPU busy."""
        cpu_seconds = self._process.cpu_seconds
        if await self._answers_within("/slots", seconds):
            return False
        return self._process.cpu_seconds - cpu_seconds < seconds * _IDLE_CPU_SHARE

    async def _tidy(self) -> None:
        if self.staging.has_stale_spare:
            await asyncio.to_thread(self.staging.drop_spare)
