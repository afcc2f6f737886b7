"""The device tier's books. Each page is free, private to one lease, or held for a node of the index."""

import heapq
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Protocol

from preheat.cache.index import Node, PrefixIndex
from preheat.cache.ledger import Ledger


class PageStore(Protocol):
    """The memory behind a pool. Only the thread that owns the device calls it."""

    pages: int

    def copy_page(self, source: int, target: int) -> None: ...


class PagePool:
    def __init__(self, index: PrefixIndex, store: PageStore, page_bytes: int, quotas: Mapping[str, int]) -> None:
        self.store = store
        self.page_bytes = page_bytes
        self.ledger: Ledger[int] = Ledger(index, store.pages * page_bytes, quotas)
        self.in_use: Counter[str] = Counter()
        """For each tenant, the pages that its leases hold, shared or private."""
        # A heap: handing out the lowest first keeps a sequence's pages in runs, which the CPU reads in place.
        self.free = list(range(store.pages))

    def allocate(self, tenant: str, count: int) -> list[int] | None:
        """Private pages, evicting cached ones for them. None, with nothing evicted, if leases hold too many."""
        if count > self.store.pages - self.in_use.total():
            return None
        self.ledger.charge(tenant, count * self.page_bytes)
        self.in_use[tenant] += count
        victims = self.ledger.victims(tenant)
        while len(self.free) < count:
            self.drop(next(victims))
        return [heapq.heappop(self.free) for _ in range(count)]

    def give_back(self, tenant: str, pages: Iterable[int]) -> None:
        for page in pages:
            self.in_use[tenant] -= 1
            self._free(tenant, page)

    def publish(self, node: Node, page: int) -> None:
        """Turn a private page into the node's."""
        self.in_use[node.namespace.tenant] -= 1
        self.ledger.add(node, page)

    def withdraw(self, node: Node) -> None:
        """Make a node's page private again."""
        self.in_use[node.namespace.tenant] += 1
        self.ledger.remove(node)

    def drop(self, node: Node) -> None:
        self._free(node.namespace.tenant, self.ledger.remove(node))

    def move_pin(self, old: Node | None, new: Node | None) -> None:
        if new:
            self.in_use[new.namespace.tenant] += self.ledger.pin(new)
        if old:
            self.in_use[old.namespace.tenant] -= self.ledger.unpin(old)

    def enforce_quota(self, tenant: str) -> None:
        while self.ledger.over_quota(tenant) and (node := self.ledger.victim(tenant)):
            self.drop(node)

    def _free(self, tenant: str, page: int) -> None:
        self.ledger.charge(tenant, -self.page_bytes)
        heapq.heappush(self.free, page)
