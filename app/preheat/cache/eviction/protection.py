"""`Protection` records which prefixes one tier must not evict, because a sequence or a write depends on them."""

from bisect import insort

from preheat.cache.index.tree import Node


class Protection:
    """A prefix is recorded once for each chain that it passes through, so a long one costs no more than a short one.

    A page must stay in the index while it is protected.
    """

    def __init__(self) -> None:
        # Under each chain's first page are the depths, in order, at which protected prefixes end in it or branch off.
        # All the prefixes that go on into one later chain count as one.
        self._last_depths: dict[Node, list[int]] = {}

    def __contains__(self, node: Node) -> bool:
        last_depths = self._last_depths.get(node.chain_start)
        return last_depths is not None and node.depth <= last_depths[-1]

    def add(self, node: Node) -> int:
        """Protects a page and its ancestors. Returns how many of them were not protected before."""
        added = 0
        while parent := (start := node.chain_start).parent:
            if last_depths := self._last_depths.get(start):
                added += max(node.depth - last_depths[-1], 0)
                insort(last_depths, node.depth)
                break
            self._last_depths[start] = [node.depth]
            added += node.depth - parent.depth
            node = parent
        return added

    def remove(self, node: Node) -> int:
        """Undoes one call of `add`. Returns how many pages are no longer protected."""
        removed = 0
        while parent := (start := node.chain_start).parent:
            last_depths = self._last_depths[start]
            last_depths.remove(node.depth)
            if last_depths:
                removed += max(node.depth - last_depths[-1], 0)
                break
            del self._last_depths[start]
            removed += node.depth - parent.depth
            node = parent
        return removed
