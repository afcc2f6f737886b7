"""`Tier` is what the cache asks of a tier under the device. To add one, subclass it and list it in `registry.py`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any, Generic

from preheat.cache.context import CacheContext
from preheat.cache.eviction.tier_table import Location, TierTable
from preheat.cache.index.tree import Node
from preheat.cache.tiers.faults import FaultCounter
from preheat.kv_layout import RowLayout, Rows

DEVICE_TIER = "device"
"""This is the name of the top tier, which is the engine's own memory."""

ReadFuture = Future[Sequence[Rows] | None]
"""It gives each page's rows, or None if the tier has lost and dropped the pages. It fails if they may be intact."""


@dataclass(frozen=True)
class TierRead:
    """A read fetches consecutive pages from one tier in one go. It does nothing until it is started."""

    tier: "AnyTier"
    nodes: Sequence[Node]
    seconds: float
    """The read is expected to take this long."""
    start: Callable[[], ReadFuture]
    stored_bytes: int = 0
    """It fetches this many bytes from outside the process."""
    seconds_alone: float = 0
    """`seconds` is its share of the time of several reads that run at once. From its start to its end it takes this."""


class Tier(ABC, Generic[Location]):
    """A tier holds copies of pages within a budget of bytes, and takes a page only if it has the page before.

    Its methods run under the cache's lock and never wait, unless their docstrings say otherwise.
    """

    name: str

    def __init__(self, context: CacheContext, capacity: int) -> None:
        self.context = context
        self.table: TierTable[Location] = TierTable(context, capacity)
        self.faults = FaultCounter()
        self.lower_tiers: Sequence[AnyTier] = ()

    @property
    def details(self) -> Mapping[str, object]:
        """Returns what `/cache/stats` shows the operator of this tier, besides its bytes and hits."""
        return {}

    @property
    def is_queue_full(self) -> bool:
        """Says whether a write would be dropped now, and might not be in a moment."""
        return False

    @property
    def is_behind(self) -> bool:
        """Says whether pages should wait on the device until this tier's write queue has drained."""
        return False

    @property
    def is_queue_half_full(self) -> bool:
        """Says whether checkpoints should wait, so that they leave the rest of the write queue to pages."""
        return False

    def lacks(self, node: Node) -> bool:
        """Says whether the tier has neither this page nor a longer one that starts with the same tokens."""
        locations = self.table.locations
        if node in locations or node.parent is None:
            return False
        if node.chain:  # No page is longer than a whole one.
            return True
        return not any(longer in locations for longer in node.parent.extensions(node.tokens))

    def wants(self, node: Node) -> bool:
        """Says whether the tier lacks this page, and has the one before it."""
        return self.lacks(node) and node.parent is not None and not self.lacks(node.parent)

    def write(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> None:
        """Keeps as many of these consecutive pages as follow on from what the tier holds, and fit."""
        while run := self._next_wanted_run(nodes):
            if not self._write_run(nodes[run], rows[run], layout):
                return

    def make_room(self, tenant: str, size: int, newcomer: Node | None = None) -> bool:
        """Evicts until `size` more bytes of this tenant's fit, and returns whether they do.

        It never evicts from a tenant that is less far over its share than this one. It evicts one of this tenant's
        pinned pages only if a lower tier has that page too, or if `size` is 0, which only enforces the budgets.
        If the room is for the page `newcomer`, it evicts none of this tenant's that is worth more.
        """
        table = self.table

        def may_evict(node: Node) -> bool:
            now = self.context.clock()
            if node.pinned_until > now:
                return not size or any(node in tier.table.locations for tier in self.lower_tiers)
            return newcomer is None or self.context.policy.may_displace(newcomer, node, now)

        table.charge(tenant, size)  # The shares are compared as if the new bytes were there already.
        victims = table.victims_of(tenant, may_evict)
        while table.over_quota(tenant) and (victim := next(victims, None)):
            self.drop(victim)
        if not table.over_quota(tenant):
            victims = (victim.leaf for victim in table.victims(tenant, must_fit=False, may_evict=may_evict))
            while table.used_bytes > table.capacity and (victim := next(victims, None)):
                self.drop(victim)
        fits = table.used_bytes <= table.capacity and not table.over_quota(tenant)
        table.charge(tenant, -size)
        return fits

    @abstractmethod
    def reads(self, nodes: Sequence[Node], layout: RowLayout) -> list[TierRead]:
        """Returns the reads that would fetch these consecutive pages, all of which the tier holds."""

    @abstractmethod
    def drop(self, node: Node) -> None:
        """Removes a page from the table, and frees its room."""

    @abstractmethod
    def _store(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> None:
        """Keeps these consecutive pages, and adds them to the table. Room has been made for them."""

    def _size_bound(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> int:
        """Returns how many bytes of room must be made before these pages are stored."""
        return sum(page.nbytes for page in rows)

    def touch(self, nodes: Sequence[Node]) -> None:
        """Notes that a request has used these pages, whichever tier they came from."""

    def note_declined(self, reads: Sequence[TierRead]) -> None:
        """Notes that a prompt is computed because these reads were expected to take longer."""

    def purge(self, tenant: str | None) -> Future[Any] | None:
        """Deletes what is left of a tenant, or of all, once their pages are dropped. The cache waits for the future."""

    def maintain(self) -> None:
        """Does the tier's upkeep. It is called every few seconds without the lock, and may wait."""

    def measure_reads(self) -> None:
        """Times some reads, so that even the first load is planned from a measurement. It waits, without the lock."""

    def close(self) -> None:
        """Waits for the queued writes, and stops the tier's threads. It is called without the lock."""

    def _next_wanted_run(self, nodes: Sequence[Node]) -> slice | None:
        """Finds the first page that the tier wants, and the lacking pages after it that have the same retention."""
        start = next((position for position, node in enumerate(nodes) if self.wants(node)), None)
        if start is None:
            return None
        end = start + 1
        while end < len(nodes) and self.lacks(nodes[end]) and nodes[end].retention == nodes[start].retention:
            end += 1
        return slice(start, end)

    def _write_run(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> bool:
        """Stores as long a start of a run as fits, and drops the partial pages that it extends.

        Returns whether the whole run fitted.
        """
        parent = nodes[0].parent
        assert parent
        tenant = parent.namespace.tenant
        self.table.protect(parent)  # Making room must not evict the pages that the run follows.
        count = len(nodes)
        while count and not self.make_room(tenant, self._size_bound(nodes[:count], rows[:count], layout), nodes[0]):
            count -= 1
        if count:
            self._store(nodes[:count], rows[:count], layout)
        self.table.unprotect(parent)
        for node in nodes[:count]:
            for shorter in node.shorter_siblings():
                if shorter in self.table.locations:
                    self.drop(shorter)
        return count == len(nodes)


AnyTier = Tier[Any]


def completed_read(rows: Sequence[Rows]) -> ReadFuture:
    """Returns the future of a read whose rows are in memory already."""
    future: ReadFuture = Future()
    future.set_result(rows)
    return future
