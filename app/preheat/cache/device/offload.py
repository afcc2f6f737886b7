"""Writes a pool's pages to the lower tiers, off the requests' path."""

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import filterfalse, islice
from typing import NamedTuple

from preheat.cache.context import CacheContext
from preheat.cache.index.tree import Node
from preheat.cache.tiers.base import AnyTier
from preheat.kv_layout import RowLayout, Rows
from preheat.utils.executor import DaemonExecutor

COPIES_AHEAD = 4  # runs being copied at once
_WAIT_FOR_TIER = 5.0  # seconds that pages wait on the device for a tier that is behind
_copier = DaemonExecutor("page-copy", 1)

StartRead = Callable[[Sequence[Node]], Callable[[], list[Rows]]]


class _Copy(NamedTuple):
    run: list[Node]
    rows: Future[list[Rows]]


class OffloadQueue:
    """A page is waiting, then being copied, then saved. Until then it must stay in the pool, or be forgotten."""

    def __init__(
        self, context: CacheContext, tiers: Sequence[AnyTier], layout: RowLayout, start_read: StartRead
    ) -> None:
        self._context = context
        self._tiers = tiers
        self._layout = layout
        self._start_read = start_read
        self._waiting: OrderedDict[Node, float] = OrderedDict()  # parents first, with the time since when
        self._copying: set[Node] = set()
        self._copies: deque[_Copy] = deque()

    def __contains__(self, node: object) -> bool:
        return node in self._waiting or node in self._copying

    def __bool__(self) -> bool:
        return bool(self._waiting or self._copies)

    @property
    def lag(self) -> float:
        """How long the oldest page has waited."""
        with self._context.lock:
            return time.monotonic() - next(iter(self._waiting.values())) if self._waiting else 0.0

    def add(self, path: Sequence[Node]) -> None:
        now = time.monotonic()
        lacking = {
            node
            for tier in self._tiers
            for node in filterfalse(tier.table.locations.__contains__, path)
            if tier.lacks(node)
        }
        for node in path:
            if node in lacking and node not in self:
                self._waiting[node] = now

    def forget(self, node: Node) -> None:
        self._waiting.pop(node, None)
        self._copying.discard(node)

    def clear(self) -> None:
        with self._context.lock:
            self._waiting.clear()
            self._copying.clear()
            self._copies.clear()

    def advance(self, *, wait: bool = False, force: bool = False) -> bool:
        """Hand finished copies to the tiers, and start one more. Returns whether anything moved.

        With `wait`, it waits for a copy. With `force`, it does not hold back for a tier that is behind, which then
        drops the pages.
        """
        with self._context.lock:
            held_up = not force and any(tier.is_behind for tier in self._tiers) and self.lag < _WAIT_FOR_TIER
            started = not held_up and len(self._copies) < COPIES_AHEAD and self._start_copy()
        finished = False
        while self._copies and (self._copies[0].rows.done() or (wait and not finished)):
            self._finish(self._copies.popleft())
            finished = True
        return started or finished

    def _start_copy(self) -> bool:
        run: list[Node] = []
        for node in islice(self._waiting, self._layout.run_pages):
            if run and node.parent is not run[-1]:
                break
            run.append(node)
        # The rest of a prompt that no tier had room for need not be read.
        if run and (run[0].parent in self._copying or any(tier.wants(node) for tier in self._tiers for node in run)):
            self._copies.append(_Copy(run, _copier.submit(self._start_read(run))))
            self._copying.update(run)
        for node in run:
            del self._waiting[node]
        return bool(run)

    def _finish(self, copy: _Copy) -> None:
        rows = copy.rows.result()
        with self._context.lock:
            kept = next((at for at, node in enumerate(copy.run) if node not in self._copying), len(copy.run))
            self._copying.difference_update(copy.run)
            for tier in self._tiers if kept else ():
                tier.write(copy.run[:kept], rows[:kept], self._layout)
