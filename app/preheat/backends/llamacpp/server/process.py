"""Starts and kills the llama-server process, and makes sure that it leaves nothing behind."""

import os
import re
import shutil
import subprocess
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from preheat.errors import StartupError
from preheat.utils.units import MIB

# LLVM's OpenMP runtime makes a file of this prefix and the process's and user's ids. A killed process leaves it.
_OPENMP_FILE_PREFIX = "/dev/shm/__KMP_REGISTERED_LIB_"
# The reaper is a shell that outlives preheat, however preheat ends. Each line of its input is llama-server's process
# id, or is empty if none runs. When the input closes, it kills that process, and removes the folders that it was given.
_REAPER_SCRIPT = (
    'trap "" TERM INT HUP; while read -r line; do pid=$line; done; '
    f'[ -z "$pid" ] || {{ kill -9 "$pid"; rm -f "{_OPENMP_FILE_PREFIX}${{pid}}_$(id -u)"; }}; rm -rf -- "$@"'
)
_DEVICE_LINE = re.compile(r"^\s*(\S+): .*\((\d+) MiB, (\d+) MiB free\)", re.MULTILINE)
_LIST_DEVICES_TIMEOUT_SECONDS = 120
_KEPT_OUTPUT_LINES = 12


def find_program(configured: str) -> str:
    """Returns the path of llama-server, or raises a `StartupError` that says how to install it."""
    if found := shutil.which(os.path.expanduser(configured)):
        return found
    raise StartupError(
        f"A GGUF model needs llama.cpp's server, and {configured} was not found. Install it with "
        "`brew install llama.cpp` or `conda install -c conda-forge llama.cpp`, or from "
        "https://github.com/ggml-org/llama.cpp, and put it on PATH or name it with --llama-server."
    )


def free_device_memory(program: str) -> dict[str, int]:
    """Returns the free bytes of each GPU that llama-server can use, by llama-server's name for the GPU."""
    listing = subprocess.run(
        [program, "--list-devices"], capture_output=True, env=_environment(), timeout=_LIST_DEVICES_TIMEOUT_SECONDS
    )
    devices = _DEVICE_LINE.findall(listing.stdout.decode(errors="replace"))
    return {name: int(free_mib) * MIB for name, total_mib, free_mib in devices if int(total_mib) > 0}


def _environment() -> dict[str, str]:
    """Returns llama-server's environment, without the variables that could set an option that is refused."""
    hidden = ("LLAMA_ARG_", "LLAMA_API_", "LLAMA_LOG_")
    return {name: value for name, value in os.environ.items() if not name.startswith(hidden)}


class LlamaProcess:
    """One model's llama-server process, which may be started many times. It listens on a private Unix socket."""

    def __init__(self, program: str, folders: Sequence[Path]) -> None:
        """The socket goes in the first of the folders. All of them are removed when preheat ends."""
        self.socket = folders[0] / "llama.sock"
        self._program = program
        self._child: subprocess.Popen[bytes] | None = None
        self._output: deque[bytes] = deque(maxlen=_KEPT_OUTPUT_LINES)
        self._output_reader = threading.Thread()
        # Each child has a session of its own, so that Ctrl-C reaches only preheat, which has slots to save first.
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER_SCRIPT, "reaper", *folders],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    @property
    def pid(self) -> int | None:
        """The process's id, or None if it is not running."""
        return self._child.pid if self._child and self._child.poll() is None else None

    def start(self, flags: Sequence[str]) -> None:
        """Starts the process, in place of any that is running."""
        self.kill()
        try:
            self._child = subprocess.Popen(
                [self._program, *flags],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=_environment(),
                start_new_session=True,
            )
        except OSError as error:
            raise StartupError(f"Cannot run {self._program}: {error.strerror}.") from error
        self._tell_reaper(self._child.pid)
        self._output.clear()
        self._output_reader = threading.Thread(
            target=self._read_output, args=[self._child], name="llama-log", daemon=True
        )
        self._output_reader.start()

    def kill(self) -> int | None:
        """Kills the process, waits for it, and returns its exit status. Slots hold nothing that needs a clean end."""
        child, self._child = self._child, None
        if child is None:
            return None
        child.kill()
        child.wait()
        self._tell_reaper(None)
        self._output_reader.join(timeout=1)
        self.socket.unlink(missing_ok=True)
        Path(f"{_OPENMP_FILE_PREFIX}{child.pid}_{os.getuid()}").unlink(missing_ok=True)
        return child.returncode

    @property
    def cpu_seconds(self) -> float:
        """The CPU time that the process has used, or 0 if it is not running."""
        with suppress(psutil.Error):
            if pid := self.pid:
                times = psutil.Process(pid).cpu_times()
                return times.user + times.system
        return 0.0

    def abort(self) -> None:
        """Ends the process as a crash would, with no cleaning up, so that the supervisor restarts it."""
        if self._child:
            self._child.kill()

    @property
    def last_output(self) -> str:
        """The last lines that the process printed, for an error message."""
        return b"".join(self._output).decode(errors="replace").rstrip()

    def close(self) -> None:
        """Kills the process, and waits for the reaper to remove the folders."""
        self.kill()
        if self._reaper.stdin:
            self._reaper.stdin.close()
        self._reaper.wait()

    def _read_output(self, child: subprocess.Popen[bytes]) -> None:
        """Drains the process's output, which would block it once the pipe was full."""
        if child.stdout:
            with child.stdout:
                for line in child.stdout:
                    self._output.append(line)

    def _tell_reaper(self, pid: int | None) -> None:
        """Names the process that the reaper must kill if preheat ends now, or says that there is none."""
        line = "\n" if pid is None else f"{pid}\n"
        if self._reaper.stdin:
            with suppress(OSError):
                self._reaper.stdin.write(line.encode())
