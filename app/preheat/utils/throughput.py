"""These classes measure how fast work goes while the server runs, to predict how long more of it will take."""

import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager

_MEDIAN_WINDOW_RECORDS = 16
_LARGE_STEP_TOKENS = 512


class Throughput:
    """This estimates an amount per second, such as bytes or tokens. It is safe to share between threads.

    Measurements decay exponentially, so recent work counts most. They stop decaying once they are down to
    `lasting_amount`, so an idle server does not forget them. The prior is a measurement that never decays. With an
    optimistic prior, the estimate recovers over time, so that work which was given up as too slow is tried again.
    """

    def __init__(
        self,
        prior_amount: float = 0,
        prior_seconds: float = 0,
        *,
        half_life_seconds: float = 60,
        lasting_amount: float = 1,
    ) -> None:
        self._prior_amount = prior_amount
        self._prior_seconds = prior_seconds
        self._half_life_seconds = half_life_seconds
        self._lasting_amount = lasting_amount
        self._amount = 0.0
        self._seconds = 0.0
        self._open_measurements = 0
        self._updated_at = time.monotonic()
        self._lock = threading.Lock()

    def record(self, amount: float, seconds: float) -> None:
        """Adds work that the caller has timed."""
        with self._lock:
            self._advance_to_now()
            self._amount += amount
            self._seconds += seconds

    def start_over(self, amount: float, seconds: float) -> None:
        """Puts this measurement in the place of all the earlier ones."""
        with self._lock:
            self._advance_to_now()
            self._amount = amount
            self._seconds = seconds

    @contextmanager
    def measuring(self, amount: float) -> Iterator[None]:
        """Times the work in a `with` block. Time during which several threads are in such blocks counts once."""
        with self._lock:
            self._advance_to_now()
            self._open_measurements += 1
        try:
            yield
        finally:
            with self._lock:
                self._advance_to_now()
                self._open_measurements -= 1
                self._amount += amount

    def seconds_for(self, amount: float) -> float | None:
        """Returns how long this amount is expected to take, or None if there is no measurement and no prior."""
        with self._lock:
            self._advance_to_now()
            known_amount = self._amount + self._prior_amount
            known_seconds = self._seconds + self._prior_seconds
        return amount * known_seconds / known_amount if known_amount else None

    def _advance_to_now(self) -> None:
        """Decays the totals by the time since the last update, and counts that time if work was being measured."""
        now = time.monotonic()
        elapsed = now - self._updated_at
        self._updated_at = now
        if self._amount > self._lasting_amount:
            decay = max(0.5 ** (elapsed / self._half_life_seconds), self._lasting_amount / self._amount)
            self._amount *= decay
            self._seconds *= decay
        if self._open_measurements:
            self._seconds += elapsed


class PrefillThroughput(Throughput):
    """This estimates the tokens per second of a long prefill, from the durations of an engine's steps.

    A small step's time is mostly fixed, so that a run of short turns would make a GPU look several times slower than
    it is. Small steps therefore count only until there has been a large one.
    """

    def __init__(self) -> None:
        super().__init__()
        self._has_large_step = False

    def record(self, amount: float, seconds: float) -> None:
        is_large = amount >= _LARGE_STEP_TOKENS
        if is_large or not self._has_large_step:
            super().record(amount, seconds)
        self._has_large_step |= is_large


class MedianThroughput(Throughput):
    """This estimate is the median of the last few records, weighted by their amounts, so a few stalls do not move it.

    It suits an engine's own timings, which include compiling kernels and work done for other requests meanwhile.
    """

    def __init__(self) -> None:
        super().__init__()
        self._records: deque[tuple[float, float]] = deque(maxlen=_MEDIAN_WINDOW_RECORDS)
        """Each record has its seconds for one unit, and its amount."""
        self._median_seconds_per_unit: float | None = None

    def record(self, amount: float, seconds: float) -> None:
        with self._lock:
            self._records.append((seconds / amount, amount))
            amount_to_median = sum(recorded_amount for _, recorded_amount in self._records) / 2
            for seconds_per_unit, recorded_amount in sorted(self._records):
                amount_to_median -= recorded_amount
                if amount_to_median <= 0:
                    self._median_seconds_per_unit = seconds_per_unit
                    return

    def seconds_for(self, amount: float) -> float | None:
        if self._median_seconds_per_unit is None:
            return None
        return amount * self._median_seconds_per_unit
