"""A pin promises that a prefix stays cached until a deadline. Each of its pages has that in `Node.pinned_until`."""

from collections import Counter
from collections.abc import Iterator

from preheat.cache.index.tree import Node


class Pins:
    """This class sets the deadlines, and tracks each pin by its last page, to count the pins and to save them."""

    def __init__(self) -> None:
        self.broken: Counter[str] = Counter()
        """This counts, for each tenant, the pins that could not be kept."""
        self.version = 0
        """It rises with every change, so the disk tier can tell when its pin files are out of date."""
        # A pin that is no longer intact has been counted as broken, and must not be counted again.
        self._is_intact_by_last_page: dict[Node, bool] = {}

    def add(self, last_page: Node, until: float, *, is_intact: bool = True) -> None:
        """Pins a page and its ancestors until a time, except those that are already pinned for as long."""
        node = last_page
        while node.parent and node.pinned_until < until:
            node.pinned_until = until
            self._is_intact_by_last_page.pop(node, None)  # The new pin covers and outlasts one that ended here.
            node = node.parent
        if node is not last_page:
            self._is_intact_by_last_page[last_page] = is_intact
            self.version += 1

    def on_removed(self, node: Node, successor: Node | None, now: float) -> None:
        """Handles a pin whose last page has left the index.

        The pin moves to the `successor`, which is a longer page that starts with the same tokens. Without one the pin
        is broken, and goes on to cover only the pages that are left.
        """
        is_intact = self._is_intact_by_last_page.pop(node, None)
        if is_intact is None or node.pinned_until <= now:
            return
        self.version += 1
        if successor:
            self.add(successor, node.pinned_until, is_intact=is_intact)
            return
        if is_intact:
            self.broken[node.namespace.tenant] += 1
        if node.parent and node.parent.parent:  # The root is no page.
            self._is_intact_by_last_page.setdefault(node.parent, False)

    def last_pages(self, now: float) -> Iterator[Node]:
        """Yields the last page of each pin that is still in force."""
        return (node for node in self._is_intact_by_last_page if node.pinned_until > now)

    def expire(self, now: float) -> None:
        """Forgets the pins whose deadline has passed."""
        self._is_intact_by_last_page = {node: self._is_intact_by_last_page[node] for node in self.last_pages(now)}
