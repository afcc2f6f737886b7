"""State that exists only where it was captured, such as a convolution's rolling buffer, and cannot be rewound.

A snapshot of it is a leaf of the index, under the last whole page before its cut. Its 16 "tokens" are a label: a mark,
the tokens from that page to the cut, and more marks. So it goes down the tiers, and is evicted, like any page.

    page ── page ─┬─ page ── ...
                  └─ [mark, 5 tokens, marks]      the state after 37 tokens
"""

from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from preheat.cache.books import Books
from preheat.cache.identity import PAGE_SIZE, STATE_MARK, TOKEN_BYTES, Namespace
from preheat.cache.index import PAGE_BYTES, Match, Node
from preheat.cache.rows import CONVOLUTION, RowLayout, Rows
from preheat.cache.tiers.base import AnyTier
from preheat.cache.tiers.ram import RamTier


class State(NamedTuple):
    node: Node
    cut: int
    """How many tokens it has taken in."""


def label(tokens: bytes, cut: int) -> bytes:
    return (STATE_MARK + tokens[cut // PAGE_SIZE * PAGE_BYTES : cut * TOKEN_BYTES]).ljust(PAGE_BYTES, STATE_MARK[:1])


class Shelf(RamTier):
    """One model's states in the device tier. They are small and are copied on use, so the host's memory holds them."""

    name = "device"

    def __init__(self, books: Books, tiers: Sequence[AnyTier], capacity: int, layers: int, layer_bytes: int) -> None:
        super().__init__(books, capacity)
        self.below = tiers
        self.layout = RowLayout(CONVOLUTION, ((layer_bytes // PAGE_SIZE, 0),) * layers)
        self.unsaved: dict[Node, None] = {}

    def along(self, namespace: Namespace, tokens: bytes, match: Match, *, anywhere: bool) -> Iterator[State]:
        """The snapshots inside a match, the deepest first: those here, or those in any tier."""
        index, usable = self.books.index, self.books.fresh(None if anywhere else self.ledger.places)
        for pages in range(match.length // PAGE_SIZE, -1, -1):
            siblings = match.nodes[pages - 1].children if pages else index.first_pages(namespace)
            if len(siblings) > 1 or (siblings and siblings[0].is_state):
                parent, first = siblings[0].parent or siblings[0], pages * PAGE_SIZE
                for cut in range(min(first + PAGE_SIZE - 1, match.length), max(first, 1) - 1, -1):
                    if (node := parent.child(label(tokens, cut))) and usable(node):
                        yield State(node, cut)

    def put(self, node: Node, rows: Rows) -> bool:
        """Returns whether it is here. The caller has just put the node in the index."""
        node.used = self.books.clock()
        node.holders += 1  # making room must not prune it
        if node not in self.ledger.places and self.make_room(node.namespace.tenant, rows.nbytes):
            self._keep([node], [rows], self.layout)
        node.holders -= 1
        self.books.index.prune(node)
        return node in self.ledger.places

    def rows_of(self, buffers: bytes) -> Rows:
        """Laid out so that each layer's `k_data` in a snapshot is its buffer, as it is."""
        by_layer = np.frombuffer(buffers, np.uint8).reshape(len(self.layout.layers), PAGE_SIZE, -1)
        return by_layer.swapaxes(0, 1).reshape(PAGE_SIZE, -1)

    def buffers(self, node: Node) -> bytes:
        return self.ledger.places[node].reshape(PAGE_SIZE, len(self.layout.layers), -1).swapaxes(0, 1).tobytes()

    def drop(self, node: Node) -> None:
        self.unsaved.pop(node, None)
        super().drop(node)

    def save(self, unsaved_pages: Container[Node]) -> None:
        """Write down the tiers the snapshots whose pages are there by now."""
        with self.books.lock:
            for node in [node for node in self.unsaved if node.parent not in unsaved_pages]:
                del self.unsaved[node]
                for tier in self.below:
                    tier.write([node], [self.ledger.places[node]], self.layout)
