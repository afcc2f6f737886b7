"""Pages in the host's memory."""

from collections.abc import Sequence
from functools import partial

from preheat.cache.index.tree import Node
from preheat.cache.tiers.base import Read, Tier, ready
from preheat.kv_layout import RowLayout, Rows


class RamTier(Tier[Rows]):
    name = "ram"

    def reads(self, nodes: Sequence[Node], layout: RowLayout) -> list[Read]:
        # A read holds its rows, so eviction cannot come between it and them.
        runs = (nodes[at : at + layout.run_pages] for at in range(0, len(nodes), layout.run_pages))
        return [Read(self, run, 0.0, partial(ready, [self.table.locations[node] for node in run])) for run in runs]

    def drop(self, node: Node) -> None:
        self.table.charge(node.namespace.tenant, -self.table.remove(node).nbytes)

    def _size(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> int:
        return sum(page.nbytes for page in rows)

    def _keep(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> None:
        for node, page in zip(nodes, rows, strict=True):
            self.table.charge(node.namespace.tenant, page.nbytes)
            # A view would keep a whole run's memory alive, outside the budget.
            self.table.add(node, page if page.base is None else page.copy())
