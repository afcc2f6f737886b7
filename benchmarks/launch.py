"""Starts a contender without waiting for it, so that several can start at once, and stops all that it has started."""

import os
import random
import shlex
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

import httpx

from benchmarks.contenders import Contender
from tests.support.server import clean_environment

_POLL_SECONDS = 0.2
_LOG_END_LINES = 20
_CLEAN_UP_SECONDS = 0.5  # after a server exits, Python's resource tracker removes what it has left in /dev/shm
# vLLM binds its port long after it is started. These lie below the ports that the system hands out meanwhile.
_PORTS = iter(random.sample(range(20_000, 30_000), 1000))


class StartError(Exception):
    """A server exited, or ran out of time, before it was ready."""


def _unused_port() -> int:
    for port in _PORTS:
        with suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise StartError("no port is free")


class Launch:
    """A contender's processes, in a group of their own. Leaving its `with` block stops them."""

    def __init__(self, contender: Contender, log_folder: Path | None) -> None:
        self.contender = contender
        self.port = _unused_port()
        self._folder = tempfile.TemporaryDirectory(prefix="preheat-peer-")
        self._log = Path(log_folder or self._folder.name, f"{contender.label.replace('/', '-')}.log")
        self._is_stopped = False
        self._started = time.monotonic()
        command = [*map(str, contender.command), "--port", str(self.port)]
        self.command = shlex.join([*map("=".join, contender.environment.items()), *command])
        environment = clean_environment(PREHEAT_CACHE_DIR=f"{self._folder.name}/cache", **contender.environment)
        with self._log.open("w") as log:
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, process_group=0
            )

    @property
    def log(self) -> str:
        return self._log.read_text(errors="replace")

    @property
    def log_end(self) -> str:
        """Returns the log's last lines. vLLM ends in a long traceback, so earlier lines that name an error lead."""
        lines = [line for line in self.log.splitlines() if " INFO request " not in line]
        causes = dict.fromkeys(line for line in lines[:-_LOG_END_LINES] if "Error: " in line)
        return "\n".join(line[:240] for line in [*list(causes)[:5], *lines[-_LOG_END_LINES:]])

    def is_healthy(self) -> bool:
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{self.port}/health", trust_env=False, verify=False).is_success
        return False

    def wait_until_ready(self, patience: float) -> float:
        """Returns the seconds since the launch once the server is ready, which must be within `patience` of it."""
        while not self.is_healthy():
            if self._process.poll() is not None:
                raise StartError(f"it exited with {self._process.returncode}")
            if time.monotonic() - self._started > patience:
                raise StartError(f"it is not ready after {patience:.0f} s")
            time.sleep(_POLL_SECONDS)
        return time.monotonic() - self._started

    def terminate(self) -> None:
        """Asks the server to stop, and does not wait for it."""
        self._process.terminate()

    def stop(self) -> None:
        """Gives the server its time to stop, and then kills whatever is left of its group."""
        if self._is_stopped:
            return
        self.terminate()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(self.contender.stop_seconds)
            time.sleep(_CLEAN_UP_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._folder.cleanup()
        self._is_stopped = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
