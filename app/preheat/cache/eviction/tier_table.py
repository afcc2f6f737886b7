"""A `TierTable` records which pages one tier holds and where, what each tenant uses, and what to evict next."""

import heapq
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from itertools import count
from typing import Generic, TypeVar

from preheat.cache.context import CacheContext
from preheat.cache.eviction.policy import REUSE_CLASSES
from preheat.cache.index.tree import Node, NodeFilter

Location = TypeVar("Location")
"""A location is what a tier needs to find a page's KV: a page number on the device, rows in RAM, or a snapshot."""

_HeapEntry = tuple[float, int, Node]
"""An entry has a leaf's last use or the end of its pin, a serial number that breaks ties, and the leaf."""
_Heap = list[_HeapEntry]

_PINNED_CLASS = REUSE_CLASSES
"""Pinned leaves form one more class, which is evicted last, and the earliest deadline first."""
_SPARE_HEAP_ENTRIES = 64


class TierTable(Generic[Location]):
    """Only a leaf is evicted, which is a page with no child in this tier. So a prefix loses its end before its start.

    Each tenant has a heap of leaves for each reuse class, the oldest on top, and the policy chooses among the tops.
    Using a page does not update its heap: an entry is checked, and queued again if need be, when it reaches the top.
    """

    def __init__(self, context: CacheContext, capacity: int) -> None:
        self.capacity = capacity
        self.used_bytes = 0
        self.bytes_by_tenant: Counter[str] = Counter()
        """Only tenants that have some bytes here are listed."""
        self.locations: dict[Node, Location] = {}
        self.ref_counts: dict[Node, int] = {}
        """These pages are protected from eviction. Each counts its calls of `protect` and its protected children."""
        self.evictions: Counter[str] = Counter()
        self.slow_to_evict: Container[Node] = ()
        """These pages are evicted only if their tenant has no other unpinned leaf on top of a heap."""
        self._context = context
        self._quotas = context.quotas
        self._held_children: dict[Node | None, int] = {}
        self._heaps: dict[tuple[str, int], _Heap] = {}  # The key is a tenant and a class.
        self._in_heaps: set[Node] = set()
        self._serial_numbers = count()
        self._expendable: dict[str, dict[Node, None]] = {}  # Each tenant has an ordered set, the oldest first.

    def charge(self, tenant: str, size: int) -> None:
        """Adds `size` bytes to a tenant's usage. A negative size gives bytes back."""
        self.used_bytes += size
        self.bytes_by_tenant[tenant] += size
        if not self.bytes_by_tenant[tenant]:
            del self.bytes_by_tenant[tenant]

    def over_quota(self, tenant: str, extra_bytes: int = 0) -> bool:
        return tenant in self._quotas and self.bytes_by_tenant[tenant] + extra_bytes > self._quotas[tenant]

    def add(self, node: Node, location: Location) -> None:
        """Records that the tier holds a page. The caller charges its bytes."""
        self.locations[node] = location
        node.holders += 1
        self._held_children[node.parent] = self._held_children.get(node.parent, 0) + 1
        self._enqueue(node)

    def remove(self, node: Node) -> Location:
        """Removes a page and returns where it was. If this tier was its last holder, it leaves the index too."""
        location = self.locations.pop(node)
        node.holders -= 1
        if self._expendable:
            self.unmark_expendable([node])
        self._held_children[node.parent] -= 1
        if node.parent and not self._held_children[node.parent]:
            del self._held_children[node.parent]
            self._enqueue(node.parent)
        self._context.index.prune(node)
        if len(self._in_heaps) > 2 * len(self.locations) + _SPARE_HEAP_ENTRIES:
            self._drop_stale_entries()
        return location

    def mark_expendable(self, leaves: Iterable[Node]) -> None:
        """Makes these leaves the first of their tenant's to be evicted, unless they are pinned."""
        for leaf in leaves:
            if leaf in self.locations:
                self._expendable.setdefault(leaf.namespace.tenant, {})[leaf] = None

    def unmark_expendable(self, leaves: Iterable[Node]) -> None:
        for leaf in leaves:
            self._expendable.get(leaf.namespace.tenant, {}).pop(leaf, None)

    def protect(self, node: Node) -> int:
        """Protects a page and its ancestors from eviction. Returns how many were not protected before."""
        ref_counts = self.ref_counts
        protected_before = len(ref_counts)
        while node.parent and node not in ref_counts:
            ref_counts[node] = 1
            node = node.parent
        if node.parent:
            ref_counts[node] += 1
        return len(ref_counts) - protected_before

    def unprotect(self, last_page: Node) -> int:
        """Undoes one call of `protect`. Returns how many pages are no longer protected."""
        node = last_page
        freed = 0
        while node.parent:
            self.ref_counts[node] -= 1
            if self.ref_counts[node]:
                break
            del self.ref_counts[node]
            node = node.parent
            freed += 1
        self._enqueue(last_page)
        return freed

    def victims(self, requester: str, *, must_fit: bool, may_evict_pinned: NodeFilter | None = None) -> Iterator[Node]:
        """Yields pages to evict for the tenant `requester`, always from the tenant that is furthest over its share.

        Unless the requester must fit, they end once it is furthest over itself and has nothing left to give.
        `may_evict_pinned` guards only the requester's pins. The caller removes each page before it asks for the next.
        """
        shares = self.shares({requester, *self.bytes_by_tenant})
        by_spare_bytes = [(shares[tenant] - used, tenant) for tenant, used in self.bytes_by_tenant.items()]
        heapq.heapify(by_spare_bytes)
        while by_spare_bytes:
            _, tenant = by_spare_bytes[0]
            node = self.victim(tenant, may_evict_pinned if tenant == requester else None)
            if node:
                yield node
                heapq.heapreplace(by_spare_bytes, (shares[tenant] - self.bytes_by_tenant[tenant], tenant))
            elif tenant == requester and not must_fit:
                return
            else:
                heapq.heappop(by_spare_bytes)

    def victim(self, tenant: str, may_evict_pinned: NodeFilter | None = None) -> Node | None:
        """Returns the tenant's least valuable leaf, and counts its eviction. The caller removes it.

        A pinned leaf is chosen last, and only if it passes `may_evict_pinned`, where that is given.
        """
        now = self._context.clock()
        for leaf in self._expendable.get(tenant, ()):
            if leaf.pinned_until <= now:
                self.evictions[tenant] += 1
                return leaf

        heaps = self._refresh_heaps(tenant)
        pinned = heaps.pop(_PINNED_CLASS, None)
        candidates = [heap for heap in heaps.values() if _top(heap) not in self.slow_to_evict] or list(heaps.values())
        if len(candidates) > 1:
            hit_density = self._context.policy.hit_density
            chosen = min(candidates, key=lambda heap: (hit_density(_top(heap), now), heap[0]))
        elif candidates:
            chosen = candidates[0]
        elif pinned and (may_evict_pinned is None or may_evict_pinned(_top(pinned))):
            chosen = pinned
        else:
            return None
        self.evictions[tenant] += 1
        return self._pop(chosen)

    def shares(self, tenants: set[str]) -> dict[str, float]:
        """Returns each tenant's fair share of the capacity, in bytes.

        While the quotas fit together, each is its tenant's share, and the tenants without one split the rest evenly.
        Otherwise all tenants split the capacity evenly.
        """
        quotas = {tenant: self._quotas[tenant] for tenant in tenants if tenant in self._quotas}
        if sum(quotas.values()) >= self.capacity:
            quotas = {}
        even_share = (self.capacity - sum(quotas.values())) / max(len(tenants) - len(quotas), 1)
        return {tenant: quotas.get(tenant, even_share) for tenant in tenants}

    def _refresh_heaps(self, tenant: str) -> dict[int, _Heap]:
        """Queues stale entries again until every top is current. Returns the tenant's heaps that have any, by class."""
        while True:
            heaps = {}
            for heap_class in range(_PINNED_CLASS + 1):
                heap = self._heaps.get((tenant, heap_class))
                if not heap:
                    continue
                time, _, node = heap[0]
                if self._class_and_time(node) != (heap_class, time) or not self._is_evictable(node):
                    self._enqueue(self._pop(heap))
                    break  # The leaf may have moved to a heap that was already checked.
                heaps[heap_class] = heap
            else:
                return heaps

    def _is_evictable(self, node: Node) -> bool:
        return node in self.locations and node not in self._held_children and node not in self.ref_counts

    def _class_and_time(self, node: Node) -> tuple[int, float]:
        """Returns the class of the heap in which a leaf belongs now, and the time that orders it there."""
        if node.pinned_until and node.pinned_until > self._context.clock():
            return _PINNED_CLASS, node.pinned_until
        return node.reuse_class, node.last_used

    def _pop(self, heap: _Heap) -> Node:
        _, _, node = heapq.heappop(heap)
        self._in_heaps.remove(node)
        return node

    def _enqueue(self, node: Node) -> None:
        """Puts a page in its heap, if it can be evicted and is not in one yet."""
        if node not in self._in_heaps and self._is_evictable(node):
            self._in_heaps.add(node)
            heap_class, time = self._class_and_time(node)
            heap = self._heaps.setdefault((node.namespace.tenant, heap_class), [])
            heapq.heappush(heap, (time, next(self._serial_numbers), node))

    def _drop_stale_entries(self) -> None:
        """Rebuilds the heaps without the pages that cannot be evicted, whose entries would otherwise pile up."""
        self._in_heaps = {node for node in self._in_heaps if self._is_evictable(node)}
        for heap in self._heaps.values():
            heap[:] = [(time, serial, node) for time, serial, node in heap if node in self._in_heaps]
            heapq.heapify(heap)


def _top(heap: _Heap) -> Node:
    return heap[0][2]
