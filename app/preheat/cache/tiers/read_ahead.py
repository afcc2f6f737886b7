"""Brings pages up from the lower tiers, where that beats computing them."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent import futures
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from preheat.cache.index.tree import Node
from preheat.cache.tiers.base import AnyTier, Read
from preheat.kv_layout import PAGE_SIZE, RowLayout, Rows
from preheat.utils.throughput import Throughput

_AHEAD = 8  # reads under way at once
_PATIENCE = (1.0, 10.0)  # the least and the most seconds to wait for one read

State = Literal["loading", "done", "failed", "given up"]


@dataclass(frozen=True)
class CostModel:
    """Of one model on its engine."""

    compute: Throughput = field(default_factory=Throughput)
    """Prompt tokens a second."""
    upload: Throughput = field(default_factory=lambda: Throughput(16 << 20, 0.004))
    """Bytes of rows a second, from the host's memory into the engine."""
    noise: float = 0.01
    """Seconds that the estimates cannot tell apart. Within them loading wins, since it spares the device."""

    def upload_seconds(self, size: int) -> float:
        return self.upload.seconds_for(size) or 0.0

    def favour_loading(self, size: int, tokens: int, reading_seconds: float = 0) -> bool:
        """Weighs loading so many bytes against computing so many tokens."""
        computing = self.compute.seconds_for(tokens)
        return computing is None or reading_seconds + self.upload_seconds(size) <= computing + self.noise


def plan_reads(
    tiers: Sequence[AnyTier],
    nodes: Sequence[Node],
    tokens: int,
    layout: RowLayout,
    cost_model: CostModel,
    held: int = 0,
) -> list[Read]:
    """Read each page from the first tier that has it, up to where the time saved is greatest.

    Of the pages' first `tokens`, all but the first `held` would otherwise be computed.
    """
    by_tier = groupby(nodes, lambda node: next(tier for tier in tiers if node in tier.table.locations))
    reads = [read for tier, own in by_tier for read in tier.reads(list(own), layout)]
    per_token = cost_model.compute.seconds_for(1)
    if per_token is None:
        return reads
    saved, pages, seconds = [0.0], 0, 0.0
    for read in reads:
        pages += len(read.nodes)
        seconds += read.seconds + cost_model.upload_seconds(len(read.nodes) * PAGE_SIZE * layout.token_bytes)
        saved.append((min(pages * PAGE_SIZE, tokens) - held) * per_token - seconds)
    if max(saved) <= 0 and seconds > cost_model.noise:
        return []
    enough = max(saved) - cost_model.noise
    return reads[: max(count for count, own in enumerate(saved) if own >= enough)]


class ReadAhead:
    """Reads that run ahead on the tiers' threads, and are taken in order."""

    def __init__(
        self, reads: Sequence[Read], length: int, cost_model: CostModel, *, is_indivisible: bool = False
    ) -> None:
        """`is_indivisible` says that the pages which have arrived are of no use without the rest."""
        self._is_indivisible = is_indivisible
        self.length = length
        """Where the match ends, which may be inside the last page."""
        self.state: State = "loading"
        self._cost_model = cost_model
        self._planned = deque(reads)
        self._started: deque[tuple[Read, Future[Sequence[Rows] | None]]] = deque()
        self._progressed = time.monotonic()
        self._start_more()

    def take(self, *, wait: bool = False) -> tuple[Read, Sequence[Rows]] | None:
        """The next read's pages, if they are here, or with `wait`, if they come in time."""
        if self.state != "loading":
            return None
        read, future = self._started[0]
        if wait:
            futures.wait([future], self._patience())
        if not future.done():
            if wait or time.monotonic() - self._progressed > self._patience():
                read.tier.faults.report("slow_reads", f"The {read.tier.name} tier is slow, so a prompt is computed")
                self.stop("given up")
            return None
        if future.exception() or (rows := future.result()) is None:
            self.stop("given up" if future.exception() else "failed")
            return None
        self._started.popleft()
        self._progressed = time.monotonic()
        self._start_more()
        if not self._started:
            self.state = "done"
        return read, rows

    def stop(self, state: State) -> None:
        self.state = state
        for _, future in self._started:
            future.cancel()
        self._started.clear()

    def _patience(self) -> float:
        """As long as it would take to compute what would be lost by giving up."""
        left = [*(read for read, _ in self._started), *self._planned]
        tokens = self.length if self._is_indivisible else sum(len(read.nodes) for read in left) * PAGE_SIZE
        seconds = self._cost_model.compute.seconds_for(tokens)
        return _PATIENCE[1] if seconds is None else min(max(seconds, _PATIENCE[0]), _PATIENCE[1])

    def _start_more(self) -> None:
        while self._planned and len(self._started) < _AHEAD:
            read = self._planned.popleft()
            self._started.append((read, read.start()))
