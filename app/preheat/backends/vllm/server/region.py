"""Sizes vLLM's offloading region: the shared memory through which all KV passes between the GPU and preheat."""

import math
import os
import shutil

from preheat.backends.vllm.server.flags import REGION_SIZE, Flags
from preheat.config import Settings
from preheat.errors import StartupError
from preheat.utils.memory import available_memory
from preheat.utils.units import GIB, MIB, format_size

SHARED_MEMORY = "/dev/shm"

_MAX_DEFAULT_BYTES = 32 * GIB  # vLLM pins all of it as it starts
_MIN_DEFAULT_BYTES = 128 * MIB
_MEMORY_SHARE = 1 / 8  # the RAM tier, which has quotas and purges, takes a quarter of what is then left
_SHARED_MEMORY_SHARE = 3 / 4  # vLLM's ranks and other programs need some too
_ADVICE = f"In a container, raise --shm-size or mount a larger {SHARED_MEMORY}."


def region_bytes(flags: Flags, settings: Settings, engines: int) -> int:
    """Returns the size that the operator has given, or else one that leaves room for so many `engines` in all."""
    try:
        free = shutil.disk_usage(SHARED_MEMORY).free
    except OSError as error:
        raise StartupError(f"vLLM needs {SHARED_MEMORY}, which only Linux has: {error.strerror}.") from error
    if not os.access(SHARED_MEMORY, os.W_OK):
        raise StartupError(f"vLLM's KV passes through {SHARED_MEMORY}, which cannot be written. Mount a tmpfs there.")
    if flags.has(REGION_SIZE):
        size = _parse_gibibytes(flags.value(REGION_SIZE) or "")
        if size > free:
            raise StartupError(
                f"vLLM's {REGION_SIZE} asks for {format_size(size)}, and {SHARED_MEMORY} has {format_size(free)} free. "
                + _ADVICE
            )
        return size
    room = int(free * _SHARED_MEMORY_SHARE / engines)
    if room < _MIN_DEFAULT_BYTES:
        raise StartupError(f"vLLM's KV passes through {SHARED_MEMORY}, which has only {format_size(free)}. {_ADVICE}")
    memory = int((available_memory() - (settings.ram_cache or 0)) * _MEMORY_SHARE / engines)
    return min(max(memory, _MIN_DEFAULT_BYTES), room, _MAX_DEFAULT_BYTES)


def _parse_gibibytes(text: str) -> int:
    try:
        gibibytes = float(text)
    except ValueError:
        gibibytes = math.nan
    if not 0 < gibibytes < math.inf:
        raise StartupError(f"vLLM's {REGION_SIZE} takes a number of GiB above 0, such as 16, and not {text!r}.")
    return int(gibibytes * GIB)
