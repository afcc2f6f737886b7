"""The RAM tier keeps pages in the host's memory."""

from collections.abc import Sequence
from functools import partial

from preheat.cache.index.tree import Node
from preheat.cache.tiers.base import Tier, TierRead, completed_read
from preheat.kv_layout import PageMemory, RowLayout, Rows


class RamTier(Tier[Rows]):
    """A page's location in this tier's table is the array of its rows."""

    name = "ram"

    def reads(self, nodes: Sequence[Node], layout: RowLayout) -> list[TierRead]:
        reads = []
        for start in range(0, len(nodes), layout.run_pages):
            run = nodes[start : start + layout.run_pages]
            # The read holds the rows from now on, so an eviction before it starts cannot make it fail.
            rows = [self.table.locations[node] for node in run]
            reads.append(TierRead(self, run, 0.0, partial(completed_read, rows)))
        return reads

    def drop(self, node: Node) -> None:
        rows = self.table.remove(node)
        self.table.charge(node.namespace.tenant, -rows.nbytes)

    def _store(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> None:
        for node, page in zip(nodes, rows, strict=True):
            self.table.charge(node.namespace.tenant, page.nbytes)
            # A view would keep a whole run's memory alive, outside the budget.
            is_view = page.base is not None and not isinstance(page.base, PageMemory)
            self.table.add(node, page.copy() if is_view else page)
