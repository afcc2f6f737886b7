"""The `PrefixCache` is this process's cache across its tiers: it finds prefixes, leases them, and removes them."""

import threading
from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from itertools import filterfalse

from preheat.cache.context import CacheContext
from preheat.cache.device.lease import Lease
from preheat.cache.device.page_hold import PoolFull
from preheat.cache.device.page_pool import PagePool
from preheat.cache.device.pending_load import PendingLoad
from preheat.cache.device.resuming import find_resume_point, plan_load, usable_checkpoints
from preheat.cache.device.state_kinds import StateKind
from preheat.cache.device.state_pool import StatePool
from preheat.cache.device.stores import PageStore
from preheat.cache.eviction.exchanges import Ending, Exchange
from preheat.cache.figures import CacheFigures
from preheat.cache.index.lookup import LookupResult, continuation
from preheat.cache.index.tree import Match, Node
from preheat.cache.purge_token import PurgeToken
from preheat.cache.tiers.base import DEVICE_TIER, AnyTier
from preheat.cache.write_options import WriteOptions
from preheat.identity import Namespace
from preheat.kv_layout import PAGE_SIZE, RowLayout
from preheat.utils.tokens import pack_tokens

_PURGE_TIMEOUT_SECONDS = 60
_UPKEEP_INTERVAL_SECONDS = 2.0
_SWEEPS_PER_MAX_AGE = 100
_MAX_SWEEP_INTERVAL_SECONDS = 600
_SWEEP_BATCH_PAGES = 4096
"""A sweep for expired pages drops this many before it lets others have the lock."""


class PrefixCache(CacheFigures):
    """Any thread may call the cache. A call can wait for the lock, so the event loop calls from a worker thread."""

    def __init__(self, context: CacheContext, tiers: Sequence[AnyTier] = ()) -> None:
        super().__init__(context, tiers)
        self._closed = threading.Event()

    def add_pool(
        self, store: PageStore, page_bytes: int, layout: RowLayout, states: StateKind | None = None
    ) -> PagePool:
        """Adds one model's pages to the device tier, and the blocks of any state that it keeps only at checkpoints."""
        state_pool = StatePool(self.context, self.tiers, states, layout.token_bytes) if states else None
        pool = PagePool(self.context, self.tiers, store, page_bytes, layout, state_pool)
        self._pools.append(pool)
        return pool

    @property
    def has_lower_tiers(self) -> bool:
        return bool(self.tiers)

    @property
    def max_age(self) -> float:
        """Nothing may be kept for more than this many seconds after its last use."""
        return self.context.max_age

    def purge_token(self, tenant: str) -> PurgeToken:
        """Returns a token for a request that begins now. Store nothing of the request once the token is out of date."""
        return self.context.purges.token(tenant)

    def count_broken_pins(self, tenant: str, write_options: WriteOptions) -> None:
        """Records that a request's pins could not be kept, because its engine stored nothing."""
        with self.context.lock:
            self.context.pins.broken[tenant] += len(write_options.pins)

    def open_exchange(self, namespace: Namespace, tokens: Sequence[int]) -> Exchange:
        """Takes note that a prompt has arrived. Pass the result on with its pages. It never waits for the lock."""
        return self.context.open_exchanges.open(namespace, tokens, self.context.clock())

    def note_reply(self, namespace: Namespace, tokens: Sequence[int], *, has_tools: bool, calls_tool: bool) -> None:
        """Takes note of how the reply to a prompt ended. It never waits for the lock, so the event loop may call it."""
        ending = Ending.NO_TOOLS
        if has_tools:
            ending = Ending.TOOL_CALL if calls_tool else Ending.END_OF_TURN
        self.context.open_exchanges.end(namespace, tokens, ending)

    # Look-ups. None of these changes anything, or counts as a use.

    def match(self, namespace: Namespace, tokens: Sequence[int], pool: PagePool | None = None) -> Match:
        """Returns the longest cached prefix: in `pool` if one is given, and otherwise in any tier."""
        with self.context.lock:
            is_usable = self.context.usable_filter(pool.table.locations if pool else None)
            return self.context.index.match(namespace, pack_tokens(tokens), is_usable)

    def resumable(self, pool: PagePool, namespace: Namespace, tokens: Sequence[int]) -> int:
        """Returns how many of the tokens a lease would find ready on the device."""
        with self.context.lock:
            return find_resume_point(pool, namespace, tokens, self.match(namespace, tokens, pool)).match.length

    def find(
        self, namespace: Namespace, tokens: Sequence[int], pool: PagePool | None = None, match: Match | None = None
    ) -> LookupResult:
        """Reports which tiers hold how much of a prompt, and why the rest would miss.

        A `pool` that has a state pool limits the result to the deepest checkpoint. A caller that already has the
        longest match in any tier passes it as `match`.
        """
        with self.context.lock:
            match = match or self.match(namespace, tokens)
            lookup = self._find_pages(namespace, tokens, match)
            if not (pool and pool.state_pool):
                return lookup
            deepest = next(usable_checkpoints(pool, namespace, tokens, match), None)
            return self.limit_to_checkpoint(lookup, match, deepest.position if deepest else 0)

    def limit_to_checkpoint(self, lookup: LookupResult, match: Match, position: int) -> LookupResult:
        """Ends a look-up's result at the checkpoint at `position`, for a model that cannot resume anywhere else."""
        if position == match.length:
            return lookup
        tokens_by_tier = self._tokens_by_tier(match.up_to(min(position, match.length)))
        if position < match.length:
            return replace(lookup, tokens_by_tier=tokens_by_tier, loss="no_snapshot")
        # The checkpoint lies past the match, and holds the KV of the tokens between the two itself.
        last_tier = next(reversed(tokens_by_tier), self.tiers[0].name)
        tokens_by_tier[last_tier] = tokens_by_tier.get(last_tier, 0) + position - match.length
        return LookupResult(tokens_by_tier, position)

    def _find_pages(self, namespace: Namespace, tokens: Sequence[int], match: Match) -> LookupResult:
        """Does the work of `find` for state that can be cut at any token."""
        context = self.context
        tokens_by_tier = self._tokens_by_tier(match)
        if match.length == len(tokens):
            return LookupResult(tokens_by_tier, match.length)

        # Pages after the match may still be indexed, though expired or in no tier. The eviction log knows the rest.
        packed = pack_tokens(tokens)
        whole_pages = match.length // PAGE_SIZE
        indexed = context.index.match(namespace, packed, lambda node: True, match.nodes[:whole_pages])
        known_tokens, loss = context.eviction_log.follow(namespace, packed, indexed) or (indexed.length, "evicted")
        if indexed.length > match.length:
            loss = "expired" if context.is_expired(indexed.nodes[whole_pages], context.clock()) else "evicted"
        if known_tokens != match.length:
            return LookupResult(tokens_by_tier, known_tokens, loss)
        other_tokens = continuation(match, context.index.first_pages(namespace), context.usable_filter())
        return LookupResult(tokens_by_tier, known_tokens, loss, other_tokens)

    def _tokens_by_tier(self, match: Match) -> dict[str, int]:
        """Counts each token of a match for the fastest tier that holds its page."""
        tiers: list[tuple[str, Container[Node]]] = [(DEVICE_TIER, pool.table.locations) for pool in self._pools]
        tiers += [(tier.name, tier.table.locations) for tier in self.tiers]
        counts: Counter[str] = Counter()
        uncounted = match.nodes
        for name, held in tiers:
            elsewhere = list(filterfalse(held.__contains__, uncounted))
            counts[name] += (len(uncounted) - len(elsewhere)) * PAGE_SIZE
            if uncounted and uncounted[-1] is match.nodes[-1] and uncounted[-1] in held:
                counts[name] -= -match.length % PAGE_SIZE  # The match may end inside its last page.
            uncounted = elsewhere
        return +counts

    # Leases.

    def acquire(
        self,
        pool: PagePool,
        namespace: Namespace,
        tokens: Sequence[int],
        write_options: WriteOptions = WriteOptions(),
        *,
        load: bool = True,
        max_reused: int | None = None,
    ) -> Lease | PendingLoad | None:
        """Leases the longest prefix on the device, and room for the rest. Returns None if leases leave too little.

        If `load` is set and the lower tiers have more that is worth loading, it returns a `PendingLoad` instead.
        With `max_reused`, nothing is loaded, and the lease leaves all but so many tokens to be computed again.
        """
        context = self.context
        with context.lock:
            on_device = self.match(namespace, tokens, pool)
            longest = self._extend_into_lower_tiers(namespace, tokens, on_device)
            try:
                if load and max_reused is None and (plan := plan_load(pool, namespace, tokens, on_device, longest)):
                    context.mark_used(plan.nodes)
                    return PendingLoad(pool, namespace, plan, len(tokens))
                lookup = self.find(namespace, tokens, pool, longest)
                usable = on_device if max_reused is None else on_device.up_to(min(max_reused, on_device.length))
                resume_point = find_resume_point(pool, namespace, tokens, usable)
                resume_point = resume_point._replace(tokens_on_device=on_device.length)
                context.mark_used(resume_point.match.nodes)
                lease = Lease(pool, namespace, resume_point, write_options, lookup)
            except PoolFull:
                return None
        if lease.state:
            try:
                lease.state.restore()
            except BaseException:
                lease.release(used=False)
                raise
        return lease

    def _extend_into_lower_tiers(self, namespace: Namespace, tokens: Sequence[int], on_device: Match) -> Match:
        """Returns the longest match in any tier, without walking the device's whole pages again."""
        if not self.tiers or on_device.last_hidden_state:
            return on_device
        whole_pages = on_device.nodes[: min(on_device.length, len(tokens) - 1) // PAGE_SIZE]
        return self.context.index.match(namespace, pack_tokens(tokens), self.context.usable_filter(), whole_pages)

    # Removal and upkeep.

    def purge(self, tenant: str | None) -> dict[str, int]:
        """Removes a tenant's pages, or all, from every tier. Returns their bytes by tier, once they are gone.

        Raises `OSError` if a tier could not delete them.
        """
        context = self.context
        with context.lock:
            bytes_by_tier = {name: usage.bytes for name, usage in self.usage(tenant).items()}
            context.purges.add(tenant)
            nodes = context.index.detach(tenant)
            for pool in self._pools:
                for node in nodes:
                    pool.offload.discard(node)
            for node in nodes:
                # With these cleared, the policy, the eviction log and the pins keep no trace of the page.
                node.reuse = None
                node.retention = None
                node.pinned_until = 0
            for node in reversed(nodes):
                self._drop_everywhere(node)
            context.policy.forget(tenant)
            context.open_exchanges.forget(tenant)
            context.eviction_log.forget(tenant)
            deletions = [tier.purge(tenant) for tier in self.tiers]
        for deletion in deletions:
            if deletion:
                deletion.result(_PURGE_TIMEOUT_SECONDS)
        return bytes_by_tier

    def set_quotas(self, quotas: Mapping[str, int]) -> None:
        """Replaces the quotas. The lower tiers evict to fit them now, and the device at each tenant's next request."""
        with self.context.lock:
            self.context.quotas.clear()  # The tiers' tables hold this dictionary, so it changes in place.
            self.context.quotas.update(quotas)
            for tier in self.tiers:
                for tenant in quotas:
                    tier.make_room(tenant, 0)

    def expire(self) -> None:
        """Frees the room of the pages that are past their age. Look-ups already pass them over."""
        context = self.context
        with context.lock:
            held = [node for table in self._all_tables() for node in table.locations]
            now = context.clock()
            context.pins.expire(now)
        deepest_first = sorted({node for node in held if context.is_expired(node, now)}, key=lambda node: -node.depth)
        for start in range(0, len(deepest_first), _SWEEP_BATCH_PAGES):
            with context.lock:
                for node in deepest_first[start : start + _SWEEP_BATCH_PAGES]:
                    if context.is_expired(node, now):  # A request may have used it while the lock was free.
                        self._drop_everywhere(node)

    def measure_reads(self) -> None:
        """Has each tier time a few reads, which may take seconds. Until then, their speeds are cautious guesses."""
        for tier in self.tiers:
            tier.measure_reads()

    def start_upkeep(self) -> None:
        """Starts the thread that maintains the tiers and sweeps out expired pages, until the cache is closed."""
        threading.Thread(target=self._run_upkeep, name="cache-upkeep", daemon=True).start()

    def close(self) -> None:
        """Stops the upkeep, and waits for the tiers' queued writes. A second call does nothing."""
        if not self._closed.is_set():
            self._closed.set()
            for tier in self.tiers:
                tier.close()

    def _drop_everywhere(self, node: Node) -> None:
        """Drops a page from every tier, except from a pool where a lease holds it."""
        for pool in self._pools:
            if node in pool.table.locations and node not in pool.table.protected:
                pool.drop(node)
        for state_pool in self._state_pools():
            if node in state_pool.table.locations:
                state_pool.drop(node)
        for tier in self.tiers:
            if node in tier.table.locations:
                tier.drop(node)

    def _run_upkeep(self) -> None:
        sweep_interval = min(self.max_age / _SWEEPS_PER_MAX_AGE, _MAX_SWEEP_INTERVAL_SECONDS)
        last_sweep = self.context.clock()
        while not self._closed.wait(_UPKEEP_INTERVAL_SECONDS):
            for tier in self.tiers:
                tier.maintain()
            if self.context.clock() - last_sweep > sweep_interval:
                last_sweep = self.context.clock()
                self.expire()
