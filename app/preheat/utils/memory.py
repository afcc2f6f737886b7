"""How much of the host's memory this process may still use."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

_CGROUP_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))


@contextmanager
def garbage_collection_paused() -> Iterator[None]:
    """Spares work that makes many objects and no garbage, such as importing, the collector's repeated passes."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def available_memory() -> int:
    """The machine's available bytes, or what is left under a container's limit if that is less."""
    available = psutil.virtual_memory().available
    for path in _CGROUP_LIMITS:
        try:
            limit = int(path.read_text())
        except (OSError, ValueError):  # no such cgroup, or "max"
            continue
        available = min(available, limit - psutil.Process().memory_info().rss)
    return max(available, 0)
