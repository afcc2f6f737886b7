"""The device tier. Each page is free, private to one lease, or held for a node of the index."""

import heapq
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Protocol

from preheat.cache.context import CacheContext
from preheat.cache.device.offload import COPIES_AHEAD, OffloadQueue
from preheat.cache.device.state_pool import StatePool
from preheat.cache.eviction.tier_table import TierTable
from preheat.cache.index.tree import Node
from preheat.cache.tiers.base import AnyTier
from preheat.cache.tiers.read_ahead import CostModel
from preheat.kv_layout import RowLayout, Rows


class PageStore(Protocol):
    """The memory behind a pool. Only the thread that owns the device calls it."""

    pages: int

    def copy_page(self, source: int, target: int) -> None: ...

    def read_pages(self, pages: Sequence[int], widths: Sequence[int]) -> Callable[[], list[Rows]]: ...

    def write_pages(self, pages: Sequence[int], rows: Sequence[Rows]) -> None: ...


class PagePool:
    COPIES_AHEAD = COPIES_AHEAD
    """At most this many calls of `PageStore.read_pages` are under way at once."""

    def __init__(
        self,
        context: CacheContext,
        tiers: Sequence[AnyTier],
        store: PageStore,
        page_bytes: int,
        layout: RowLayout,
        state_pool: StatePool | None,
    ) -> None:
        self.context = context
        self.tiers = tiers
        self.store = store
        self.page_bytes = page_bytes
        self.layout = layout
        self.cost_model = CostModel()
        self.table: TierTable[int] = TierTable(context, store.pages * page_bytes)
        self.in_use: Counter[str] = Counter()
        """For each tenant, the pages that its leases hold, shared or private."""
        # A heap: handing out the lowest first keeps a sequence's pages in runs, which the CPU reads in place.
        self.free = list(range(store.pages))
        self.state_pool = state_pool
        """A hybrid model can resume only where it has a snapshot of its other state."""
        self.offload = OffloadQueue(context, tiers, layout, self._start_read)
        self.table.slow_to_evict = self.offload  # all that waits before such a page must be saved first

    def allocate(self, tenant: str, count: int) -> list[int] | None:
        """Private pages, evicting cached ones for them. None, with nothing evicted, if leases hold too many."""
        if count > self.store.pages - self.in_use.total():
            return None
        self._charge_private(tenant, count)
        try:
            victims = self.table.victims(tenant, must_fit=True)
            while len(self.free) < count:
                self._evict(next(victims))
        except BaseException:  # saving a victim reads the device, which may be lost
            self._charge_private(tenant, -count)
            raise
        return [heapq.heappop(self.free) for _ in range(count)]

    def give_back(self, tenant: str, pages: Sequence[int]) -> None:
        self._charge_private(tenant, -len(pages))
        for page in pages:
            heapq.heappush(self.free, page)

    def publish(self, node: Node, page: int) -> None:
        """Turn a private page into the node's."""
        self.in_use[node.namespace.tenant] -= 1
        self.table.add(node, page)

    def withdraw(self, node: Node) -> int:
        """Make a node's page private again."""
        self.in_use[node.namespace.tenant] += 1
        self.offload.forget(node)
        return self.table.remove(node)

    def drop(self, node: Node) -> None:
        self.give_back(node.namespace.tenant, [self.withdraw(node)])

    def move_guard(self, old: Node | None, new: Node | None) -> None:
        if new:
            self.in_use[new.namespace.tenant] += self.table.guard(new)
        if old:
            self.in_use[old.namespace.tenant] -= self.table.unguard(old)

    def enforce_quota(self, tenant: str) -> None:
        while self.table.over_quota(tenant) and (node := self.table.victim(tenant)):
            self._evict(node)

    def _evict(self, node: Node) -> None:
        while node in self.offload:
            self.offload.advance(wait=True, force=True)
        self.drop(node)

    def _start_read(self, nodes: Sequence[Node]) -> Callable[[], list[Rows]]:
        return self.store.read_pages([self.table.locations[node] for node in nodes], [node.width for node in nodes])

    def _charge_private(self, tenant: str, pages: int) -> None:
        self.in_use[tenant] += pages
        self.table.charge(tenant, pages * self.page_bytes)
