"""The embedded engine's checkpoints in the device tier."""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from preheat.cache.context import CacheContext
from preheat.cache.index.checkpoints import Checkpoint, checkpoints_along
from preheat.cache.index.tree import Match, Node
from preheat.cache.tiers.base import AnyTier
from preheat.cache.tiers.ram import RamTier
from preheat.identity import Namespace
from preheat.kv_layout import CONVOLUTION, PAGE_SIZE, RowLayout, Rows


class StatePoolSize(NamedTuple):
    capacity_bytes: int
    layers: int
    layer_bytes: int
    """One layer's state of one sequence takes this many bytes."""


class StatePool(RamTier):
    """One model's states in the device tier. They are small and are copied on use, so the host's memory holds them."""

    name = "device"

    def __init__(
        self, context: CacheContext, tiers: Sequence[AnyTier], capacity: int, layers: int, layer_bytes: int
    ) -> None:
        super().__init__(context, capacity)
        self.below = tiers
        self.layout = RowLayout(CONVOLUTION, ((layer_bytes // PAGE_SIZE, 0),) * layers)
        self.offload: dict[Node, None] = {}

    def along(self, namespace: Namespace, tokens: bytes, match: Match, *, anywhere: bool) -> Iterator[Checkpoint]:
        """Yields the checkpoints inside a match, the deepest first: those here, or those in any tier."""
        usable = self.context.fresh(None if anywhere else self.table.locations)
        return checkpoints_along(self.context, namespace, tokens, match.nodes, match.length, usable)

    def put(self, node: Node, rows: Rows) -> bool:
        """Returns whether it is here. The caller has just put the node in the index."""
        node.used = self.context.clock()
        node.holders += 1  # making room must not prune it
        if node not in self.table.locations and self.make_room(node.namespace.tenant, rows.nbytes):
            self._keep([node], [rows], self.layout)
        node.holders -= 1
        self.context.index.prune(node)
        return node in self.table.locations

    def rows_of(self, buffers: bytes) -> Rows:
        """Laid out so that each layer's `k_data` in a snapshot is its buffer, as it is."""
        by_layer = np.frombuffer(buffers, np.uint8).reshape(len(self.layout.layers), PAGE_SIZE, -1)
        return by_layer.swapaxes(0, 1).reshape(PAGE_SIZE, -1)

    def buffers(self, node: Node) -> bytes:
        return self.table.locations[node].reshape(PAGE_SIZE, len(self.layout.layers), -1).swapaxes(0, 1).tobytes()

    def drop(self, node: Node) -> None:
        self.offload.pop(node, None)
        super().drop(node)

    def save(self, unsaved_pages: Container[Node]) -> None:
        """Write down the tiers the checkpoints whose pages are there by now."""
        with self.context.lock:
            for node in [node for node in self.offload if node.parent not in unsaved_pages]:
                del self.offload[node]
                for tier in self.below:
                    tier.write([node], [self.table.locations[node]], self.layout)
