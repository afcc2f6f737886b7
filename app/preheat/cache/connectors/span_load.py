"""A `SpanLoad` reads spans and a checkpoint out of the tiers, straight into an engine's memory on several threads."""

import os
import time
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent import futures
from dataclasses import dataclass, field

from preheat.cache.index.labels import PartLabel
from preheat.cache.index.tree import Node
from preheat.cache.tiers.base import TierRead
from preheat.cache.tiers.cost_model import CostModel
from preheat.cache.tiers.read_ahead import MAX_STARTED_READS, ReadAhead
from preheat.kv_layout import Chunks, Rows
from preheat.utils.executor import DaemonExecutor

SpanMemory = Callable[[int], Chunks | None]
"""It returns the engine's memory for the span that ends at a position, or None to pass that span over."""

_COPY_THREADS = min(os.cpu_count() or 1, 8)
_STARTED_READS = min(max(os.cpu_count() or 1, MAX_STARTED_READS), 16)
"""The engine is in another process, so more threads than usual can read without holding it up."""
_MIN_TRIAL_SECONDS = 0.05
_TRIAL_SHARE = 1 / 4
"""A load's pace is judged once it has taken this share of the time that computing would."""

_copy_threads = DaemonExecutor("span-load", _COPY_THREADS)


@dataclass
class SpanLoadResult:
    """This says how far a load came."""

    length: int
    """The spans before this position have arrived."""
    is_whole: bool = False
    may_retry: bool = False
    """It is set if a tier has dropped what it lost, so that a new plan will take the next longest prefix."""
    hits: Counter[str] = field(default_factory=Counter)
    """This counts the tokens that arrived, by tier."""


@dataclass(frozen=True)
class SpanLoad:
    """This is a plan to take an engine on from its first `start` tokens to `length`."""

    start: int
    length: int
    span_tokens: int
    reads: Sequence[TierRead]
    """These fetch the last page of each span, and then the parts of any checkpoint."""
    cost_model: CostModel

    @property
    def has_checkpoint(self) -> bool:
        return self.reads[-1].nodes[0].is_checkpoint

    def run(self, spans: SpanMemory, checkpoint: Chunks, patience: Callable[[], float]) -> SpanLoadResult:
        """Fills the engine's memory, and touches none of it after it has returned.

        It stops early if the rest would take longer to load than `patience()` times as long as to compute.
        """
        wanted = [read for read in self.reads if read.nodes[0].is_checkpoint or _has_target(read, spans)]
        result = SpanLoadResult(self.start, is_whole=not wanted)
        if not wanted:
            return result
        started = time.monotonic()
        tokens = self.length - self.start
        reads = ReadAhead(wanted, self.cost_model, indivisible_tokens=tokens, max_started=_STARTED_READS)
        copies: deque[futures.Future[None]] = deque()
        taken = 0
        try:
            while arrived := reads.take(wait=True):
                read, pages = arrived
                if len(copies) >= 2 * _COPY_THREADS:  # Each copy that waits keeps its pages in memory.
                    copies.popleft().result()
                copies.append(_copy_threads.submit(_copy_pages, read.nodes, pages, spans, checkpoint))
                self._count(read, spans, result)
                taken += 1
                # Reads that started together end together, so the pace shows only at the end of such a round.
                is_between_rounds = taken % _STARTED_READS == 0 and taken < len(wanted)
                if is_between_rounds and self._is_too_slow(time.monotonic() - started, wanted, taken, patience()):
                    read.tier.faults.report("slow_reads", f"The {read.tier.name} tier is slow, so a prompt is computed")
                    break
        finally:
            reads.cancel()
            futures.wait(copies)
        for copy in copies:
            copy.result()
        result.is_whole = reads.status == "done"
        result.may_retry = reads.status == "pages lost"
        return result

    def _count(self, read: TierRead, spans: SpanMemory, result: SpanLoadResult) -> None:
        if read.nodes[0].is_checkpoint:  # It counts for the tokens that no span does.
            result.hits[read.tier.name] += self.length - self.start - result.hits.total()
        else:
            result.length = read.nodes[-1].token_end
            result.hits[read.tier.name] += self.span_tokens * sum(bool(spans(node.token_end)) for node in read.nodes)

    def _is_too_slow(self, elapsed: float, reads: Sequence[TierRead], taken: int, patience: float) -> bool:
        """Says whether the rest of the load, at its pace so far, would take longer than what it spares."""
        computing_seconds = self.cost_model.compute.seconds_for(self.length - self.start)
        if computing_seconds is None or elapsed < max(computing_seconds * _TRIAL_SHARE, _MIN_TRIAL_SECONDS):
            return False
        share_left = sum(len(read.nodes) for read in reads[taken:]) / sum(len(read.nodes) for read in reads)
        spared_seconds = computing_seconds if self.has_checkpoint else computing_seconds * share_left
        return elapsed * share_left / (1 - share_left) > spared_seconds * patience


def _has_target(read: TierRead, spans: SpanMemory) -> bool:
    return any(spans(node.token_end) for node in read.nodes)


def _copy_pages(nodes: Sequence[Node], pages: Sequence[Rows], spans: SpanMemory, checkpoint: Chunks) -> None:
    for node, page in zip(nodes, pages, strict=True):
        if node.is_checkpoint:
            label = PartLabel.unpack(node.tokens)
            checkpoint.between(label.start, label.start + label.size).copy_from(page.reshape(-1))
        elif target := spans(node.token_end):
            target.copy_from(page.reshape(-1))
