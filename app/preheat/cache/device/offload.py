"""The `OffloadQueue` copies a pool's pages to the lower tiers in the background, so that no request waits for it."""

import time
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from itertools import filterfalse, islice, takewhile
from operator import attrgetter
from typing import NamedTuple

from preheat.cache.context import CacheContext
from preheat.cache.index.tree import Node
from preheat.cache.tiers.base import AnyTier
from preheat.kv_layout import RowLayout, Rows
from preheat.utils.executor import DaemonExecutor

COPIES_AHEAD = 4
"""At most this many runs of pages are being copied off the device at once."""
MAX_TIER_WAIT_SECONDS = 5.0
"""Pages wait on the device for this long for a tier that is behind."""

copy_thread = DaemonExecutor("page-copy", 1)

StartCopy = Callable[[Sequence[Node]], Callable[[], list[Rows]]]
"""It starts to copy these pages off the device, and returns a function that waits for their rows."""


class _Copy(NamedTuple):
    """This is a run of consecutive pages on its way from the device to the host."""

    nodes: list[Node]
    rows: Future[list[Rows]]


class OffloadQueue:
    """A page first waits, is then copied to the host, and is then written to the tiers.

    While a page is in the queue, its pool must keep it or `discard` it.
    """

    def __init__(
        self, context: CacheContext, tiers: Sequence[AnyTier], layout: RowLayout, start_copy: StartCopy
    ) -> None:
        self.queued: set[Node] = set()
        """These pages are waiting or being copied."""
        self._context = context
        self._tiers = tiers
        self._layout = layout
        self._start_copy = start_copy
        self._waiting_since: OrderedDict[Node, float] = OrderedDict()  # Parents come before their children.
        self._copies: deque[_Copy] = deque()

    def __contains__(self, node: object) -> bool:
        return node in self.queued

    def __bool__(self) -> bool:
        return bool(self._waiting_since or self._copies)

    @property
    def lag(self) -> float:
        """Returns how many seconds the oldest page has waited."""
        with self._context.lock:
            if not self._waiting_since:
                return 0.0
            return time.monotonic() - next(iter(self._waiting_since.values()))

    def add(self, path: Sequence[Node]) -> None:
        """Queues the pages of a path that some lower tier lacks."""
        now = time.monotonic()
        lacking: set[Node] = set()
        for tier in self._tiers:
            # After a hit the tier holds nearly every page, and this filter is much faster than `lacks`.
            absent = filterfalse(tier.table.locations.__contains__, path)
            lacking.update(filter(tier.lacks, absent))
        lacking = lacking - self.queued
        self.queued |= lacking
        for node in sorted(lacking, key=attrgetter("depth")):
            self._waiting_since[node] = now

    def discard(self, node: Node) -> None:
        """Takes a page out of the queue. If it is being copied, it and the rest of its run will not be written."""
        self._waiting_since.pop(node, None)
        self.queued.discard(node)

    def clear(self) -> None:
        """Gives up on every queued page, as is needed when the device is lost."""
        with self._context.lock:
            self._waiting_since.clear()
            self.queued.clear()
            self._copies.clear()

    def advance(self, *, wait: bool = False, force: bool = False) -> bool:
        """Starts one more copy, and writes the finished ones to the tiers. Returns whether anything moved.

        With `wait`, it waits for the oldest copy. With `force`, it does not hold pages back for a tier that is behind,
        and that tier then drops them.
        """
        started = False
        with self._context.lock:
            if len(self._copies) < COPIES_AHEAD and (force or not self._should_wait_for_a_tier()):
                started = self._start_next_run()
        finished = False
        while self._copies and (self._copies[0].rows.done() or (wait and not finished)):
            self._write_to_tiers(self._copies.popleft())
            finished = True
        return started or finished

    def _is_copying(self, node: Node | None) -> bool:
        return node in self.queued and node not in self._waiting_since

    def _should_wait_for_a_tier(self) -> bool:
        return any(tier.is_behind for tier in self._tiers) and self.lag < MAX_TIER_WAIT_SECONDS

    def _start_next_run(self) -> bool:
        """Starts to copy the oldest run of consecutive pages. Returns whether any page was waiting."""
        run: list[Node] = []
        for node in islice(self._waiting_since, self._layout.run_pages):
            if run and node.parent is not run[-1]:
                break
            run.append(node)
        if not run:
            return False
        # If no tier had room for the start of a prompt, none wants the rest, and that is not copied.
        if self._is_copying(run[0].parent) or any(tier.wants(node) for tier in self._tiers for node in run):
            self._copies.append(_Copy(run, copy_thread.submit(self._start_copy(run))))
        else:
            self.queued.difference_update(run)
        for node in run:
            del self._waiting_since[node]
        return True

    def _write_to_tiers(self, copy: _Copy) -> None:
        """Waits for a copy, and writes its pages up to the first that was discarded meanwhile."""
        rows = copy.rows.result()
        with self._context.lock:
            nodes = list(takewhile(self._is_copying, copy.nodes))
            self.queued.difference_update(filterfalse(self._waiting_since.__contains__, copy.nodes))
            if nodes:
                for tier in self._tiers:
                    tier.write(nodes, rows[: len(nodes)], self._layout)
