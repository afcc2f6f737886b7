"""A `ReadRate` estimates how fast one tier's snapshots can be read, even while no request reads them."""

import time
from collections.abc import Callable, Sequence
from concurrent import futures
from math import inf
from typing import Any

from preheat.cache.tiers.base import TierRead
from preheat.cache.tiers.read_ahead import MAX_STARTED_READS
from preheat.utils.executor import DaemonExecutor
from preheat.utils.throughput import Throughput
from preheat.utils.units import MIB

_SAMPLE_BYTES = 16 * MIB
"""It takes this many bytes to tell a tier's speed from the fixed cost of a read."""
_GUESSED_BYTES_PER_SECOND = 1e9
_PROBE_INTERVAL_SECONDS = 60
_PROBE_TIMEOUT_SECONDS = 10

_probe_thread = DaemonExecutor("read-probe", 1)


class ReadRate(Throughput):
    """This measures bytes per second, from a guess of 1 GB/s.

    A tier that seems slower than computing is not read, and so would never be seen to be faster. Trying it again on a
    request would delay that request. So it is *probed*: some declined reads are made in the background, and timed.
    """

    def __init__(self, parallel_reads: int) -> None:
        super().__init__(lasting_amount=_SAMPLE_BYTES)
        self.record(_SAMPLE_BYTES, _SAMPLE_BYTES / _GUESSED_BYTES_PER_SECOND)
        self._parallel_reads = min(parallel_reads, MAX_STARTED_READS)
        self._last_probe = -inf

    def probe(self, declined: Sequence[TierRead]) -> None:
        """Starts to time the first few of these reads, unless there was a probe lately."""
        reads = [read for read in declined if read.stored_bytes][: self._parallel_reads]
        now = time.monotonic()
        if reads and now - self._last_probe >= _PROBE_INTERVAL_SECONDS:
            self._last_probe = now
            size = sum(read.stored_bytes for read in reads)
            _probe_thread.submit(self.time_reads, [read.start for read in reads], size, _PROBE_TIMEOUT_SECONDS)

    def time_reads(self, starts: Sequence[Callable[[], futures.Future[Any]]], size: int, timeout: float) -> None:
        """Starts reads of `size` bytes in all, and replaces the estimate if all of them succeed in time."""
        expected_seconds = self.seconds_for(size) or 0.0
        started = time.monotonic()
        done, pending = futures.wait([start() for start in starts], timeout)
        seconds = time.monotonic() - started
        for future in pending:
            future.cancel()
        if pending or not all(not future.exception() and future.result() for future in done):
            return
        # Small reads can show that a tier is faster than it seemed, but not that it is slower.
        if size >= _SAMPLE_BYTES or seconds < expected_seconds:
            self.start_over(_SAMPLE_BYTES, seconds * _SAMPLE_BYTES / size)
