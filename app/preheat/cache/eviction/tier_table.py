"""One tier's books: which pages it holds and where, what each tenant uses, and what should go next."""

import heapq
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator
from itertools import count
from typing import Generic, TypeVar

from preheat.cache.context import CacheContext
from preheat.cache.eviction.policy import CLASSES
from preheat.cache.index.tree import Node

Location = TypeVar("Location")

_PINNED = CLASSES  # one more class, which goes last, by deadline


class TierTable(Generic[Location]):
    def __init__(self, context: CacheContext, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self.locations: dict[Node, Location] = {}
        self.guarded: dict[Node, int] = {}
        self.usage: Counter[str] = Counter()
        """Bytes, for each tenant that has any."""
        self.evictions: Counter[str] = Counter()
        self.slow_to_evict: Container[Node] = ()
        """Pages that go only if their tenant has no others to give."""
        self._context = context
        self._quotas = context.quotas
        self._held_children: dict[Node | None, int] = {}
        # For each tenant and class, a heap of pages that were leaves, by age. Each is checked at the top.
        self._leaves: dict[tuple[str, int], list[tuple[float, int, Node]]] = {}
        self._queued: set[Node] = set()
        self._order = count()
        self._condemned: dict[str, dict[Node, None]] = {}  # by tenant, the oldest first

    def charge(self, tenant: str, size: int) -> None:
        self.used += size
        self.usage[tenant] += size
        if not self.usage[tenant]:
            del self.usage[tenant]

    def over_quota(self, tenant: str, more: int = 0) -> bool:
        return tenant in self._quotas and self.usage[tenant] + more > self._quotas[tenant]

    def add(self, node: Node, place: Location) -> None:
        self.locations[node] = place
        node.holders += 1
        self._held_children[node.parent] = self._held_children.get(node.parent, 0) + 1
        self._offer(node)

    def remove(self, node: Node) -> Location:
        place = self.locations.pop(node)
        node.holders -= 1
        if self._condemned:
            self.reprieve([node])
        self._held_children[node.parent] -= 1
        if node.parent and not self._held_children[node.parent]:
            del self._held_children[node.parent]
            self._offer(node.parent)
        self._context.index.prune(node)
        if len(self._queued) > 2 * len(self.locations) + 64:
            self._drop_stale_entries()
        return place

    def condemn(self, leaves: Iterable[Node]) -> None:
        """Makes these leaves the first of their tenant's to be evicted, unless they are pinned."""
        for leaf in leaves:
            if leaf in self.locations:
                self._condemned.setdefault(leaf.namespace.tenant, {})[leaf] = None

    def reprieve(self, leaves: Iterable[Node]) -> None:
        for leaf in leaves:
            self._condemned.get(leaf.namespace.tenant, {}).pop(leaf, None)

    def guard(self, node: Node) -> int:
        """Protect a page and its ancestors. Returns how many were not protected before."""
        guarded, before = self.guarded, len(self.guarded)
        while node.parent and node not in guarded:
            guarded[node], node = 1, node.parent
        if node.parent:
            guarded[node] += 1
        return len(guarded) - before

    def unguard(self, node: Node) -> int:
        """Returns how many pages are no longer protected."""
        tip, freed = node, 0
        while node.parent:
            self.guarded[node] -= 1
            if self.guarded[node]:
                break
            del self.guarded[node]
            node, freed = node.parent, freed + 1
        self._offer(tip)
        return freed

    def victims(self, newcomer: str, *, must_fit: bool, may_go: Callable[[Node], bool] | None = None) -> Iterator[Node]:
        """Pages to evict for `newcomer`, always from the tenant furthest over its share.

        Unless the newcomer must fit, they end where it is furthest over itself, and has nothing left to give.
        `may_go` is for its own pinned pages. The caller removes each before it asks for the next.
        """
        shares = self.shares({newcomer, *self.usage})
        slack = [(shares[tenant] - used, tenant) for tenant, used in self.usage.items()]
        heapq.heapify(slack)
        while slack:
            tenant = slack[0][1]
            if node := self.victim(tenant, may_go if tenant == newcomer else None):
                yield node
                heapq.heapreplace(slack, (shares[tenant] - self.usage[tenant], tenant))
            elif heapq.heappop(slack)[1] == newcomer and not must_fit:
                return

    def victim(self, tenant: str, may_go: Callable[[Node], bool] | None = None) -> Node | None:
        """The tenant's least valuable leaf, which the caller removes. A pinned one must pass `may_go`, if given."""
        now, worth = self._context.clock(), self._context.policy.worth
        for leaf in self._condemned.get(tenant, ()):
            if leaf.pinned_until <= now:
                self.evictions[tenant] += 1
                return leaf
        while True:
            queued = [(kind, heap) for kind in range(CLASSES + 1) if (heap := self._leaves.get((tenant, kind)))]
            stale = next((heap for kind, heap in queued if not self._is_current(heap[0], kind)), None)
            if stale is None:
                break
            self._offer(self._pop(stale))
        heaps = [heap for kind, heap in queued if kind != _PINNED]
        heaps = [heap for heap in heaps if heap[0][2] not in self.slow_to_evict] or heaps
        heaps = heaps or [heap for _, heap in queued if may_go is None or may_go(heap[0][2])]
        if not heaps:
            return None
        self.evictions[tenant] += 1
        return self._pop(min(heaps, key=lambda heap: (worth(heap[0][2], now), heap[0])) if heaps[1:] else heaps[0])

    def shares(self, tenants: set[str]) -> dict[str, float]:
        """Quotas are shares while together they fit, and the others split the rest. Else all split evenly."""
        quotas = {tenant: self._quotas[tenant] for tenant in tenants if tenant in self._quotas}
        if sum(quotas.values()) >= self.capacity:
            quotas = {}
        even = (self.capacity - sum(quotas.values())) / max(len(tenants) - len(quotas), 1)
        return {tenant: quotas.get(tenant, even) for tenant in tenants}

    def _is_evictable(self, node: Node) -> bool:
        return node in self.locations and node not in self._held_children and node not in self.guarded

    def _is_current(self, entry: tuple[float, int, Node], kind: int) -> bool:
        time, _, node = entry
        return self._rank(node) == (kind, time) and self._is_evictable(node)

    def _rank(self, node: Node) -> tuple[int, float]:
        is_pinned = node.pinned_until and node.pinned_until > self._context.clock()
        return (_PINNED, node.pinned_until) if is_pinned else (node.kind, node.used)

    def _pop(self, heap: list[tuple[float, int, Node]]) -> Node:
        node = heapq.heappop(heap)[2]
        self._queued.remove(node)
        return node

    def _offer(self, node: Node) -> None:
        if node not in self._queued and self._is_evictable(node):
            self._queued.add(node)
            kind, time = self._rank(node)
            heapq.heappush(self._leaves.setdefault((node.namespace.tenant, kind), []), (time, next(self._order), node))

    def _drop_stale_entries(self) -> None:
        self._queued = {node for node in self._queued if self._is_evictable(node)}
        for heap in self._leaves.values():
            heap[:] = [entry for entry in heap if entry[2] in self._queued]
            heapq.heapify(heap)
