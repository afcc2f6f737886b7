"""What all the tiers share."""

import threading
import time
from collections.abc import Callable, Container, Mapping, Sequence

from preheat.cache.eviction.pins import Pins
from preheat.cache.eviction.policy import Policy
from preheat.cache.index.lookup import EvictionLog
from preheat.cache.index.tree import Node, PrefixIndex
from preheat.cache.purge_token import PurgeCounts
from preheat.cache.write_options import WriteOptions
from preheat.kv_layout import PAGE_SIZE, pages_for
from preheat.utils.units import DAY


class CacheContext:
    """The index, and the rules for what stays. Whoever reads or changes them, or any ledger, holds the lock."""

    def __init__(
        self,
        quotas: Mapping[str, int] | None = None,
        max_age: float = float("inf"),
        clock: Callable[[], float] = time.time,
        policy: Policy | None = None,
    ) -> None:
        self.lock = threading.RLock()
        self.quotas = dict(quotas or {})
        self.max_age = max_age
        self.clock = clock
        self.policy = policy or Policy()
        self.pins = Pins()
        self.purges = PurgeCounts()
        self.departures = EvictionLog()
        self.index = PrefixIndex(self._on_forget)

    def record_use(self, path: Sequence[Node]) -> None:
        now = self.clock()
        for node in path:
            node.used = now
        self.policy.observe(path, now)

    def claim(self, path: Sequence[Node], write_options: WriteOptions) -> None:
        """A request with these terms has sent these pages."""
        for node in path[: pages_for(write_options.max_cached_tokens)]:
            if node.retention is not write_options.retention:
                node.retention = write_options.retention.widened(node.retention)

    def pin(self, tenant: str, path: Sequence[Node], write_options: WriteOptions) -> None:
        """Pin as much as `path` has of each prefix that the terms name."""
        now, longest = self.clock(), min(self.max_age, write_options.retention.max_age)
        for length, seconds in write_options.pins:
            is_whole = bool(path) and seconds <= longest and length <= path[-1].depth * PAGE_SIZE + path[-1].width
            self.pins.broken[tenant] += not is_whole
            if path:
                self.pins.add(path[: pages_for(length)][-1], now + min(seconds, longest), is_whole=is_whole)

    def is_expired(self, node: Node, now: float) -> bool:
        return now - node.used > (min(self.max_age, node.retention.max_age) if node.retention else self.max_age)

    def fresh(self, held: Container[Node] | None = None) -> Callable[[Node], bool]:
        """A test for pages that are `held`, or else that any tier holds, and that are not past their age."""
        now = self.clock()
        recent = now - min(self.max_age, DAY)  # no request can ask for less, and this test runs for every page
        if held is not None:
            return lambda node: node in held and (node.used >= recent or not self.is_expired(node, now))
        return lambda node: node.holders > 0 and (node.used >= recent or not self.is_expired(node, now))

    def _on_forget(self, node: Node, indexed: int) -> None:
        self.policy.remember(node, indexed)
        now, heir = self.clock(), next(node.parent.extensions(node.tokens), None) if node.parent else None
        self.pins.on_forget(node, heir, now)
        if node.retention and not heir:  # without one it was purged, or no request had finished with it
            self.departures.record(node, "expired" if self.is_expired(node, now) else "evicted")
