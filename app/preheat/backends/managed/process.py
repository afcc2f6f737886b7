"""Starts and kills an engine's process, and makes sure that it leaves nothing behind."""

import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from preheat.backends.managed import reaper
from preheat.errors import StartupError

# This shell outlives preheat, however preheat ends. Each line of its input is the engine's process id, or is empty if
# none runs. When the input closes, it has reaper.py end that process's group, and removes the folders.
_WATCHER_SCRIPT = (
    'trap "" TERM INT HUP; while read -r line; do pid=$line; done; '
    '[ -z "$pid" ] || "$1" -P "$2" "$pid" "$3"; shift 3; rm -rf -- "$@"'
)
_KEPT_OUTPUT_LINES = 12


class EngineProcess:
    """One model's engine process, which may be started many times, together with the processes that it starts."""

    def __init__(
        self,
        folders: Sequence[Path],
        file_patterns: Sequence[str] = (),
        on_line: Callable[[str], None] = lambda line: None,
    ) -> None:
        """The folders are removed when preheat ends, and the files that match the globs whenever the process has.

        `on_line` is called on another thread, with each line that the engine prints.
        """
        self._file_patterns = file_patterns
        self._on_line = on_line
        self._child: subprocess.Popen[bytes] | None = None
        self._output: deque[str] = deque(maxlen=_KEPT_OUTPUT_LINES)
        self._output_reader = threading.Thread()
        self._kill_lock = threading.Lock()
        # Each child has a session of its own, so that Ctrl-C reaches only preheat, which has state to save first.
        reaper_arguments = [sys.executable, reaper.__file__, "\n".join(file_patterns)]
        self._watcher = subprocess.Popen(
            ["/bin/sh", "-c", _WATCHER_SCRIPT, "reaper", *reaper_arguments, *folders],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )

    @property
    def pid(self) -> int | None:
        """The process's id, or None if it is not running."""
        child = self._child
        return child.pid if child and child.poll() is None else None

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        """Starts the process, in place of any that is running."""
        self.kill()
        try:
            with _stop_signals_blocked():
                self._child = subprocess.Popen(
                    command,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    env=environment,
                    start_new_session=True,
                )
        except OSError as error:
            raise StartupError(f"Cannot run {command[0]}: {error.strerror}.") from error
        self._tell_watcher(self._child.pid)
        self._output.clear()
        self._output_reader = threading.Thread(
            target=self._read_output, args=[self._child], name="engine-log", daemon=True
        )
        self._output_reader.start()

    def kill(self) -> int | None:
        """Kills the process and all that it has started, waits for them, and returns its exit status."""
        with self._kill_lock:
            child, self._child = self._child, None
            if child is None:
                return None
            reaper.end_group(child.pid, self._file_patterns)
            child.wait()
            self._tell_watcher(None)
            self._output_reader.join(timeout=1)
            return child.returncode

    @property
    def cpu_seconds(self) -> float:
        """The CPU time that the process itself has used, or 0 if it is not running."""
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
        return "\n".join(self._output).rstrip()

    def close(self) -> None:
        """Kills the process, and waits until the folders are removed."""
        self.kill()
        if self._watcher.stdin:
            self._watcher.stdin.close()
        self._watcher.wait()

    def _read_output(self, child: subprocess.Popen[bytes]) -> None:
        """Drains the process's output, which would block it once the pipe was full."""
        if child.stdout:
            with child.stdout:
                for raw_line in child.stdout:
                    line = raw_line.decode(errors="replace").rstrip()
                    self._output.append(line)
                    self._on_line(line)

    def _tell_watcher(self, pid: int | None) -> None:
        """Names the process that must be killed if preheat ends now, or says that there is none."""
        line = "\n" if pid is None else f"{pid}\n"
        if self._watcher.stdin:
            with suppress(OSError):
                self._watcher.stdin.write(line.encode())


@contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Blocks the signals that are meant for preheat, in this thread and for good in a child that it starts.

    systemd sends them to every process of a service, but the engine must outlive the drain and the saving of its state.
    Ignoring them would not do, since an engine installs handlers of its own.
    """
    earlier = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM, signal.SIGINT, signal.SIGHUP})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier)
