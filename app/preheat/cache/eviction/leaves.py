"""`Leaves` finds the least valuable of the pages that one tenant could lose from one tier."""

import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterator
from itertools import count

from preheat.cache.index.tree import Node, NodeFilter

Rank = Callable[[Node], tuple[float, ...]]
"""It orders leaves, with the first to be evicted lowest."""

_SAMPLED_LEAVES = 48
_SHORTLISTED_LEAVES = 16
_LEAVES_PER_SAMPLE = 8
"""At most this many of one sample's leaves are evicted, each with as much as goes of the pages before it."""
_SPARE_HEAP_ENTRIES = 64


class Leaves:
    """A leaf's value rises and falls as it waits, and changes when its reply ends, so no heap could keep them in order.

    The leaves stand in a queue instead, and only a sample from its front is ranked. The lowest few stay there for the
    next sample, and the rest go to the back. So a choice takes constant time, and is exact if the leaves are few.

    Pinned leaves wait in a heap, the earliest deadline first. A leaf that is pinned, or can no longer be evicted, is
    noticed only when it comes up.
    """

    def __init__(self, is_evictable: NodeFilter) -> None:
        self._is_evictable = is_evictable
        self._queue: OrderedDict[Node, None] = OrderedDict()
        self._pinned: set[Node] = set()
        self._deadlines: list[tuple[float, int, Node]] = []  # The number in the middle breaks ties.
        self._serial_numbers = count()
        self._last_uncovered: Node | None = None

    def add(self, leaf: Node, *, to_front: bool) -> None:
        """Queues a leaf, unless it is known already."""
        if leaf not in self._queue and leaf not in self._pinned:
            self._queue[leaf] = None
            self._queue.move_to_end(leaf, last=not to_front)

    def add_uncovered(self, leaf: Node) -> None:
        """Queues a page that has just lost its last child. It is likely to be worth as little, so it goes first."""
        self.add(leaf, to_front=True)
        self._last_uncovered = leaf

    def discard(self, node: Node) -> None:
        self._queue.pop(node, None)
        if node is self._last_uncovered:
            self._last_uncovered = None
        if node in self._pinned:
            self._pinned.remove(node)
            if len(self._deadlines) > 2 * len(self._pinned) + _SPARE_HEAP_ENTRIES:
                self._deadlines = [(leaf.pinned_until, next(self._serial_numbers), leaf) for leaf in self._pinned]
                heapq.heapify(self._deadlines)

    def in_order(self, rank: Rank, now: float) -> Iterator[Node]:
        """Yields leaves to evict, the lowest first and the pinned ones last. The caller removes each in turn."""
        while True:
            while (leaf := self._earliest_pinned()) and leaf.pinned_until <= now:
                self.discard(leaf)
                self.add(leaf, to_front=True)
            if sample := self._front_of_queue(now):
                yield from self._lowest_of(sample, rank, now)
            elif leaf := self._earliest_pinned():
                yield leaf
            else:
                return

    def _lowest_of(self, sample: list[Node], rank: Rank, now: float) -> Iterator[Node]:
        """Yields a sample's lowest leaves. A page that becomes a leaf through an eviction takes the victim's place."""
        ranked = sorted((rank(leaf), place, leaf) for place, leaf in enumerate(sample))  # A sorted list is a heap.
        for _, _, leaf in ranked[_SHORTLISTED_LEAVES:]:
            self._queue.move_to_end(leaf)
        places_taken: set[int] = set()
        while ranked and len(places_taken) < _LEAVES_PER_SAMPLE:
            _, place, leaf = heapq.heappop(ranked)
            places_taken.add(place)
            self._last_uncovered = None
            yield leaf
            if (uncovered := self._last_uncovered) and uncovered.pinned_until <= now:
                heapq.heappush(ranked, (rank(uncovered), place, uncovered))

    def _earliest_pinned(self) -> Node | None:
        """Returns the leaf whose pin ends first, of those that have come up in the queue."""
        while self._deadlines:
            deadline, _, leaf = self._deadlines[0]
            if leaf not in self._pinned or not self._is_evictable(leaf):
                heapq.heappop(self._deadlines)
                self._pinned.discard(leaf)
            elif deadline != leaf.pinned_until:
                heapq.heapreplace(self._deadlines, (leaf.pinned_until, next(self._serial_numbers), leaf))
            else:
                return leaf
        return None

    def _front_of_queue(self, now: float) -> list[Node]:
        """Returns the first unpinned leaves that can be evicted, and takes the others before them out of the queue."""
        leaves: list[Node] = []
        others: list[Node] = []
        for node in self._queue:
            (leaves if node.pinned_until <= now and self._is_evictable(node) else others).append(node)
            if len(leaves) == _SAMPLED_LEAVES:
                break
        for node in others:
            del self._queue[node]
            if self._is_evictable(node):
                self._pinned.add(node)
                heapq.heappush(self._deadlines, (node.pinned_until, next(self._serial_numbers), node))
        return leaves
