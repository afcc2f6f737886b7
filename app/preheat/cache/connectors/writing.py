"""A connector stores a request's state through a `TierWriter`, under the request's `WriteContext`."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from preheat.cache.eviction.exchanges import Exchange
from preheat.cache.index.tree import Node
from preheat.cache.prefix_cache import PrefixCache
from preheat.cache.purge_token import PurgeToken
from preheat.cache.write_options import WriteOptions
from preheat.identity import Namespace
from preheat.kv_layout import RowLayout, Rows

_STALL_SECONDS = 10.0
"""A tier whose queue stays full for this long is no longer waited for."""
_POLL_SECONDS = 0.005


class WriteContext(NamedTuple):
    """A write context says whose state is being stored, and with which options."""

    namespace: Namespace
    write_options: WriteOptions
    purge_token: PurgeToken
    """Nothing may be stored once the token is out of date."""
    may_wait: bool = False
    """It is set if no request waits for the store, which can then go at the pace of the slowest tier."""
    exchange: Exchange | None = None
    """This is the last exchange that the state served, from which the eviction policy learns."""


class TierWriter:
    """A writer passes one request's pages to every tier.

    A long prompt is larger than the tiers' write queues, so the writer waits for those to drain if it may.
    """

    def __init__(self, cache: PrefixCache, write_context: WriteContext) -> None:
        self._lock = cache.context.lock
        self._tiers = cache.tiers
        self._purge_token = write_context.purge_token
        self._awaited_tiers = list(cache.tiers) if write_context.may_wait else []

    def wants(self, nodes: Sequence[Node]) -> bool:
        """Says whether any tier would take any of these pages. If none would, their rows need not be copied."""
        with self._lock:
            return self._purge_token.is_current and any(tier.wants(node) for tier in self._tiers for node in nodes)

    def write(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> None:
        """Writes consecutive pages to every tier, unless the tenant is purged first."""
        deadline = time.monotonic() + _STALL_SECONDS
        while True:
            with self._lock:
                if not self._purge_token.is_current:
                    return
                if time.monotonic() > deadline:  # A stalled tier drops the rest of the pages, and reports that.
                    self._awaited_tiers = [tier for tier in self._awaited_tiers if not tier.is_queue_full]
                if not any(tier.is_queue_full for tier in self._awaited_tiers):
                    for tier in self._tiers:
                        tier.write(nodes, rows, layout)
                    return
            time.sleep(_POLL_SECONDS)
