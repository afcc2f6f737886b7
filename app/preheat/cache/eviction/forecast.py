"""A `Forecast` estimates, from one tenant's latest reuse records, the hit density of a page of any class and age.

This is survival analysis. A page's wait ends in a reuse, or is censored because the page is still waiting. The waits of
a class give its hazard rate, which is the chance of a reuse in each second, as a function of age. A conversation that
is slower than the rest of its class goes through the same curve more slowly (an accelerated failure time model).
"""

from collections import deque
from collections.abc import Iterator
from math import exp, log2, nan

import numpy as np
from numpy.typing import NDArray

from preheat.cache.eviction.records import ReuseClass, ReuseRecord

SHORTEST_GAP_SECONDS = 1 / 8
"""The forecast does not tell shorter times than this apart."""

_CLASSES = len(ReuseClass)

# Ages fall into bins whose ends grow geometrically, up to half a year.
_BINS_PER_DOUBLING = 2
_AGE_BINS = 28 * _BINS_PER_DOUBLING
_BIN_ENDS = SHORTEST_GAP_SECONDS * 2 ** (np.arange(_AGE_BINS) / _BINS_PER_DOUBLING)
_BIN_WIDTHS = np.diff(_BIN_ENDS, prepend=0)
_BIN_STARTS = _BIN_ENDS - _BIN_WIDTHS

_MAX_RECORDS = 8192
_STALE_FRACTION = 1 / 32
"""A forecast is computed again once more than this fraction of its records is new."""
_MIN_STALE_RECORDS = 8
"""They must also be more than this many, or a new server would compute it for every request."""
_MIN_RETURNS = 16
"""A forecast values all pages alike until it has seen pages reused this many times."""
_PRIOR_RECORDS = 2
"""It takes about this many records' worth of evidence to move a class away from the average."""
_PRIOR_RETURNS = 8
"""It takes about this many returns to believe that a conversation's pace foretells its next gap."""

Floats = NDArray[np.float64]
Classes = NDArray[np.intp]
ByClassAndAge = NDArray[np.float64]
"""Such an array has a row for each reuse class, and a column for each age bin."""
_Wait = tuple[ReuseClass, float, int, bool, float]
"""A wait has a class, the age that it reached, its pages, whether they were reused, and their pace or NaN."""


class Forecast:
    """A forecast is computed when it is first needed, and again when enough of its records are new."""

    def __init__(self) -> None:
        self._records: deque[ReuseRecord] = deque(maxlen=_MAX_RECORDS)
        self._new_records = 0
        self._is_stale = False
        self._was_consulted = False
        # These are by class. They are lists, which are faster to index than arrays.
        self._hit_densities: list[list[float]] = []
        self._mean_paces: list[float] = []
        self._pace_slopes: list[float] = []

    def add(self, record: ReuseRecord) -> None:
        self._records.append(record)
        self._new_records += 1
        self._is_stale = self._new_records > max(len(self._records) * _STALE_FRACTION, _MIN_STALE_RECORDS)

    def refresh(self, now: float) -> None:
        """Brings a forecast that is in use up to date, so that the next request's eviction need not wait for that."""
        if self._was_consulted and self._is_stale:
            self._compute(now)
            self._was_consulted = False

    def hit_density(self, record: ReuseRecord | None, age: float, now: float) -> float:
        """Returns the hits per second to expect from keeping a page with this record, unused for `age` seconds."""
        self._was_consulted = True
        if self._is_stale:
            self._compute(now)
        if not self._hit_densities:
            return 0.0
        reuse_class = (record.left_behind_as or record.first_class) if record else ReuseClass.NEVER_REUSED
        slowness = 1.0
        if record and record.pace is not None:
            slowness = exp(self._pace_slopes[reuse_class] * (record.pace - self._mean_paces[reuse_class]))
        return self._hit_densities[reuse_class][_age_bin(age / slowness)] / slowness

    def _compute(self, now: float) -> None:
        self._new_records = 0
        self._is_stale = False
        self._hit_densities = []
        if sum(len(record.returns) for record in self._records) < _MIN_RETURNS:
            return
        waits = [wait for record in self._records for wait in _waits_of(record, now)]
        class_numbers, ages, pages, was_reused, paces = np.array(waits, np.float64).T
        classes = class_numbers.astype(np.intp)

        is_sample = (was_reused > 0) & ~np.isnan(paces)
        mean_paces, pace_slopes = _fit_paces(classes[is_sample], paces[is_sample], ages[is_sample])
        slowness = np.exp(np.nan_to_num(pace_slopes[classes] * (paces - mean_paces[classes])))

        prior_pages = _PRIOR_RECORDS * pages.sum() / len(self._records)
        densities = _best_hit_densities(_hazard_rates(classes, ages / slowness, pages, was_reused, prior_pages))

        self._hit_densities = densities.tolist()
        self._mean_paces = mean_paces.tolist()
        self._pace_slopes = pace_slopes.tolist()


def _waits_of(record: ReuseRecord, now: float) -> Iterator[_Wait]:
    """Yields a wait for each return to a record's pages, and one for the pages that are still waiting."""
    reuse_class = record.first_class
    pace = nan if record.pace is None else record.pace
    waiting = record.num_pages
    for age, pages in record.returns:
        yield reuse_class, age, pages, True, pace
        waiting -= pages
        if record.left_behind_as and record.left_behind_as != reuse_class:
            # The rest leave their class at this age. The negative wait takes the time so far off their new class's.
            yield reuse_class, age, waiting, False, pace
            reuse_class, pace = record.left_behind_as, nan
            yield reuse_class, age, -waiting, False, pace
    if waiting:
        yield reuse_class, now - record.time, waiting, False, pace


def _fit_paces(classes: Classes, paces: Floats, gaps: Floats) -> tuple[Floats, Floats]:
    """Regresses the logarithm of a gap on the pace before it. Returns each class's mean pace, and its slope.

    The slope is 0 where a conversation's past gaps say nothing of its next, and 1 where the next is like them.
    """
    counts = np.bincount(classes, minlength=_CLASSES).clip(1)

    def mean_by_class(values: Floats) -> Floats:
        return np.asarray(np.bincount(classes, values, _CLASSES) / counts)

    log_gaps = np.log(gaps.clip(SHORTEST_GAP_SECONDS))
    mean_paces = mean_by_class(paces)
    pace_offsets = paces - mean_paces[classes]
    gap_offsets = log_gaps - mean_by_class(log_gaps)[classes]
    ridge = _PRIOR_RETURNS * mean_by_class(gap_offsets**2) / counts
    slopes = mean_by_class(pace_offsets * gap_offsets) / (mean_by_class(pace_offsets**2) + ridge).clip(1e-9)
    return mean_paces, slopes.clip(0, 1)


def _hazard_rates(
    classes: Classes, ages: Floats, pages: Floats, was_reused: Floats, prior_pages: float
) -> ByClassAndAge:
    """Returns how often pages were reused for each second that they waited at each age."""
    ages = ages.clip(0, _BIN_ENDS[-1] - 1)
    bins = np.searchsorted(_BIN_ENDS, ages, side="right")
    cells = classes * _AGE_BINS + bins

    def sum_by_cell(weights: Floats) -> ByClassAndAge:
        return np.bincount(cells, weights, _CLASSES * _AGE_BINS).reshape(_CLASSES, _AGE_BINS).astype(np.float64)

    hits = sum_by_cell(pages * was_reused)
    ended_in_bin = sum_by_cell(pages)
    outlasted_bin = ended_in_bin[:, ::-1].cumsum(axis=1)[:, ::-1] - ended_in_bin
    seconds_waited = (outlasted_bin * _BIN_WIDTHS + sum_by_cell(pages * (ages - _BIN_STARTS[bins]))).clip(0)

    # Where a class has little evidence, it follows the average curve, scaled by how the class does overall.
    average_rate = hits.sum(axis=0) / seconds_waited.sum(axis=0).clip(1e-9)
    expected_hits = average_rate * seconds_waited
    class_scale = (hits.sum(axis=1) + prior_pages) / (expected_hits.sum(axis=1) + prior_pages)
    return np.asarray(average_rate * (hits + prior_pages * class_scale[:, None]) / (expected_hits + prior_pages))


def _best_hit_densities(hazard_rates: ByClassAndAge) -> ByClassAndAge:
    """Returns the best ratio of hits to time held, over all the later ages to which a page could be kept."""
    # The axes here are the class, the bin that a page is in now, and a bin that it may reach.
    hazards = np.triu(np.broadcast_to((hazard_rates * _BIN_WIDTHS)[:, None], (_CLASSES, _AGE_BINS, _AGE_BINS)))
    chance_to_reach = np.triu(np.exp(hazards - hazards.cumsum(axis=2)))
    chance_of_reuse = -np.expm1(-hazards)
    hits = (chance_to_reach * chance_of_reuse).cumsum(axis=2)
    seconds_held = (chance_to_reach * (1 - chance_of_reuse / 2) * _BIN_WIDTHS).cumsum(axis=2)
    return np.asarray((hits / seconds_held.clip(1e-9)).max(axis=2))


def _age_bin(seconds: float) -> int:
    if seconds < SHORTEST_GAP_SECONDS:
        return 0
    return min(int(log2(seconds / SHORTEST_GAP_SECONDS) * _BINS_PER_DOUBLING) + 1, _AGE_BINS - 1)
