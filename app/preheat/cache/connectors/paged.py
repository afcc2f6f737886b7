"""The `PagedConnector` caches attention KV for an engine that keeps its own memory, and can import and export KV."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from preheat.cache.connectors.base import Connector
from preheat.cache.connectors.loading import Load, LoadFailed
from preheat.cache.connectors.writing import TierWriter, WriteContext
from preheat.cache.index.lookup import LookupResult
from preheat.cache.index.tree import Node
from preheat.cache.prefix_cache import PrefixCache
from preheat.cache.tiers.cost_model import CostModel, plan_reads
from preheat.identity import Namespace
from preheat.kv_layout import PAGE_SIZE, RowLayout, Rows

ExportRows = Callable[[slice], Rows]
"""It returns the KV of a range of token positions, from the engine's memory."""


@dataclass(frozen=True)
class LoadedPages:
    """This is the state of a prefix, in one array."""

    rows: Rows
    hits: Counter[str]
    """This counts the tokens by tier, in the order of the prompt."""

    @property
    def length(self) -> int:
        return self.hits.total()


class PagedConnector(Connector):
    """This connector is for state that can be cut at any token."""

    def __init__(self, cache: PrefixCache, layout: RowLayout, cost_model: CostModel) -> None:
        super().__init__(cache)
        self._cost_model = cost_model
        self._layout = layout

    def find(self, namespace: Namespace, tokens: Sequence[int]) -> LookupResult:
        """Reports what the cache has of a prompt, and changes nothing."""
        return self._cache.find(namespace, tokens)

    def resumable(self, namespace: Namespace, tokens: Sequence[int], position: int) -> int:
        """Returns the length of the longest cached prefix, up to `position`, from which the engine could resume."""
        return self._cache.match(namespace, tokens[:position]).length

    def plan(self, namespace: Namespace, tokens: Sequence[int], held: int | None) -> Load | None:
        """Plans to load the longest prefix, if that is faster than computing it.

        The engine already has the first `held` tokens. If `held` is None, the prefix is loaded whatever that costs.
        """
        cost_model = CostModel() if held is None else self._cost_model  # One that has measured nothing always loads.
        held = held or 0
        with self._context.lock:
            match = self._cache.match(namespace, tokens)
            if match.length <= held:
                return None
            reads = plan_reads(self._cache.tiers, match.nodes, match.length, self._layout, cost_model, held)
            pages = [node for read in reads for node in read.nodes]
            length = min(len(pages) * PAGE_SIZE, match.length)
            if length <= held:
                return None
            self._touch(pages)
            return Load(length, self._layout.token_bytes, reads, cost_model)

    def fetch(self, namespace: Namespace, tokens: Sequence[int], held: int | None) -> LoadedPages | None:
        """Loads what `plan` chooses into one array. If pages turn out to be lost, it tries the next longest prefix."""
        pages: list[Rows] = []
        while load := self.plan(namespace, tokens, held):
            pages.clear()
            try:
                result = load.run(lambda _position, arrived: pages.extend(arrived))
            except LoadFailed as failure:
                if not failure.may_retry:
                    return None
            else:
                return LoadedPages(np.concatenate(pages), result.hits)
        return None

    def is_missing_from_a_tier(self, load: Load) -> bool:
        """Says whether storing what was loaded would add to a tier, as it does to RAM after a restart."""
        with self._context.lock:
            return any(tier.wants(node) for tier in self._cache.tiers for node in load.nodes)

    def store(self, write_context: WriteContext, tokens: Sequence[int], rows: ExportRows) -> None:
        """Records a use of these tokens, and writes those of their pages that some tier lacks."""
        with self._indexed_path(write_context, tokens[: write_context.write_options.max_cached_tokens]) as path:
            self._write_pages(TierWriter(self._cache, write_context), path, rows)

    def _write_pages(self, writer: TierWriter, path: Sequence[Node], rows: ExportRows) -> None:
        """Exports and writes a path one run at a time, and skips the runs that no tier wants."""
        for start in range(0, len(path), self._layout.run_pages):
            run = path[start : start + self._layout.run_pages]
            if writer.wants(run):
                writer.write(run, [rows(slice(node.token_start, node.token_end)) for node in run], self._layout)
