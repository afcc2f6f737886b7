"""Speeds, measured while running."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

_HALF_LIFE = 60.0
_MEDIAN_RECORDS = 16


class Throughput:
    """An amount per second, in which recent work counts most. Safe to share between threads.

    A prior is a measurement that never fades. With a hopeful one, work that was given up as slow is tried again.
    """

    def __init__(self, prior_amount: float = 0, prior_seconds: float = 0) -> None:
        self._prior = (prior_amount, prior_seconds)
        self._amount = self._seconds = 0.0
        self._active = 0
        self._updated = time.monotonic()
        self._lock = threading.Lock()

    def record(self, amount: float, seconds: float) -> None:
        with self._lock:
            self._advance()
            self._amount += amount
            self._seconds += seconds

    @contextmanager
    def measuring(self, amount: float) -> Iterator[None]:
        """Time during which several threads are at work counts once."""
        with self._lock:
            self._advance()
            self._active += 1
        try:
            yield
        finally:
            with self._lock:
                self._advance()
                self._active -= 1
                self._amount += amount

    def seconds_for(self, amount: float) -> float | None:
        """None until anything is known."""
        with self._lock:
            self._advance()
            done = self._amount + self._prior[0]
            return amount * (self._seconds + self._prior[1]) / done if done > 1e-9 else None

    def _advance(self) -> None:
        elapsed = time.monotonic() - self._updated
        self._updated += elapsed
        fade = 0.5 ** (elapsed / _HALF_LIFE)
        self._amount *= fade
        self._seconds = self._seconds * fade + (elapsed if self._active else 0)


class MedianThroughput(Throughput):
    """The rate of the middle unit of recent work, which a few stalled records do not move.

    An engine's own timings include the compiling of kernels, and work that it did for others meanwhile.
    """

    def __init__(self) -> None:
        super().__init__()
        self._records: deque[tuple[float, float]] = deque(maxlen=_MEDIAN_RECORDS)
        self._unit_seconds: float | None = None

    def record(self, amount: float, seconds: float) -> None:
        with self._lock:
            self._records.append((seconds / amount, amount))
            remaining = sum(own for _, own in self._records) / 2
            for unit_seconds, own in sorted(self._records):
                remaining -= own
                if remaining <= 0:
                    self._unit_seconds = unit_seconds
                    return

    def seconds_for(self, amount: float) -> float | None:
        return None if self._unit_seconds is None else amount * self._unit_seconds
