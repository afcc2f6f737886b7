"""A `PagePool` manages one model's KV pages on the device. Each is free, private to one sequence, or published."""

import heapq
from collections import Counter
from collections.abc import Callable, Sequence

from preheat.cache.context import CacheContext
from preheat.cache.device.offload import COPIES_AHEAD, OffloadQueue
from preheat.cache.device.state_pool import StatePool
from preheat.cache.device.stores import PageStore
from preheat.cache.eviction.tier_table import TierTable
from preheat.cache.index.tree import Node
from preheat.cache.tiers.base import AnyTier
from preheat.cache.tiers.cost_model import CostModel
from preheat.kv_layout import RowLayout, Rows


class PagePool:
    """The pool hands out pages, and evicts cached ones to do so. Its callers hold the cache's lock."""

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
        """This counts, for each tenant, the pages that its running sequences hold, shared or private."""
        self.free = list(range(store.pages))
        """This is a heap. Handing out the lowest first keeps a sequence's pages adjacent, to be read in place."""
        self.state_pool = state_pool
        """A model with recurrent state or dropped windows has one, and can resume only at a checkpoint."""
        self.offload = OffloadQueue(context, tiers, layout, self._start_copy)
        # To evict a queued page, all that is queued before it must be offloaded first.
        self.table.slow_to_evict = self.offload.queued

    def allocate(self, tenant: str, count: int) -> list[int] | None:
        """Returns `count` private pages, and evicts cached ones for them.

        Returns None, and evicts nothing, if running sequences hold too many.
        """
        if count > self.store.pages - self.in_use.total():
            return None
        self._charge_private(tenant, count)
        try:
            victims = self.table.victims(tenant, must_fit=True)
            while len(self.free) < count:
                leaf, lead_bytes = next(victims)
                self._evict(leaf, min(count - len(self.free), lead_bytes / self.page_bytes))
        except BaseException:  # Offloading a victim reads the device, which may be lost.
            self._charge_private(tenant, -count)
            raise
        return [heapq.heappop(self.free) for _ in range(count)]

    def give_back(self, tenant: str, pages: Sequence[int]) -> None:
        """Frees private pages."""
        self._charge_private(tenant, -len(pages))
        self._free(pages)

    def publish(self, run: Sequence[Node], pages: Sequence[int]) -> None:
        """Makes private pages those of consecutive nodes, and drops the idle partial pages that they extend."""
        table = self.table
        self.in_use[run[0].namespace.tenant] -= len(run)
        table.add_run(run, pages)
        for node in run:
            for shorter in node.shorter_siblings():
                node.add_last_hidden_states(shorter.last_hidden_states)
                if shorter in table.locations and shorter not in table.protected and shorter not in self.offload:
                    self.drop(shorter)

    def withdraw(self, node: Node) -> int:
        """Makes a node's page private again, and returns its number."""
        self.in_use[node.namespace.tenant] += 1
        self.offload.discard(node)
        return self.table.remove(node)

    def drop(self, node: Node) -> None:
        """Frees a node's page without offloading it."""
        self.give_back(node.namespace.tenant, [self.withdraw(node)])

    def move_protection(self, old: Node | None, new: Node | None) -> None:
        """Protects the prefix that ends with `new` in place of the one that ends with `old`."""
        if new:
            self.in_use[new.namespace.tenant] += self.table.protect(new)
        if old:
            self.in_use[old.namespace.tenant] -= self.table.unprotect(old)

    def enforce_quota(self, tenant: str) -> None:
        """Evicts until a tenant is within its quota, or has only what its running sequences hold.

        Its checkpoints keep what its pages leave of the quota, and at least half.
        """
        quota = self.context.quotas.get(tenant)
        if quota is None:
            return
        used_bytes = self.table.bytes_by_tenant
        if self.state_pool:
            self.state_pool.trim(tenant, max(quota - used_bytes[tenant], quota // 2))
            quota -= self.state_pool.table.bytes_by_tenant[tenant]
        victims = self.table.victims_of(tenant)
        while used_bytes[tenant] > quota and (node := next(victims, None)):
            self._evict(node, (used_bytes[tenant] - quota) / self.page_bytes)

    # The methods below treat the queues of pages and of checkpoints as one. Call them without the lock.

    @property
    def has_unsaved(self) -> bool:
        """Says whether anything is on its way to the lower tiers."""
        return bool(self.offload or (self.state_pool and self.state_pool.offload))

    @property
    def has_deferred(self) -> bool:
        """Says whether any checkpoint is to be offloaded later."""
        return bool(self.state_pool and self.state_pool.deferred)

    def end_deferrals(self, *, only_due: bool) -> None:
        """Queues the checkpoints whose offload was deferred: those that are due, or all, as is needed at shutdown."""
        if self.state_pool and self.state_pool.deferred:
            with self.context.lock:
                if only_due:
                    self.state_pool.end_due_deferrals()
                else:
                    self.state_pool.end_all_deferrals()

    @property
    def offload_lag(self) -> float:
        """Returns how many seconds the oldest page or checkpoint has waited."""
        return max(self.offload.lag, self.state_pool.offload.lag if self.state_pool else 0.0)

    def advance_offload(self, *, wait: bool = False, force: bool = False) -> bool:
        """Does as `OffloadQueue.advance`, and moves a part of a checkpoint too, for which it never waits."""
        moved = self.offload.advance(wait=wait, force=force)
        if self.state_pool:
            moved |= self.state_pool.offload.advance(self.offload, force=force)
        return moved

    def abandon_offload(self) -> None:
        """Gives up on all that is queued, as is needed when the device is lost."""
        self.offload.clear()
        if self.state_pool:
            with self.context.lock:
                self.state_pool.deferred.clear()
            self.state_pool.offload.clear()

    def _evict(self, leaf: Node, max_pages: float) -> None:
        """Frees a victim, after offloading it if it is still queued, and up to `max_pages` in all of its run."""
        while leaf in self.offload:
            self.offload.advance(wait=True, force=True)
        pages = self.table.remove_run(self.table.extend_victim(leaf, max_pages))
        self.table.charge(leaf.namespace.tenant, -len(pages) * self.page_bytes)
        self._free(pages)

    def _free(self, pages: Sequence[int]) -> None:
        for page in pages:
            heapq.heappush(self.free, page)

    def _start_copy(self, nodes: Sequence[Node]) -> Callable[[], list[Rows]]:
        pages = [self.table.locations[node] for node in nodes]
        return self.store.read_pages(pages, [node.num_tokens for node in nodes])

    def _charge_private(self, tenant: str, pages: int) -> None:
        self.in_use[tenant] += pages
        self.table.charge(tenant, pages * self.page_bytes)
