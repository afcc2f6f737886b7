"""The eviction policy values a cached page by its hit density: the hits to expect for each second that it takes room.

Recency alone cannot tell a prompt that was sent once from the tenth turn of a conversation. So pages are put in reuse
classes, by how often their conversation has been reused. For each class the policy measures, on the tenant's own
traffic, how the chance of reuse falls with age. Until enough is measured, all pages have the same value, and the
least recently used one is evicted.
"""

from collections import deque
from collections.abc import Sequence
from itertools import groupby
from math import frexp

import numpy as np
from numpy.typing import NDArray

from preheat.cache.index.tree import Node, ReuseRecord
from preheat.identity import Key
from preheat.kv_layout import PAGE_SIZE
from preheat.utils.fair_lru import FairLRU

REUSE_CLASSES = 5
"""The classes are the pages that were reused never, once, 2 or 3 times, and more often; and new partial pages."""
_PARTIAL_PAGE_CLASS = REUSE_CLASSES - 1
_MOST_REUSED_CLASS = REUSE_CLASSES - 2

# Ages fall into bins whose ends double, from an eighth of a second on.
_AGE_BINS = 28
_FIRST_BIN_EXPONENT = -3
_BIN_ENDS = 2.0 ** np.arange(_FIRST_BIN_EXPONENT, _FIRST_BIN_EXPONENT + _AGE_BINS)
_BIN_WIDTHS = np.diff(_BIN_ENDS, prepend=0)
_BIN_STARTS = _BIN_ENDS - _BIN_WIDTHS

_FORECAST_RECORDS = 8192
"""A tenant's forecast is made from this many of its latest reuse records."""
_STALE_FRACTION = 1 / 32
"""A forecast is computed again once more than this fraction of its records is new."""
_MIN_RETURNS = 16
"""A forecast values all pages alike until it has seen pages reused this many times."""
_PRIOR_RECORDS = 2
"""It takes about this many records' worth of evidence to move a class away from the average."""
_GHOSTS_PER_PAGE = 16
_MAX_GHOSTS = 1 << 20

ByClassAndAge = NDArray[np.float64]
"""Such an array has a row for each reuse class, and a column for each age bin."""


class EvictionPolicy:
    """The policy learns from every request, and tells the tiers' tables what each page is worth."""

    def __init__(self) -> None:
        self._forecasts: dict[str, _Forecast] = {}
        # A ghost is the last record of an evicted page. Without ghosts, only reuse that came soon enough to be a hit
        # would ever be measured.
        self._ghosts: FairLRU[Key, ReuseRecord] = FairLRU(_MAX_GHOSTS)

    def observe(self, path: Sequence[Node], now: float) -> None:
        """Records that a request has used these pages. Each run of pages with one history gets a new record."""
        tenant = path[0].namespace.tenant
        forecast = self._forecasts.setdefault(tenant, _Forecast())
        for node in path:
            if not node.reuse and (ghost := self._ghosts.get(tenant, node.key)):
                node.reuse = ghost
                self._ghosts.discard(tenant, node.key)

        runs = [list(run) for _, run in groupby(path, lambda node: (node.reuse, node.num_tokens == PAGE_SIZE))]
        last_whole_run = next((run for run in reversed(runs) if run[0].num_tokens == PAGE_SIZE), None)
        inherited_count = 0
        for run in runs:
            previous = run[0].reuse
            if previous:
                reuse_count = previous.reuse_count + 1
                previous.returns.append((now - previous.time, len(run)))
                # New pages that continue a request inherit its count. A branch off that request starts afresh.
                continues_request = previous.ended_request and 2 * len(run) >= previous.num_pages
                inherited_count = reuse_count if continues_request else 0
            else:
                reuse_count = inherited_count
            if previous is None and run[0].num_tokens < PAGE_SIZE:
                reuse_class = _PARTIAL_PAGE_CLASS
            else:
                reuse_class = min(reuse_count.bit_length(), _MOST_REUSED_CLASS)
            record = ReuseRecord(tenant, now, reuse_class, reuse_count, len(run), run is last_whole_run)
            forecast.add(record)
            for node in run:
                node.reuse = record

    def hit_density(self, node: Node, now: float) -> float:
        """Returns the hits per second to expect from keeping this page. The lowest is evicted first."""
        forecast = self._forecasts.get(node.namespace.tenant)
        if forecast is None:
            return 0.0
        return forecast.hit_densities(now)[node.reuse_class][_age_bin(now - node.last_used)]

    def remember(self, node: Node, index_size: int) -> None:
        """Keeps the record of a page that has left the index as a ghost. A larger index may have more ghosts."""
        if node.reuse:
            self._ghosts.budget = min(max(index_size * _GHOSTS_PER_PAGE, 1), _MAX_GHOSTS)
            self._ghosts.put(node.reuse.tenant, node.key, node.reuse)

    def forget(self, tenant: str | None) -> None:
        """Drops one tenant's history, or that of all."""
        if tenant is None:
            self._forecasts.clear()
        else:
            self._forecasts.pop(tenant, None)
        self._ghosts.forget(tenant)


class _Forecast:
    """A forecast estimates one tenant's hit densities from its latest reuse records."""

    def __init__(self) -> None:
        self._records: deque[ReuseRecord] = deque(maxlen=_FORECAST_RECORDS)
        self._new_records = 0
        self._hit_densities: list[list[float]] = []

    def add(self, record: ReuseRecord) -> None:
        self._records.append(record)
        self._new_records += 1

    def hit_densities(self, now: float) -> list[list[float]]:
        """Returns the hit density by reuse class and age bin, as lists, which are faster to index than an array."""
        if self._new_records > len(self._records) * _STALE_FRACTION:
            self._new_records = 0
            densities = np.zeros((REUSE_CLASSES, _AGE_BINS))
            if sum(len(record.returns) for record in self._records) >= _MIN_RETURNS:
                densities = _best_hit_densities(self._hazard_rates(now))
                # Reuse never counts against a page. Classes that the evidence would invert tie, and go by recency.
                densities[:_PARTIAL_PAGE_CLASS] = np.maximum.accumulate(densities[:_PARTIAL_PAGE_CLASS])
            self._hit_densities = densities.tolist()
        return self._hit_densities

    def _hazard_rates(self, now: float) -> ByClassAndAge:
        """Returns how often pages were reused for each second that they waited at each age.

        This is survival analysis: a wait ends in a reuse, or is censored because the pages are still waiting.
        """
        waits = [(record.reuse_class, age, pages, 1) for record in self._records for age, pages in record.returns]
        waits += [(record.reuse_class, now - record.time, record.pages_waiting, 0) for record in self._records]
        classes, ages, pages, was_reused = np.array(waits, np.float64).T
        ages = ages.clip(0, _BIN_ENDS[-1] - 1)
        bins = np.searchsorted(_BIN_ENDS, ages, side="right")
        cells = classes.astype(np.intp) * _AGE_BINS + bins

        def sum_by_cell(weights: NDArray[np.float64]) -> ByClassAndAge:
            sums = np.bincount(cells, weights, REUSE_CLASSES * _AGE_BINS)
            return sums.reshape(REUSE_CLASSES, _AGE_BINS).astype(np.float64)

        hits = sum_by_cell(pages * was_reused)
        ended_in_bin = sum_by_cell(pages)
        outlasted_bin = ended_in_bin[:, ::-1].cumsum(axis=1)[:, ::-1] - ended_in_bin
        seconds_waited = outlasted_bin * _BIN_WIDTHS + sum_by_cell(pages * (ages - _BIN_STARTS[bins]))

        # Where a class has little evidence, it follows the average curve, scaled by how the class does overall.
        average_rate = hits.sum(axis=0) / seconds_waited.sum(axis=0).clip(1e-9)
        expected_hits = average_rate * seconds_waited
        prior = _PRIOR_RECORDS * pages.sum() / len(self._records)
        class_scale = (hits.sum(axis=1, keepdims=True) + prior) / (expected_hits.sum(axis=1, keepdims=True) + prior)
        return np.asarray(average_rate * (hits + prior * class_scale) / (expected_hits + prior))


def _best_hit_densities(hazard_rates: ByClassAndAge) -> ByClassAndAge:
    """Returns the best ratio of hits to time held, over all the later ages to which a page could be kept."""
    densities = np.empty_like(hazard_rates)
    for first_bin in range(_AGE_BINS):
        widths = _BIN_WIDTHS[first_bin:]
        # These are the chance of a reuse within each bin, and the chance of entering the bin without one.
        reused = -np.expm1(-hazard_rates[:, first_bin:] * widths)
        waiting = np.cumprod(np.hstack([np.ones((REUSE_CLASSES, 1)), 1 - reused[:, :-1]]), axis=1)
        seconds_held = waiting * (1 - reused / 2) * widths
        densities[:, first_bin] = ((waiting * reused).cumsum(axis=1) / seconds_held.cumsum(axis=1)).max(axis=1)
    return densities


def _age_bin(seconds: float) -> int:
    if seconds <= 0:
        return 0
    _, exponent = frexp(seconds)
    return min(max(exponent - _FIRST_BIN_EXPONENT, 0), _AGE_BINS - 1)
