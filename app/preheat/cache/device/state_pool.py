"""A `StatePool` holds one hybrid model's checkpoints in the device tier, beside its `PagePool`."""

from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from preheat.cache.context import CacheContext
from preheat.cache.index.checkpoints import Checkpoint, checkpoints_along
from preheat.cache.index.tree import Match, Node
from preheat.cache.tiers.base import DEVICE_TIER, AnyTier
from preheat.cache.tiers.ram import RamTier
from preheat.identity import Namespace
from preheat.kv_layout import CONVOLUTION, PAGE_SIZE, RowLayout, Rows


class StatePoolSize(NamedTuple):
    """These numbers give a state pool's budget, and the shape of one checkpoint."""

    capacity_bytes: int
    layers: int
    layer_bytes: int
    """One layer's state of one sequence takes this many bytes."""


class StatePool(RamTier):
    """The checkpoints count as the device tier's. They are small and are copied on use, so they lie in host memory."""

    name = DEVICE_TIER

    def __init__(self, context: CacheContext, lower_tiers: Sequence[AnyTier], size: StatePoolSize) -> None:
        super().__init__(context, size.capacity_bytes)
        self.lower_tiers = lower_tiers
        self.layout = RowLayout(CONVOLUTION, ((size.layer_bytes // PAGE_SIZE, 0),) * size.layers)
        self._unsaved: dict[Node, None] = {}  # This is an ordered set, the oldest first.

    def along(self, namespace: Namespace, tokens: bytes, match: Match, *, in_any_tier: bool) -> Iterator[Checkpoint]:
        """Yields the checkpoints inside a match, the deepest first: those in any tier, or only those in this pool."""
        is_usable = self.context.usable_filter(None if in_any_tier else self.table.locations)
        return checkpoints_along(self.context, namespace, tokens, match.nodes, match.length, is_usable)

    def put(self, node: Node, rows: Rows) -> bool:
        """Keeps a checkpoint if room can be made for it. Returns whether the pool now has it."""
        node.last_used = self.context.clock()
        self.context.index.retain(node)  # Making room must not prune it.
        if node not in self.table.locations and self.make_room(node.namespace.tenant, rows.nbytes):
            self._store([node], [rows], self.layout)
        self.context.index.release(node)
        return node in self.table.locations

    def rows_of(self, state: bytes) -> Rows:
        """Arranges a state as the 16 rows of a page, such that each layer's `k_data` in a snapshot is its buffer."""
        by_layer = np.frombuffer(state, np.uint8).reshape(len(self.layout.layers), PAGE_SIZE, -1)
        return by_layer.swapaxes(0, 1).reshape(PAGE_SIZE, -1)

    def read(self, node: Node) -> bytes:
        """Returns a checkpoint's state as `rows_of` was given it: each layer's buffer in turn."""
        by_row = self.table.locations[node].reshape(PAGE_SIZE, len(self.layout.layers), -1)
        return by_row.swapaxes(0, 1).tobytes()

    def drop(self, node: Node) -> None:
        self._unsaved.pop(node, None)
        super().drop(node)

    def queue_for_offload(self, checkpoints: Iterable[Node]) -> None:
        self._unsaved.update(dict.fromkeys(checkpoints))

    def save(self, unsaved_pages: Container[Node]) -> None:
        """Writes the queued checkpoints to the lower tiers, which take one only after the page that it follows."""
        if not self._unsaved:
            return
        with self.context.lock:
            ready = [node for node in self._unsaved if node.parent not in unsaved_pages]
            for node in ready:
                del self._unsaved[node]
                for tier in self.lower_tiers:
                    tier.write([node], [self.table.locations[node]], self.layout)
