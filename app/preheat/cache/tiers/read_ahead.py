"""A `ReadAhead` runs several reads at once on the tiers' threads, and hands over their pages in order."""

import time
from collections import deque
from collections.abc import Sequence
from concurrent import futures
from typing import Literal

from preheat.cache.tiers.base import ReadFuture, TierRead
from preheat.cache.tiers.cost_model import CostModel
from preheat.kv_layout import PAGE_SIZE, Rows

MAX_STARTED_READS = 8
_MIN_TIMEOUT_SECONDS = 1.0
_MAX_TIMEOUT_SECONDS = 10.0

LoadStatus = Literal["loading", "done", "pages lost", "given up"]
"""After "pages lost" a tier has dropped what it could not read. After "given up" it still lists the pages."""


class ReadAhead:
    """The first read that fails or times out ends the load. The prompt's other tokens are then computed."""

    def __init__(
        self,
        reads: Sequence[TierRead],
        cost_model: CostModel,
        *,
        indivisible_tokens: int | None = None,
        max_started: int = MAX_STARTED_READS,
    ) -> None:
        """Starts the first reads. If no page is of use without the rest, pass their tokens as `indivisible_tokens`."""
        self.status: LoadStatus = "loading"
        self._indivisible_tokens = indivisible_tokens
        self._max_started = max_started
        self._cost_model = cost_model
        self._unstarted = deque(reads)
        self._started: deque[tuple[TierRead, ReadFuture]] = deque()
        self._last_progress = time.monotonic()
        self._start_more()

    def take(self, *, wait: bool = False) -> tuple[TierRead, Sequence[Rows]] | None:
        """Returns the next read and its pages' rows if they have arrived, or with `wait`, if they arrive in time."""
        if self.status != "loading":
            return None
        read, future = self._started[0]
        if wait:
            futures.wait([future], self._timeout_seconds())
        if not future.done():
            if wait or time.monotonic() - self._last_progress > self._timeout_seconds():
                read.tier.faults.report("slow_reads", f"The {read.tier.name} tier is slow, so a prompt is computed")
                self._end("given up")
            return None
        if future.exception():
            self._end("given up")
            return None
        rows = future.result()
        if rows is None:
            self._end("pages lost")
            return None
        self._started.popleft()
        self._last_progress = time.monotonic()
        self._start_more()
        if not self._started:
            self.status = "done"
        return read, rows

    def cancel(self) -> None:
        """Cancels the reads that no thread has begun, and lets go of the others' pages."""
        for _, future in self._started:
            future.cancel()
        self._started.clear()

    def _end(self, status: LoadStatus) -> None:
        self.status = status
        self.cancel()

    def _timeout_seconds(self) -> float:
        """Returns how long to wait for one read: about as long as it takes to compute what giving up would lose."""
        tokens_at_stake = self._indivisible_tokens
        if tokens_at_stake is None:
            remaining = [*(read for read, _ in self._started), *self._unstarted]
            tokens_at_stake = sum(len(read.nodes) for read in remaining) * PAGE_SIZE
        computing_seconds = self._cost_model.compute.seconds_for(tokens_at_stake)
        if computing_seconds is None:
            return _MAX_TIMEOUT_SECONDS
        return min(max(computing_seconds, _MIN_TIMEOUT_SECONDS), _MAX_TIMEOUT_SECONDS)

    def _start_more(self) -> None:
        while self._unstarted and len(self._started) < self._max_started:
            read = self._unstarted.popleft()
            self._started.append((read, read.start()))
