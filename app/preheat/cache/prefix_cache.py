"""The cache's one owner: every change to the index and the tiers' books happens under its lock."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from preheat.cache.identity import Namespace, pack_tokens
from preheat.cache.index import PrefixIndex
from preheat.cache.lease import Lease
from preheat.cache.pool import PagePool, PageStore


@dataclass(frozen=True)
class PageCounts:
    total: int
    free: int
    cached: int
    in_use: int


@dataclass(frozen=True)
class TierUsage:
    bytes: int
    capacity_bytes: int
    evictions: int


class PrefixCache:
    def __init__(self, quotas: Mapping[str, int], clock: Callable[[], float] = time.time) -> None:
        self.lock = threading.RLock()
        self.index = PrefixIndex()
        self.clock = clock
        self._quotas = quotas
        self._pools: list[PagePool] = []

    def add_pool(self, store: PageStore, page_bytes: int) -> PagePool:
        """Add one model's pages to the device tier."""
        self._pools.append(PagePool(self.index, store, page_bytes, self._quotas))
        return self._pools[-1]

    def cached_length(self, pool: PagePool, namespace: Namespace, tokens: Sequence[int]) -> int:
        with self.lock:
            return self.index.match(namespace, pack_tokens(tokens), pool.ledger.places).length

    def lease(self, pool: PagePool, namespace: Namespace, tokens: Sequence[int]) -> Lease | None:
        """The longest cached prefix, and room for the rest. None if other leases leave too little."""
        with self.lock:
            match = self.index.match(namespace, pack_tokens(tokens), pool.ledger.places)
            now = self.clock()
            for node in match.nodes:
                node.used = now
            lease = Lease(self, pool, namespace, match)
            return lease if lease.take(match, len(tokens)) else None

    def pages(self, tenant: str | None = None) -> PageCounts:
        """Of the device tier. To a tenant, every page that is not its own looks free."""
        with self.lock:
            total = sum(pool.store.pages for pool in self._pools)
            held = sum(_of(pool.ledger.usage, tenant) // pool.page_bytes for pool in self._pools)
            in_use = sum(_of(pool.in_use, tenant) for pool in self._pools)
        return PageCounts(total, total - held, held - in_use, in_use)

    def tiers(self, tenant: str | None = None) -> dict[str, TierUsage]:
        with self.lock:
            ledgers = [pool.ledger for pool in self._pools]
            return {
                "device": TierUsage(
                    sum(_of(ledger.usage, tenant) for ledger in ledgers),
                    sum(ledger.capacity for ledger in ledgers),
                    sum(_of(ledger.evictions, tenant) for ledger in ledgers),
                )
            }


def _of(counts: Mapping[str, int], tenant: str | None) -> int:
    return sum(counts.values()) if tenant is None else counts.get(tenant, 0)
