"""These functions measure the host's memory, and tune how this process uses it."""

import ctypes
import gc
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
_M_ARENA_MAX = -8  # from glibc's malloc.h


def share_one_heap() -> None:
    """Makes all threads allocate from one heap, unless the operator has set `MALLOC_ARENA_MAX`.

    glibc gives each thread a heap of its own, which keeps what was freed in it. A large request may land on any
    worker thread, so the process would grow until every one of those heaps had held the largest.
    """
    if platform.libc_ver()[0] == "glibc" and "MALLOC_ARENA_MAX" not in os.environ:
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


@contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """Spares work that makes many objects and no garbage, such as importing, the collector's repeated passes."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def available_memory() -> int:
    """Returns the machine's available bytes, or what is left under a container's limit if that is less."""
    available = psutil.virtual_memory().available
    for path in _CGROUP_LIMITS:
        try:
            limit = int(path.read_text())
        except (OSError, ValueError):  # there is no such cgroup, or its limit is "max"
            continue
        available = min(available, limit - psutil.Process().memory_info().rss)
    return max(available, 0)
