"""The cache as backends and the gateway see it."""

import threading
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import filterfalse
from typing import Any, NamedTuple

from preheat.cache.context import CacheContext
from preheat.cache.device.lease import Lease
from preheat.cache.device.page_pool import PagePool, PageStore
from preheat.cache.device.pending_load import PendingLoad
from preheat.cache.device.resuming import deepest_states, plan_loading, ready
from preheat.cache.device.state_pool import StatePool, StatePoolSize
from preheat.cache.eviction.tier_table import TierTable
from preheat.cache.index.lookup import LookupResult, continuation
from preheat.cache.index.tree import Match, Node
from preheat.cache.purge_token import PurgeToken
from preheat.cache.tiers.base import AnyTier
from preheat.cache.tiers.read_ahead import ReadAhead
from preheat.cache.tiers.registry import TIER_NAMES
from preheat.cache.write_options import WriteOptions
from preheat.identity import Namespace
from preheat.kv_layout import PAGE_SIZE, RowLayout
from preheat.utils.tokens import pack_tokens

_PURGE_SECONDS = 60
_UPKEEP_SECONDS = 2.0
_SLICE = 4096  # pages that a long job handles before it lets go of the lock


@dataclass(frozen=True)
class PageCounts:
    total: int
    free: int
    cached: int
    in_use: int


@dataclass(frozen=True)
class PinCounts:
    active: int
    broken: int


@dataclass(frozen=True)
class TierUsage:
    bytes: int
    capacity_bytes: int
    evictions: int
    details: Mapping[str, object] = field(default_factory=dict)


class Holdings(NamedTuple):
    """This is what the cache holds of one tenant, or of all."""

    pages: PageCounts
    tiers: dict[str, TierUsage]
    """Every tier is here, in the order of `TIER_NAMES`, with zeros for one that is off."""
    pins: PinCounts


class PrefixCache:
    """Any thread may call it. A call can wait for the lock, so the event loop calls it from a thread."""

    def __init__(self, context: CacheContext, tiers: Sequence[AnyTier] = ()) -> None:
        self.context = context
        self.tiers = tuple(tiers)
        """These are the tiers under the device, the fastest first."""
        self._pools: list[PagePool] = []
        self._closed = threading.Event()

    def add_pool(
        self, store: PageStore, page_bytes: int, layout: RowLayout, states: StatePoolSize | None = None
    ) -> PagePool:
        """Adds one model's pages to the device tier, and its checkpoints if it is a hybrid model."""
        state_pool = StatePool(self.context, self.tiers, *states) if states else None
        self._pools.append(PagePool(self.context, self.tiers, store, page_bytes, layout, state_pool))
        return self._pools[-1]

    @property
    def has_lower_tiers(self) -> bool:
        return bool(self.tiers)

    @property
    def max_age(self) -> float:
        """Nothing may be kept for more than this many seconds after its last use."""
        return self.context.max_age

    def purge_token(self, tenant: str) -> PurgeToken:
        """Take one when a request begins, and store nothing of it once the token is out of date."""
        return self.context.purges.token(tenant)

    def count_broken_pins(self, tenant: str, write_options: WriteOptions) -> None:
        """Records that a request's pins could not be kept, because its engine stored nothing."""
        with self.context.lock:
            self.context.pins.broken[tenant] += len(write_options.pins)

    def holdings(self, tenants: Iterable[str | None]) -> dict[str | None, Holdings]:
        """Returns each tenant's figures at one moment, so that they add up to those of None, which stands for all."""
        found = {}
        with self.context.lock:
            for tenant in tenants:
                tiers = dict.fromkeys(TIER_NAMES, TierUsage(0, 0, 0)) | self.usage(tenant)
                found[tenant] = Holdings(self.pages(tenant), tiers, self.pins(tenant))
        return found

    def faults(self) -> dict[str, Counter[Any]]:
        """Returns how often each fault has happened, by tier."""
        return {tier.name: +tier.faults.counts for tier in self.tiers}

    def match(self, namespace: Namespace, tokens: Sequence[int], pool: PagePool | None = None) -> Match:
        """The longest cached prefix, in any tier or in one pool. It changes nothing."""
        with self.context.lock:
            usable = self.context.fresh(pool.table.locations if pool else None)
            return self.context.index.match(namespace, pack_tokens(tokens), usable)

    def resumable(self, pool: PagePool, namespace: Namespace, tokens: Sequence[int]) -> int:
        """How many of the tokens a lease would find ready on the device."""
        with self.context.lock:
            return ready(pool, namespace, tokens, self.match(namespace, tokens, pool))[0].length

    def find(
        self, namespace: Namespace, tokens: Sequence[int], pool: PagePool | None = None, match: Match | None = None
    ) -> LookupResult:
        """It changes nothing. Pass the match in any tier, if it is known."""
        with self.context.lock:
            match = match or self.match(namespace, tokens)
            lookup = self._find_pages(namespace, tokens, match)
            if not (pool and pool.state_pool):
                return lookup
            states = deepest_states(pool, pool.state_pool, namespace, tokens, match)
            return self.back_to_checkpoint(lookup, match, states[0].position if states else 0)

    def back_to_checkpoint(self, lookup: LookupResult, match: Match, position: int) -> LookupResult:
        """Narrows a finding to the checkpoint at `position`, for a model that cannot resume anywhere else."""
        if position == match.length:
            return lookup
        held = self._by_tier(match.up_to(min(position, match.length)))
        if position < match.length:
            return replace(lookup, tokens_by_tier=held, loss="no_snapshot")
        last_tier = next(reversed(held), self.tiers[0].name)
        held[last_tier] = held.get(last_tier, 0) + position - match.length  # the checkpoint holds these tokens' rows
        return LookupResult(held, position)

    def _find_pages(self, namespace: Namespace, tokens: Sequence[int], match: Match) -> LookupResult:
        context = self.context
        held = self._by_tier(match)
        if match.length == len(tokens):
            return LookupResult(held, match.length)
        packed = pack_tokens(tokens)
        indexed = context.index.match(namespace, packed, lambda node: True, match.nodes[: match.length // PAGE_SIZE])
        seen, loss = context.departures.follow(namespace, packed, indexed) or (indexed.length, "evicted")
        if indexed.length > match.length:
            is_expired = context.is_expired(indexed.nodes[match.length // PAGE_SIZE], context.clock())
            loss = "expired" if is_expired else "evicted"
        other = (
            continuation(match, context.index.first_pages(namespace), context.fresh()) if seen == match.length else ()
        )
        return LookupResult(held, seen, loss, other)

    def acquire(
        self,
        pool: PagePool,
        namespace: Namespace,
        tokens: Sequence[int],
        write_options: WriteOptions = WriteOptions(),
        *,
        load: bool = True,
    ) -> Lease | PendingLoad | None:
        """The longest prefix on the device, and room for the rest. None if other leases leave too little.

        If the lower tiers have more that is worth loading, it returns a `PendingLoad` in place of a lease.
        """
        with self.context.lock:
            match = self.match(namespace, tokens, pool)
            longest = match
            if self.tiers and not match.last_hidden_state:
                whole = match.nodes[: min(match.length, len(tokens) - 1) // PAGE_SIZE]
                longest = self.context.index.match(namespace, pack_tokens(tokens), self.context.fresh(), whole)
            lookup, matched = self.find(namespace, tokens, pool, longest), match.length
            loading = plan_loading(pool, namespace, tokens, match, longest) if load else None
            state, reads = None, loading.reads if loading else []
            if loading:
                match = loading.held
            else:
                match, state = ready(pool, namespace, tokens, match)
            now = self.context.clock()
            for node in (*match.nodes, *(node for read in reads for node in read.nodes)):
                node.used = now

            if loading:
                pending = PendingLoad(pool, namespace, match.tokens_to_skip(len(tokens)))
                if not pending.take(match, len(tokens)):
                    return None
                pending.begin(ReadAhead(reads, loading.length, pool.cost_model))
                return pending
            lease = Lease(pool, namespace, match, len(tokens), write_options, lookup, matched)
            if not lease.take(match, len(tokens)):
                return None
            if state:
                lease.resume_from(state)
            return lease

    def purge(self, tenant: str | None) -> dict[str, int]:
        """Remove a tenant's pages, or all, from every tier. Returns the bytes, by tier, once they are gone.

        Raises `OSError` if a tier could not delete them.
        """
        with self.context.lock:
            before = {name: usage.bytes for name, usage in self.usage(tenant).items()}
            self.context.purges.add(tenant)
            nodes = self.context.index.detach(tenant)
            for pool in self._pools:
                for node in nodes:
                    pool.offload.forget(node)
            for node in reversed(nodes):
                node.use, node.retention, node.pinned_until = None, None, 0
                self._drop(node)
            self.context.policy.forget(tenant)
            self.context.departures.forget(tenant)
            pending = [future for tier in self.tiers if (future := tier.purge(tenant))]
        for future in pending:
            future.result(_PURGE_SECONDS)
        return before

    def set_quotas(self, quotas: Mapping[str, int]) -> None:
        """The device follows at each tenant's next request."""
        with self.context.lock:
            self.context.quotas.clear()
            self.context.quotas.update(quotas)
            for tier in self.tiers:
                for tenant in quotas:
                    tier.make_room(tenant, 0)

    def expire(self) -> None:
        """Drop the pages that are past their age. No look-up matches them even before."""
        with self.context.lock:
            held = [node for table in self._tables() for node in table.locations]
            self.context.pins.expire(now := self.context.clock())
        expired = sorted({node for node in held if self.context.is_expired(node, now)}, key=lambda node: -node.depth)
        for at in range(0, len(expired), _SLICE):
            with self.context.lock:
                for node in expired[at : at + _SLICE]:
                    if self.context.is_expired(node, now):
                        self._drop(node)

    def start_upkeep(self) -> None:
        threading.Thread(target=self._upkeep, name="cache-upkeep", daemon=True).start()

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            for tier in self.tiers:
                tier.close()

    def pages(self, tenant: str | None = None) -> PageCounts:
        """Of the device tier. To a tenant, every page that is not its own looks free."""
        with self.context.lock:
            total = sum(pool.store.pages for pool in self._pools)
            held = sum(_of(pool.table.usage, tenant) // pool.page_bytes for pool in self._pools)
            in_use = sum(_of(pool.in_use, tenant) for pool in self._pools)
        return PageCounts(total, total - held, held - in_use, in_use)

    def usage(self, tenant: str | None = None) -> dict[str, TierUsage]:
        def total(tables: list[TierTable[Any]], details: Mapping[str, object]) -> TierUsage:
            return TierUsage(
                sum(_of(table.usage, tenant) for table in tables),
                sum(table.capacity for table in tables),
                sum(_of(table.evictions, tenant) for table in tables),
                details if tenant is None else {},
            )

        with self.context.lock:
            lower = {tier.name: total([tier.table], tier.details) for tier in self.tiers}
            return {
                "device": total(
                    [*(pool.table for pool in self._pools), *(own.table for own in self._state_pools())], {}
                ),
                **lower,
            }

    def pins(self, tenant: str | None = None) -> PinCounts:
        with self.context.lock:
            pins = self.context.pins
            ends = (end for end in pins.ends(self.context.clock()) if not end.is_state)
            active = sum(tenant in (None, end.namespace.tenant) for end in ends)
            return PinCounts(active, _of(pins.broken, tenant))

    def tenants(self) -> set[str]:
        with self.context.lock:
            return {tenant for table in self._tables() for tenant in table.usage}

    def _by_tier(self, match: Match) -> dict[str, int]:
        locations = [("device", pool.table.locations) for pool in self._pools]
        locations += [(tier.name, tier.table.locations) for tier in self.tiers]
        held: Counter[str] = Counter()
        nodes = match.nodes
        for name, own in locations:
            elsewhere = list(filterfalse(own.__contains__, nodes))
            held[name] += (len(nodes) - len(elsewhere)) * PAGE_SIZE
            if nodes and nodes[-1] is match.nodes[-1] and nodes[-1] in own:
                held[name] -= -match.length % PAGE_SIZE
            nodes = elsewhere
        return +held

    def _tables(self) -> list[TierTable[Any]]:
        return [*(pool.table for pool in self._pools), *(tier.table for tier in (*self._state_pools(), *self.tiers))]

    def _state_pools(self) -> list[AnyTier]:
        return [pool.state_pool for pool in self._pools if pool.state_pool]

    def _drop(self, node: Node) -> None:
        """From every tier, unless a lease holds it."""
        for pool in self._pools:
            if node in pool.table.locations and node not in pool.table.guarded:
                pool.drop(node)
        for tier in (*self._state_pools(), *self.tiers):
            if node in tier.table.locations:
                tier.drop(node)

    def _upkeep(self) -> None:
        swept = self.context.clock()
        while not self._closed.wait(_UPKEEP_SECONDS):
            for tier in self.tiers:
                tier.maintain()
            if self.context.clock() - swept > min(self.context.max_age / 100, 600):
                swept = self.context.clock()
                self.expire()


def _of(counts: Mapping[str, int], tenant: str | None) -> int:
    return sum(counts.values()) if tenant is None else counts.get(tenant, 0)
