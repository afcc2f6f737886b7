"""Reads a cached prefix out of the tiers, for an engine that keeps its own state."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from preheat.cache.index.checkpoints import PartLabel
from preheat.cache.index.tree import Node
from preheat.cache.tiers.base import Read
from preheat.cache.tiers.read_ahead import CostModel, ReadAhead
from preheat.kv_layout import PAGE_SIZE, Chunks, Rows

TakeRows = Callable[[int, Sequence[Rows]], None]
"""Takes the position of a token, and consecutive pages from there."""


class LoadFailed(Exception):
    def __init__(self, *, may_retry: bool) -> None:
        super().__init__()
        self.may_retry = may_retry
        """The tier has disowned what it could not read, so a new plan will take the next longest prefix."""


class Loaded(NamedTuple):
    hits: Counter[str]
    """This counts the tokens by tier, in the order of the prompt."""
    state: Chunks
    """This is the engine's state at the checkpoint, and is empty where there is none."""


@dataclass(frozen=True)
class Load:
    """A plan to read a prefix: its pages, and then the parts of its checkpoint if it needs one.

    A checkpoint starts with the rows of the tokens after the last whole page, and goes on with the engine's state.
    """

    length: int
    token_bytes: int
    reads: Sequence[Read]
    cost_model: CostModel
    state_bytes: int = 0

    @property
    def nodes(self) -> list[Node]:
        return [node for read in self.reads for node in read.nodes]

    @property
    def size(self) -> int:
        return self.length * self.token_bytes + self.state_bytes

    @property
    def is_durable(self) -> bool:
        """Says whether all of it may leave memory."""
        return all(node.retention is None or node.retention.durable for node in self.nodes)

    def run(self, take_rows: TakeRows) -> Loaded:
        """Hands the pages over as they arrive, so that few are in memory at once. Raises `LoadFailed`."""
        promotion = ReadAhead(self.reads, self.length, self.cost_model, is_indivisible=True)
        hits: Counter[str] = Counter()
        parts: list[Rows] = []
        while arrived := promotion.take(wait=True):
            read, pages = arrived
            position = hits.total()
            if read.nodes[0].is_state:
                sizes = (PartLabel.of(part).size for part in read.nodes)
                parts += [page.reshape(-1)[:size] for page, size in zip(pages, sizes, strict=True)]
                hits[read.tier.name] += self.length - position
                continue
            *whole, last = pages
            pages = [*whole, last[: self.length - position - len(whole) * PAGE_SIZE]]
            take_rows(position, pages)
            hits[read.tier.name] += sum(map(len, pages))
        if promotion.state != "done":
            raise LoadFailed(may_retry=promotion.state == "failed")
        if not parts:
            return Loaded(hits, Chunks())

        tail_length = self.length % PAGE_SIZE
        checkpoint, tail_bytes = Chunks(parts), tail_length * self.token_bytes
        if tail_length:
            tail = np.concatenate(checkpoint.between(0, tail_bytes).arrays).reshape(tail_length, -1)
            take_rows(self.length - tail_length, [tail])
        return Loaded(+hits, checkpoint.between(tail_bytes, tail_bytes + self.state_bytes))
