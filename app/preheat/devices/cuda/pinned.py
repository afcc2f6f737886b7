"""Pinned memory for pages on the host, which the card reads and writes directly, at ten times the usual speed.

Pages that come off the card stay in it for as long as the RAM tier keeps them. A hit there then takes no copy on the
host, which would be slower than the copy to the card.
"""

import logging
import mmap
import weakref
from collections import deque
from contextlib import suppress
from functools import cache

import numpy as np
import torch

from preheat.devices.base import Bytes
from preheat.devices.cuda.context import Context, Tensor
from preheat.kv_layout import PAGE_SIZE, PageMemory
from preheat.utils.executor import DaemonExecutor

logger = logging.getLogger(__name__)

_SPARE_SLABS = 4
_unpinning_thread = DaemonExecutor("unpin", 1)


class Slab:
    """Room for a run of pages. Pinning is slow, so it is done for many at once. The slab goes with its last page."""

    def __init__(self, context: Context, pages: int, page_bytes: int) -> None:
        mapping = mmap.mmap(-1, pages * page_bytes, flags=mmap.MAP_PRIVATE)
        with suppress(OSError):  # Huge pages are only faster, and a kernel may be built without them.
            mapping.madvise(mmap.MADV_HUGEPAGE)
        memory = np.frombuffer(mapping, np.uint8)
        # The driver would touch every page too, but while it holds up the launches of other threads.
        memory[:: mmap.PAGESIZE] = 0
        self.pages: Tensor = torch.from_numpy(memory).view(pages, page_bytes)
        self.address: int = memory.ctypes.data
        self.free = list(range(pages))
        if not context.is_interpreted and _pin(memory):
            # The last page may be dropped under the cache's lock, and unpinning waits for the card.
            weakref.finalize(self, _unpinning_thread.submit, _unpin, memory).atexit = False


class PinnedPage(PageMemory):
    """One page's place in a slab. It is the `base` of the page's rows, and is free again once those are dropped."""

    __slots__ = ("_page_bytes", "index", "slab")

    def __init__(self, slab: Slab, index: int, page_bytes: int) -> None:
        self.slab = slab
        self.index = index
        self._page_bytes = page_bytes

    def __del__(self) -> None:
        self.slab.free.append(self.index)

    @property
    def __array_interface__(self) -> dict[str, object]:
        address = self.slab.address + self.index * self._page_bytes
        shape = (PAGE_SIZE, self._page_bytes // PAGE_SIZE)
        return {"version": 3, "typestr": "|u1", "shape": shape, "data": (address, False)}

    def rows(self) -> Bytes:
        return np.asarray(self)


class PinnedPages:
    """Hands out pages of one size, to one thread at a time. Any thread may drop them."""

    def __init__(self, context: Context, page_bytes: int, pages_per_slab: int) -> None:
        self._context = context
        self._page_bytes = page_bytes
        self._pages_per_slab = pages_per_slab
        self._slabs: weakref.WeakSet[Slab] = weakref.WeakSet()
        # These stay even when they are empty, so that pages which only pass through to a disk need no new slab.
        self._newest: deque[Slab] = deque(maxlen=_SPARE_SLABS)

    def take(self, count: int) -> list[PinnedPage]:
        """Returns so many pages. Where they can be, they are consecutive, so that one copy moves them all."""
        pages: list[PinnedPage] = []
        with_room = [slab for slab in self._slabs if slab.free]
        with_room.sort(key=lambda slab: len(slab.free))
        while len(pages) < count:
            slab = with_room.pop() if with_room else self._add_slab()
            indices = sorted(slab.free.pop() for _ in range(min(count - len(pages), len(slab.free))))
            pages += [PinnedPage(slab, index, self._page_bytes) for index in indices]
        return pages

    def _add_slab(self) -> Slab:
        slab = Slab(self._context, self._pages_per_slab, self._page_bytes)
        self._slabs.add(slab)
        self._newest.append(slab)
        return slab


def _pin(memory: Bytes) -> bool:
    """Returns whether the driver has pinned the memory. Copies work either way."""
    is_pinned = int(torch.cuda.cudart().cudaHostRegister(memory.ctypes.data, memory.nbytes, 0)) == 0
    if not is_pinned:
        _warn_once()
    return is_pinned


def _unpin(memory: Bytes) -> None:
    torch.cuda.cudart().cudaHostUnregister(memory.ctypes.data)


@cache
def _warn_once() -> None:
    logger.warning("The driver pins no more memory, so some hits from the RAM tier will be slower")
