"""What the cache asks of a tier. Methods run under the cache's lock, and never wait, unless they say so."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Generic

from preheat.cache.context import CacheContext
from preheat.cache.eviction.tier_table import Location, TierTable
from preheat.cache.index.tree import PAGE_BYTES, Node
from preheat.cache.tiers.faults import Faults
from preheat.cache.write_options import Retention
from preheat.kv_layout import RowLayout, Rows


@dataclass(frozen=True)
class Read:
    """Consecutive pages that a tier fetches in one go."""

    tier: "AnyTier"
    nodes: Sequence[Node]
    seconds: float
    """How long it should take."""
    start: Callable[[], Future[Sequence[Rows] | None]]
    """Gives each page's rows; or None, once the tier no longer claims them; or fails, if they may yet be there."""


class Tier(ABC, Generic[Location]):
    name: str

    def __init__(self, context: CacheContext, capacity: int) -> None:
        self.context = context
        self.table: TierTable[Location] = TierTable(context, capacity)
        self.faults = Faults()
        self.below: Sequence[AnyTier] = ()

    @property
    def details(self) -> Mapping[str, object]:
        """What the operator's figures show besides bytes and hits."""
        return {}

    @property
    def is_behind(self) -> bool:
        """Says whether pages should wait on the device for its queue to drain."""
        return False

    @property
    def is_queue_full(self) -> bool:
        """Says whether a write would be dropped now, and might not be in a moment."""
        return self.is_behind

    def lacks(self, node: Node) -> bool:
        """Whether it has neither this page nor a longer one that starts like it."""
        locations = self.table.locations
        if node in locations or node.parent is None:
            return False
        return not any(longer in locations for longer in node.parent.extensions(node.tokens))

    def wants(self, node: Node) -> bool:
        """Whether it lacks this page, and has the one before."""
        return self.lacks(node) and node.parent is not None and not self.lacks(node.parent)

    def write(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> None:
        """Keep as many of these consecutive pages as follow on from what it holds, and fit."""
        while (first := next((at for at, node in enumerate(nodes) if self.wants(node)), None)) is not None:
            alike = takewhile(lambda node: self.lacks(node) and node.retention == nodes[first].retention, nodes[first:])
            last = first + len(list(alike))
            if not self._write_run(nodes[first:last], rows[first:last], layout):
                return

    def _write_run(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> bool:
        """Returns whether all of it fitted."""
        parent, count = nodes[0].parent or nodes[0], len(nodes)
        self.table.guard(parent)
        while count and not self.make_room(parent.namespace.tenant, self._size(nodes[:count], rows[:count], layout)):
            count -= 1
        if count:
            self._keep(nodes[:count], rows[:count], layout)
        self.table.unguard(parent)
        for shorter in (shorter for node in nodes[:count] for shorter in node.shorter_siblings()):
            if shorter in self.table.locations:
                self.drop(shorter)
        return count == len(nodes)

    def _enter_pages(
        self, parent: Node, tokens: bytes, place: Location, held: list[Node], used: float, retention: Retention
    ) -> list[Node]:
        """Put a snapshot's pages in the index, and return them. Those that are new to this tier also go into `held`."""
        nodes, node = [], parent
        for at in range(0, len(tokens), PAGE_BYTES):
            nodes.append(node := self.context.index.add(node, tokens[at : at + PAGE_BYTES]))
            node.used, node.retention = max(node.used, used), retention.widened(node.retention)
            if node not in self.table.locations:
                self.table.add(node, place)
                held.append(node)
        return nodes

    def make_room(self, tenant: str, size: int) -> bool:
        """Evict until `size` more bytes fit, but never from a tenant that is less over its share than this one.

        Nor does it break this one's pins, unless the budget is exceeded as it is.
        """
        table = self.table

        def may_go(pinned: Node) -> bool:
            return not size or any(pinned in tier.table.locations for tier in self.below)

        table.charge(tenant, size)
        while table.over_quota(tenant) and (node := table.victim(tenant, may_go)):
            self.drop(node)
        victims = table.victims(tenant, must_fit=False, may_go=may_go)
        while not table.over_quota(tenant) and table.used > table.capacity and (node := next(victims, None)):
            self.drop(node)
        fits = table.used <= table.capacity and not table.over_quota(tenant)
        table.charge(tenant, -size)
        return fits

    @abstractmethod
    def reads(self, nodes: Sequence[Node], layout: RowLayout) -> list[Read]:
        """How to fetch these consecutive pages, which it holds."""

    @abstractmethod
    def drop(self, node: Node) -> None: ...

    @abstractmethod
    def _size(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> int:
        """The most bytes that keeping these pages can take."""

    @abstractmethod
    def _keep(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> None:
        """Enter the pages in the ledger. There is room."""

    def touch(self, nodes: Sequence[Node]) -> None:
        """A request has used these pages, wherever it found them."""

    def purge(self, tenant: str | None) -> Future[Any] | None:
        """The tenant's pages, or all, have been dropped. Drop whatever else is left of them."""

    def maintain(self) -> None:
        """Called every few seconds, without the lock. It may wait."""

    def close(self) -> None:
        """Called without the lock. It waits for writes."""


AnyTier = Tier[Any]


def ready(rows: Sequence[Rows] | None) -> Future[Sequence[Rows] | None]:
    future: Future[Sequence[Rows] | None] = Future()
    future.set_result(rows)
    return future
