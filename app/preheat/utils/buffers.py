"""A `BufferPool` reuses large buffers. Memory that is new costs a page fault and a clearing for every page of it."""

import weakref
from collections import deque
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from preheat.utils.units import MIB

_GRANULE_BYTES = 2 * MIB


class BufferPool:
    """A buffer comes back by itself, once the last view of it has gone. Any thread may call the pool."""

    def __init__(self, max_idle: int) -> None:
        self._idle: deque[NDArray[np.uint8]] = deque(maxlen=max_idle)

    def take(self, size: int) -> memoryview:
        """Returns so many bytes, which may hold what an earlier caller left in them."""
        if size < _GRANULE_BYTES:  # The allocator reuses these well enough.
            return np.empty(size, np.uint8).data
        memory = None
        with suppress(IndexError):
            memory = self._idle.pop()
        if memory is None or len(memory) < size:
            # NumPy asks the system for huge pages, which fill faster than the memory of a `bytes`.
            memory = np.empty(-(-size // _GRANULE_BYTES) * _GRANULE_BYTES, np.uint8)
        lent = memory[:size]
        weakref.finalize(lent, self._idle.append, memory)
        return lent.data

    def trim(self) -> None:
        """Frees the buffers that are not in use."""
        self._idle.clear()
