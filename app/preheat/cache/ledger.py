"""One tier's books: which pages it holds and where, what each tenant uses, and what should go next."""

import heapq
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import count
from typing import Generic, TypeVar

from preheat.cache.index import Node, PrefixIndex

Place = TypeVar("Place")


class Ledger(Generic[Place]):
    def __init__(self, index: PrefixIndex, capacity: int, quotas: Mapping[str, int]) -> None:
        self.capacity = capacity
        self.places: dict[Node, Place] = {}
        self.pins: dict[Node, int] = {}
        self.usage: Counter[str] = Counter()
        """Bytes, for each tenant that has any."""
        self.evictions: Counter[str] = Counter()
        self._index = index
        self._quotas = quotas
        self._held_children: dict[Node | None, int] = {}
        # For each tenant, a heap of pages that were leaves. An entry is checked when it comes to the top.
        self._leaves: dict[str, list[tuple[float, int, Node]]] = {}
        self._queued: set[Node] = set()
        self._order = count()

    def charge(self, tenant: str, size: int) -> None:
        self.usage[tenant] += size
        if not self.usage[tenant]:
            del self.usage[tenant]

    def over_quota(self, tenant: str) -> bool:
        return tenant in self._quotas and self.usage[tenant] > self._quotas[tenant]

    def add(self, node: Node, place: Place) -> None:
        self.places[node] = place
        node.holders += 1
        self._held_children[node.parent] = self._held_children.get(node.parent, 0) + 1
        self._offer(node)

    def remove(self, node: Node) -> Place:
        place = self.places.pop(node)
        node.holders -= 1
        self._held_children[node.parent] -= 1
        if node.parent and not self._held_children[node.parent]:
            del self._held_children[node.parent]
            self._offer(node.parent)
        self._index.prune(node)
        if len(self._queued) > 2 * len(self.places) + 64:
            self._drop_stale_entries()
        return place

    def pin(self, node: Node) -> int:
        """Protect a page and its ancestors. Returns how many were not protected before."""
        newly = 0
        while node.parent:
            self.pins[node] = self.pins.get(node, 0) + 1
            if self.pins[node] > 1:
                break
            node, newly = node.parent, newly + 1
        return newly

    def unpin(self, node: Node) -> int:
        """Returns how many pages are no longer protected."""
        tip, freed = node, 0
        while node.parent:
            self.pins[node] -= 1
            if self.pins[node]:
                break
            del self.pins[node]
            node, freed = node.parent, freed + 1
        self._offer(tip)
        return freed

    def victims(self, newcomer: str) -> Iterator[Node]:
        """Pages to evict for `newcomer`, always from the tenant furthest over its share.

        The caller removes each before it asks for the next.
        """
        shares = self.shares({newcomer, *self.usage})
        slack = [(shares[tenant] - used, tenant) for tenant, used in self.usage.items()]
        heapq.heapify(slack)
        while slack:
            tenant = slack[0][1]
            if node := self.victim(tenant):
                yield node
                heapq.heapreplace(slack, (shares[tenant] - self.usage[tenant], tenant))
            else:
                heapq.heappop(slack)

    def victim(self, tenant: str) -> Node | None:
        """The tenant's least valuable leaf, which the caller removes."""
        heap = self._leaves.get(tenant, [])
        while heap:
            rank, _, node = heapq.heappop(heap)
            self._queued.remove(node)
            if self._is_evictable(node) and node.used <= rank:
                self.evictions[tenant] += 1
                return node
            self._offer(node)
        return None

    def shares(self, tenants: set[str]) -> dict[str, float]:
        """Quotas are shares while together they fit, and the others split the rest. Else all split evenly."""
        quotas = {tenant: self._quotas[tenant] for tenant in tenants if tenant in self._quotas}
        if sum(quotas.values()) >= self.capacity:
            quotas = {}
        even = (self.capacity - sum(quotas.values())) / max(len(tenants) - len(quotas), 1)
        return {tenant: quotas.get(tenant, even) for tenant in tenants}

    def _is_evictable(self, node: Node) -> bool:
        return node in self.places and node not in self._held_children and node not in self.pins

    def _offer(self, node: Node) -> None:
        if node not in self._queued and self._is_evictable(node):
            self._queued.add(node)
            heap = self._leaves.setdefault(node.namespace.tenant, [])
            heapq.heappush(heap, (node.used, next(self._order), node))

    def _drop_stale_entries(self) -> None:
        self._queued = {node for node in self._queued if self._is_evictable(node)}
        for heap in self._leaves.values():
            heap[:] = [entry for entry in heap if entry[2] in self._queued]
            heapq.heapify(heap)
