"""The `CacheContext` holds what all the tiers share: one lock, one index, and the rules for what stays cached."""

import threading
import time
from collections.abc import Callable, Container, Mapping, Sequence
from math import inf

from preheat.cache.eviction.exchanges import Exchange, OpenExchanges
from preheat.cache.eviction.pins import Pins
from preheat.cache.eviction.policy import EvictionPolicy
from preheat.cache.index.lookup import EvictionLog
from preheat.cache.index.tree import Node, NodeFilter, PrefixIndex
from preheat.cache.purge_token import PurgeCounts
from preheat.cache.write_options import WriteOptions
from preheat.kv_layout import pages_for
from preheat.utils.units import DAY


class CacheContext:
    """Whoever reads or changes the index, the pins, the policy or any tier's table must hold `lock`.

    A *path*, here and in the rest of the package, is the nodes of one prefix in order, from its first page on.
    """

    def __init__(
        self,
        quotas: Mapping[str, int] | None = None,
        max_age: float = inf,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self.lock = threading.RLock()
        self.quotas = dict(quotas or {})
        """A tenant that is named here may keep at most this many bytes in each tier."""
        self.max_age = max_age
        """No page is kept for more than this many seconds after its last use."""
        self.clock = clock
        self.policy = EvictionPolicy()
        self.open_exchanges = OpenExchanges()
        self.pins = Pins()
        self.purges = PurgeCounts()
        self.eviction_log = EvictionLog()
        self.index = PrefixIndex(self._on_removed)

    def mark_used(self, nodes: Sequence[Node]) -> float:
        """Sets the nodes' time of last use to now, and returns that time."""
        now = self.clock()
        for node in nodes:
            node.last_used = now
        return now

    def record_request(self, path: Sequence[Node], exchange: Exchange | None) -> None:
        """Marks a path as used, and reports it to the eviction policy. Call it once for each request."""
        self.policy.observe(path, self.mark_used(path), exchange)

    def apply_retention(self, path: Sequence[Node], write_options: WriteOptions) -> None:
        """Widens the retention of the pages that a request has sent, so that each allows what the request does."""
        earlier = None
        widened = write_options.retention
        for node in path[: pages_for(write_options.max_cached_tokens)]:
            if node.retention is not earlier:  # Long runs of pages have the same one.
                earlier = node.retention
                widened = write_options.retention.widened(earlier)
            node.retention = widened

    def apply_pins(self, tenant: str, path: Sequence[Node], write_options: WriteOptions) -> None:
        """Pins as much as `path` has of each prefix that a request names.

        A pin counts as broken at once if the path is too short for it, or if it would outlast the maximum age.
        """
        now = self.clock()
        max_seconds = min(self.max_age, write_options.retention.max_age)
        for length, seconds in write_options.pins:
            is_intact = bool(path) and seconds <= max_seconds and length <= path[-1].token_end
            if not is_intact:
                self.pins.broken[tenant] += 1
            if path:
                last_page = path[: pages_for(length)][-1]
                self.pins.add(last_page, now + min(seconds, max_seconds), is_intact=is_intact)

    def is_expired(self, node: Node, now: float) -> bool:
        """Says whether a page has gone unused for longer than the operator or its requests allow."""
        max_age = min(self.max_age, node.retention.max_age) if node.retention else self.max_age
        return now - node.last_used > max_age

    def usable_filter(self, held: Container[Node] | None = None) -> NodeFilter:
        """Returns a test for pages that have not expired and are in `held`, or in any tier if `held` is None."""
        now = self.clock()
        # The test runs for every page of every match. No request can ask for less than a day, so a page that was
        # used since this time needs no closer look.
        recent = now - min(self.max_age, DAY)
        if held is not None:
            return lambda node: node in held and (node.last_used >= recent or not self.is_expired(node, now))
        return lambda node: node.holders > 0 and (node.last_used >= recent or not self.is_expired(node, now))

    def _on_removed(self, node: Node, index_size: int) -> None:
        """Tells the policy, the pins and the eviction log that a page has left the index."""
        self.policy.remember(node, index_size)
        now = self.clock()
        successor = next(node.parent.extensions(node.tokens), None) if node.parent else None
        self.pins.on_removed(node, successor, now)
        # A page without a retention was purged, or no request had finished with it. Neither counts as a loss.
        if node.retention and not successor:
            self.eviction_log.record(node, "expired" if self.is_expired(node, now) else "evicted")
