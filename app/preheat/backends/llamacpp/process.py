"""The llama-server process, in a private folder with its socket and slot files."""

import os
import shutil
import subprocess
import tempfile
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from preheat.errors import StartupError
from preheat.units import GIB

# Outlives preheat, however that ends: its input then closes, and it kills the last process named and cleans up.
_REAPER = (
    'trap "" TERM INT HUP; while read -r line; do pid=$line; done; [ -z "$pid" ] || kill -9 "$pid"; rm -rf -- "$0"'
)
_MEMORY_FOLDER, _ROOM_FOR_SLOTS = "/dev/shm", 4 * GIB


def find_program(configured: str) -> str:
    if found := shutil.which(os.path.expanduser(configured)):
        return found
    raise StartupError(
        f"A GGUF model needs llama.cpp's server, and {configured} was not found. Install it with "
        "`brew install llama.cpp` or `conda install -c conda-forge llama.cpp`, or from "
        "https://github.com/ggml-org/llama.cpp, and put it on PATH or name it with --llama-server."
    )


class LlamaProcess:
    def __init__(self, program: str) -> None:
        self.is_in_memory = in_memory = (
            os.access(_MEMORY_FOLDER, os.W_OK) and shutil.disk_usage(_MEMORY_FOLDER).free >= _ROOM_FOR_SLOTS
        )
        self.folder = Path(tempfile.mkdtemp(prefix="preheat-", dir=_MEMORY_FOLDER if in_memory else None))
        self.socket = self.folder / "llama.sock"
        self._program = program
        self._child: subprocess.Popen[bytes] | None = None
        self._output: deque[bytes] = deque(maxlen=12)
        self._reader = threading.Thread()
        # Each in a session of its own, so that Ctrl-C reaches only preheat, which has slots to save first.
        self._reaper = subprocess.Popen(
            ["/bin/sh", "-c", _REAPER, self.folder], stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )

    @property
    def pid(self) -> int | None:
        """While it runs."""
        return self._child.pid if self._child and self._child.poll() is None else None

    def start(self, flags: Sequence[str]) -> None:
        self.kill()
        # These variables would set options that the command line has been checked for.
        environment = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("LLAMA_ARG_", "LLAMA_API_", "LLAMA_LOG_"))
        }
        try:
            self._child = subprocess.Popen(
                [self._program, *flags],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=environment,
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
        for path in self.folder.iterdir():
            path.unlink(missing_ok=True)
        return child.returncode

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
