"""The llama-server process, with its socket in a private folder."""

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

# LLVM's OpenMP runtime makes this file, with the process's and the user's ids, and a killed process leaves it.
_OPENMP_MARKER = "/dev/shm/__KMP_REGISTERED_LIB_"
# Outlives preheat, however that ends: its input then closes, and it kills the last process named and cleans up.
_REAPER = (
    'trap "" TERM INT HUP; while read -r line; do pid=$line; done; '
    f'[ -z "$pid" ] || {{ kill -9 "$pid"; rm -f "{_OPENMP_MARKER}${{pid}}_$(id -u)"; }}; rm -rf -- "$@"'
)
_DEVICE = re.compile(r"^\s*(\S+): .*\((\d+) MiB, (\d+) MiB free\)", re.MULTILINE)
_LIST_SECONDS = 120


def find_program(configured: str) -> str:
    if found := shutil.which(os.path.expanduser(configured)):
        return found
    raise StartupError(
        f"A GGUF model needs llama.cpp's server, and {configured} was not found. Install it with "
        "`brew install llama.cpp` or `conda install -c conda-forge llama.cpp`, or from "
        "https://github.com/ggml-org/llama.cpp, and put it on PATH or name it with --llama-server."
    )


def free_device_memory(program: str) -> dict[str, int]:
    """Returns the free bytes of each GPU that llama-server can use, by its name for it."""
    listing = subprocess.run(
        [program, "--list-devices"], capture_output=True, env=_environment(), timeout=_LIST_SECONDS
    )
    devices = _DEVICE.findall(listing.stdout.decode(errors="replace"))
    return {name: int(free) * MIB for name, total, free in devices if int(total)}


def _environment() -> dict[str, str]:
    """Leaves out the variables that would set options which the command line has been checked for."""
    hidden = ("LLAMA_ARG_", "LLAMA_API_", "LLAMA_LOG_")
    return {name: value for name, value in os.environ.items() if not name.startswith(hidden)}


class LlamaProcess:
    def __init__(self, program: str, folders: Sequence[Path]) -> None:
        """The socket goes in the first folder. They are all removed when preheat ends."""
        self.socket = folders[0] / "llama.sock"
        self._program = program
        self._child: subprocess.Popen[bytes] | None = None
        self._output: deque[bytes] = deque(maxlen=12)
        self._reader = threading.Thread()
        # Each in a session of its own, so that Ctrl-C reaches only preheat, which has slots to save first.
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER, "reaper", *folders], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )

    @property
    def pid(self) -> int | None:
        """While it runs."""
        return self._child.pid if self._child and self._child.poll() is None else None

    def start(self, flags: Sequence[str]) -> None:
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
        self._tell_reaper(str(self._child.pid))
        self._output.clear()
        self._reader = threading.Thread(target=self._read, args=[self._child], name="llama-log", daemon=True)
        self._reader.start()

    def kill(self) -> int | None:
        """Returns its exit status. Slots hold nothing that needs an orderly end."""
        child, self._child = self._child, None
        if child is None:
            return None
        child.kill()
        child.wait()
        self._tell_reaper("")
        self._reader.join(1)
        self.socket.unlink(missing_ok=True)
        Path(f"{_OPENMP_MARKER}{child.pid}_{os.getuid()}").unlink(missing_ok=True)
        return child.returncode

    @property
    def cpu_seconds(self) -> float:
        """It is 0 if the process is not running."""
        with suppress(psutil.Error):
            if pid := self.pid:
                times = psutil.Process(pid).cpu_times()
                return times.user + times.system
        return 0.0

    def abort(self) -> None:
        """Ends it as a crash would, for whoever watches `pid` to see."""
        if self._child:
            self._child.kill()

    @property
    def last_output(self) -> str:
        return b"".join(self._output).decode(errors="replace").rstrip()

    def close(self) -> None:
        self.kill()
        if self._reaper.stdin:
            self._reaper.stdin.close()
        self._reaper.wait()

    def _read(self, child: subprocess.Popen[bytes]) -> None:
        if child.stdout:
            with child.stdout:
                for line in child.stdout:
                    self._output.append(line)

    def _tell_reaper(self, pid: str) -> None:
        if self._reaper.stdin:
            with suppress(OSError):
                self._reaper.stdin.write(f"{pid}\n".encode())
