"""Ends an engine's process group, and removes what it leaves in shared memory.

If preheat is killed, this file is run as a script, with the group's id and the patterns of its files as arguments. So
it imports nothing of preheat's.
"""

import glob
import os
import sys
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil

# LLVM's OpenMP runtime makes a file of this prefix and the process's and user's ids. A killed process leaves it.
_OPENMP_FILE_PREFIX = "/dev/shm/__KMP_REGISTERED_LIB_"
_EXIT_SECONDS = 30  # a process takes a while to give a GPU's memory back, and the next one needs that
_TRACKER_SECONDS = 3
_POLL_SECONDS = 0.002


def members_of(group: int) -> list[psutil.Process]:
    """Returns the processes of a group, including those whose parent has ended."""
    members = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getpgid(pid) == group:
                members.append(psutil.Process(pid))
    return members


def end_group(group: int, file_patterns: Iterable[str]) -> None:
    """Kills every process of the group, waits for them, and removes the files that match these globs.

    Python's resource tracker is spared for a moment, since it unlinks the others' shared memory once they are gone.
    """
    members = members_of(group)
    _kill([member for member in members if not _is_resource_tracker(member)])
    _wait_for(members, _TRACKER_SECONDS)
    _kill(members_of(group))
    openmp_files = [f"{_OPENMP_FILE_PREFIX}{pid}_{os.getuid()}" for pid in {group, *(each.pid for each in members)}]
    for pattern in (*file_patterns, *openmp_files):
        for path in glob.glob(pattern):
            with suppress(OSError):
                os.unlink(path)


def _is_resource_tracker(process: psutil.Process) -> bool:
    with suppress(psutil.Error):
        return any("multiprocessing.resource_tracker" in word for word in process.cmdline())
    return False


def _kill(processes: list[psutil.Process]) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    _wait_for(processes, _EXIT_SECONDS)


def _wait_for(processes: list[psutil.Process], seconds: float) -> None:
    """Waits without reaping, which would take a child's exit status from its parent."""
    deadline = time.monotonic() + seconds
    while any(map(_is_running, processes)) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _is_running(process: psutil.Process) -> bool:
    """A process whose main thread has ended shows as a zombie, while its other threads still hold its memory."""
    with suppress(psutil.Error):
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    return False


if __name__ == "__main__":
    end_group(int(sys.argv[1]), sys.argv[2].splitlines())
