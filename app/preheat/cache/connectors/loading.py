"""A `Load` reads a cached prefix out of the tiers, for an engine that keeps its own memory."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from preheat.cache.index.labels import PartLabel
from preheat.cache.index.tree import Node
from preheat.cache.tiers.base import TierRead
from preheat.cache.tiers.cost_model import CostModel
from preheat.cache.tiers.read_ahead import ReadAhead
from preheat.kv_layout import PAGE_SIZE, Chunks, Rows

ImportRows = Callable[[int, Sequence[Rows]], None]
"""It passes consecutive pages to the engine, with the position of their first token."""


class LoadFailed(Exception):
    """A tier lost some of the prefix, could not read it, or was too slow."""

    def __init__(self, *, may_retry: bool) -> None:
        super().__init__()
        self.may_retry = may_retry
        """It is set if the tier has dropped what it lost, so that a new plan will take the next longest prefix."""


class LoadResult(NamedTuple):
    """This is what is left for the caller once a load has handed over all its pages."""

    hits: Counter[str]
    """This counts the tokens by tier, in the order of the prompt."""
    state: Chunks
    """This is the engine's state at the checkpoint, and is empty where there is none."""


@dataclass(frozen=True)
class Load:
    """A load is a plan to read the first `length` tokens: their pages, and then the parts of any checkpoint.

    A checkpoint starts with the rows of the tokens after the last whole page, and goes on with the engine's state.
    """

    length: int
    token_bytes: int
    reads: Sequence[TierRead]
    cost_model: CostModel
    state_bytes: int = 0

    @property
    def nodes(self) -> list[Node]:
        return [node for read in self.reads for node in read.nodes]

    @property
    def size(self) -> int:
        """Returns how many bytes the engine will have to take in."""
        return self.length * self.token_bytes + self.state_bytes

    @property
    def is_durable(self) -> bool:
        """Says whether all of the prefix may leave memory, and so may pass through a file on disk."""
        return all(node.retention is None or node.retention.durable for node in self.nodes)

    def run(self, import_rows: ImportRows) -> LoadResult:
        """Hands the pages over as they arrive, so that few are in memory at once. Raises `LoadFailed`."""
        reads = ReadAhead(self.reads, self.cost_model, indivisible_tokens=self.length)
        hits: Counter[str] = Counter()
        parts: list[Rows] = []
        while arrived := reads.take(wait=True):
            read, pages = arrived
            position = hits.total()
            if read.nodes[0].is_checkpoint:
                for part, padded in zip(read.nodes, pages, strict=True):
                    parts.append(PartLabel.unpack(part.tokens).content_of(padded))
                hits[read.tier.name] += self.length - position  # The first part counts for the tail's tokens.
            else:
                *whole_pages, last_page = pages
                last_page_start = position + len(whole_pages) * PAGE_SIZE
                pages = [*whole_pages, last_page[: self.length - last_page_start]]  # The match may end inside it.
                import_rows(position, pages)
                hits[read.tier.name] += sum(map(len, pages))
        if reads.status != "done":
            raise LoadFailed(may_retry=reads.status == "pages lost")
        if not parts:
            return LoadResult(hits, Chunks())

        checkpoint = Chunks(parts)
        tail_length = self.length % PAGE_SIZE
        tail_bytes = tail_length * self.token_bytes
        if tail_length:
            tail_rows = np.concatenate(checkpoint.between(0, tail_bytes).arrays).reshape(tail_length, -1)
            import_rows(self.length - tail_length, [tail_rows])
        return LoadResult(+hits, checkpoint.between(tail_bytes, tail_bytes + self.state_bytes))
