"""A `TierTable` records which pages one tier holds and where, what each tenant uses, and what to evict next."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import takewhile
from math import inf
from typing import Generic, NamedTuple, TypeVar

from preheat.cache.context import CacheContext
from preheat.cache.eviction.leaves import Leaves
from preheat.cache.eviction.protection import Protection
from preheat.cache.index.tree import Node, NodeFilter

Location = TypeVar("Location")
"""A location is what a tier needs to find a page's KV: a page number on the device, rows in RAM, or a snapshot."""


class Victim(NamedTuple):
    """A victim is the next leaf to evict."""

    leaf: Node
    lead_bytes: float
    """Its tenant can lose this many bytes before another is further over its share."""


def _any_page(_node: Node) -> bool:
    return True


class TierTable(Generic[Location]):
    """Only a leaf is evicted, which is a page with no child in this tier. So a prefix loses its end before its start.

    Pages are compared only with their own tenant's. Which tenant loses a page depends on the shares alone.
    """

    def __init__(self, context: CacheContext, capacity: int) -> None:
        self.capacity = capacity
        self.used_bytes = 0
        self.bytes_by_tenant: Counter[str] = Counter()
        """Only tenants that have some bytes here are listed."""
        self.locations: dict[Node, Location] = {}
        self.protected = Protection()
        self.evictions: Counter[str] = Counter()
        self.slow_to_evict: Container[Node] = ()
        """These pages are evicted only if their tenant has no other unpinned leaf in sight."""
        self._context = context
        self._quotas = context.quotas
        self._held_children: dict[Node | None, int] = {}
        self._leaves: defaultdict[str, Leaves] = defaultdict(lambda: Leaves(self._is_evictable))  # by tenant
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
        self.add_run([node], [location])

    def add_run(self, run: Sequence[Node], locations: Iterable[Location]) -> None:
        """Records that the tier holds these consecutive pages, of which it had none. The caller charges their bytes."""
        self.locations.update(zip(run, locations, strict=True))
        held_children = self._held_children
        for node in run:
            node.holders += 1
            held_children[node.parent] = held_children.get(node.parent, 0) + 1
        if parent := run[0].parent:
            self._leaves[parent.namespace.tenant].discard(parent)
        self._enqueue(run[-1])

    def remove(self, node: Node) -> Location:
        """Removes a page and returns where it was. If this tier was its last holder, it leaves the index too."""
        return self.remove_run([node])[0]

    def remove_run(self, run: Sequence[Node]) -> list[Location]:
        """Does as `remove` for consecutive pages, of which each but the last has no other child in this tier."""
        leaves = self._leaves[run[0].namespace.tenant]
        leaves.discard(run[-1])
        if self._expendable:
            self.unmark_expendable(run)
        locations = list(map(self.locations.pop, run))
        for node in run:
            node.holders -= 1
        held_children = self._held_children
        for node in run[:-1]:
            del held_children[node]
        parent = run[0].parent
        held_children[parent] -= 1
        if parent and not held_children[parent]:
            del held_children[parent]
            if self._is_evictable(parent):
                leaves.add_uncovered(parent)
        self._context.index.prune(run[-1])
        return locations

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
        return self.protected.add(node)

    def unprotect(self, last_page: Node) -> int:
        """Undoes one call of `protect`. Returns how many pages are no longer protected."""
        freed = self.protected.remove(last_page)
        self._enqueue(last_page)
        return freed

    def victims(self, requester: str, *, must_fit: bool, may_evict: NodeFilter = _any_page) -> Iterator[Victim]:
        """Yields pages to evict for the tenant `requester`, always from the tenant that is furthest over its share.

        Unless the requester must fit, they end once it is furthest over itself and has nothing left to give.
        `may_evict` guards only the requester's pages. The caller removes each page before it asks for the next.
        """
        shares = self.shares({requester, *self.bytes_by_tenant})
        by_spare_bytes = [(shares[tenant] - used, tenant) for tenant, used in self.bytes_by_tenant.items()]
        heapq.heapify(by_spare_bytes)
        victims_by_tenant: dict[str, Iterator[Node]] = {}
        while by_spare_bytes:
            spare_bytes, tenant = by_spare_bytes[0]
            if tenant not in victims_by_tenant:
                victims_by_tenant[tenant] = self.victims_of(tenant, may_evict if tenant == requester else _any_page)
            node = next(victims_by_tenant[tenant], None)
            if node:
                next_spare_bytes, _ = min(by_spare_bytes[1:3], default=(inf, ""))  # A heap's second is one of these.
                yield Victim(node, next_spare_bytes - spare_bytes)
                heapq.heapreplace(by_spare_bytes, (shares[tenant] - self.bytes_by_tenant[tenant], tenant))
            elif tenant == requester and not must_fit:
                return
            else:
                heapq.heappop(by_spare_bytes)

    def victims_of(self, tenant: str, may_evict: NodeFilter = _any_page) -> Iterator[Node]:
        """Yields one tenant's leaves, the least valuable first and the pinned ones last, and counts their evictions.

        They end at the first that fails `may_evict`. The caller removes each page before it asks for the next.
        """
        now = self._context.clock()
        hit_density = self._context.policy.hit_density

        def rank(leaf: Node) -> tuple[bool, float, float]:
            return leaf in self.slow_to_evict, hit_density(leaf, now), leaf.last_used

        while leaf := next((leaf for leaf in self._expendable.get(tenant, ()) if leaf.pinned_until <= now), None):
            self.evictions[tenant] += 1
            yield leaf
        for leaf in takewhile(may_evict, self._leaves[tenant].in_order(rank, now)):
            self.evictions[tenant] += 1
            yield leaf

    def extend_victim(self, leaf: Node, max_pages: float) -> list[Node]:
        """Returns the run that ends with a victim, of the pages that would be evicted right after it, and counts them.

        Those have the leaf's history and so its rank, and nothing but the leaf keeps them in the tier.
        """
        now = self._context.clock()
        run = [leaf]
        node = leaf.parent
        while (
            len(run) + 1 <= max_pages
            and node
            and node.reuse is leaf.reuse
            and node.last_used == leaf.last_used
            and node.pinned_until <= now
            and self._held_children[node] == 1
            and node in self.locations
            and node not in self.protected
            and node not in self.slow_to_evict
        ):
            run.append(node)
            node = node.parent
        self.evictions[leaf.namespace.tenant] += len(run) - 1
        return run[::-1]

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

    def _is_evictable(self, node: Node) -> bool:
        return node in self.locations and node not in self._held_children and node not in self.protected

    def _enqueue(self, node: Node) -> None:
        """Adds a page to its tenant's leaves, if it can be evicted."""
        if self._is_evictable(node):
            self._leaves[node.namespace.tenant].add(node, to_front=False)
