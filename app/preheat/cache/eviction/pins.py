"""Prefixes that were promised a least lifetime. Each page of one has its deadline, in `Node.pinned_until`."""

from collections import Counter
from collections.abc import Iterator

from preheat.cache.index.tree import Node


class Pins:
    def __init__(self) -> None:
        self.broken: Counter[str] = Counter()
        """For each tenant, the pins that could not be kept."""
        self.changes = 0
        self._ends: dict[Node, bool] = {}  # each pin's last page, and whether the pin is still whole

    def add(self, end: Node, until: float, *, is_whole: bool = True) -> None:
        node = end
        while node.parent and node.pinned_until < until:
            node.pinned_until = until
            self._ends.pop(node, None)  # this pin outlasts that one
            node = node.parent
        if node is not end:
            self._ends[end] = is_whole
            self.changes += 1

    def on_forget(self, node: Node, heir: Node | None, now: float) -> None:
        """A page leaves the index. `heir` is a longer one that starts like it."""
        is_whole = self._ends.pop(node, None)
        if is_whole is None or node.pinned_until <= now:
            return
        self.changes += 1
        if heir:
            self.add(heir, node.pinned_until, is_whole=is_whole)
            return
        self.broken[node.namespace.tenant] += is_whole
        if node.parent and node.parent.parent:
            self._ends.setdefault(node.parent, False)

    def ends(self, now: float) -> Iterator[Node]:
        return (node for node in self._ends if node.pinned_until > now)

    def expire(self, now: float) -> None:
        self._ends = {node: self._ends[node] for node in self.ends(now)}
