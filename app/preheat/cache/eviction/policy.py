"""What a cached page is worth: how soon it is likely to be used again.

Recency alone cannot tell a prompt that was sent once from the tenth turn of a conversation. So pages are put in
classes by how often their chain has been reused, and for each class the policy measures, on the tenant's own
traffic, how the chance of reuse falls with age. A page's worth is the most hits that it can be expected to give
for the time that it takes up room. With too little measured, all pages are worth the same, and the oldest goes.
"""

from collections import deque
from collections.abc import Sequence
from itertools import groupby
from math import frexp

import numpy as np
from numpy.typing import NDArray

from preheat.cache.index.tree import Node, Use
from preheat.identity import Key
from preheat.kv_layout import PAGE_SIZE
from preheat.utils.fair_lru import FairLRU

CLASSES = 5  # reused never, once, 2 to 3 times, more often; and partial pages
_PARTIAL = CLASSES - 1
_AGES = 28  # bins that double, from an eighth of a second
_AGE_WIDTHS = np.diff(np.concatenate([[0], 2.0 ** np.arange(-3, _AGES - 3)]))
_WINDOW = 8192  # uses that a tenant's forecast is made from
_FEWEST_RETURNS = 16
_PRIOR_USES = 2  # how much evidence it takes to move a class away from the average
_GHOSTS_PER_PAGE, _MAX_GHOSTS = 16, 1 << 20


class Policy:
    def __init__(self) -> None:
        self._forecasts: dict[str, _Forecast] = {}
        # Evicted pages' last uses. Without them, only reuse soon enough to be a hit would ever be seen.
        self._ghosts: FairLRU[Key, Use] = FairLRU(_MAX_GHOSTS)

    def observe(self, path: Sequence[Node], now: float) -> None:
        """A request has used these pages."""
        tenant = path[0].namespace.tenant
        forecast = self._forecasts.setdefault(tenant, _Forecast())
        for node in path:
            if not node.use and (ghost := self._ghosts.get(tenant, node.key)):
                node.use = ghost
                self._ghosts.discard(tenant, node.key)
        runs = [list(run) for _, run in groupby(path, lambda node: (node.use, node.width == PAGE_SIZE))]
        last_whole = next((run for run in reversed(runs) if run[0].width == PAGE_SIZE), None)
        inherited = 0
        for run in runs:
            before = run[0].use
            reuses = before.reuses + 1 if before else inherited
            if before:
                before.returns.append((now - before.time, len(run)))
                # New pages that continue a request share its record. A branch off it starts afresh.
                inherited = reuses if before.was_last and 2 * len(run) >= before.pages else 0
            is_new_tail = before is None and run[0].width < PAGE_SIZE
            kind = _PARTIAL if is_new_tail else min(reuses.bit_length(), _PARTIAL - 1)
            use = Use(tenant, now, kind, reuses, len(run), run is last_whole)
            forecast.add(use)
            for node in run:
                node.use = use

    def worth(self, node: Node, now: float) -> float:
        forecast = self._forecasts.get(node.namespace.tenant)
        return forecast.table(now)[node.kind][_age_bin(now - node.used)] if forecast else 0.0

    def remember(self, node: Node, indexed: int) -> None:
        """The page has left the index, which still has so many."""
        if node.use:
            self._ghosts.budget = min(max(indexed * _GHOSTS_PER_PAGE, 1), _MAX_GHOSTS)
            self._ghosts.put(node.use.tenant, node.key, node.use)

    def forget(self, tenant: str | None) -> None:
        """One tenant's history, or all."""
        self._forecasts = {name: own for name, own in self._forecasts.items() if tenant not in (None, name)}
        self._ghosts.forget(tenant)


class _Forecast:
    def __init__(self) -> None:
        self._uses: deque[Use] = deque(maxlen=_WINDOW)
        self._unread = 0
        self._table: list[list[float]] = []

    def add(self, use: Use) -> None:
        self._uses.append(use)
        self._unread += 1

    def table(self, now: float) -> list[list[float]]:
        """Worth, by class and age. It is made again once a thirty-second of the window is new."""
        if self._unread * 32 > len(self._uses):
            self._unread = 0
            worth = np.zeros((CLASSES, _AGES))
            if sum(len(use.returns) for use in self._uses) >= _FEWEST_RETURNS:
                worth = _hits_per_second(self._hazards(now))
                # Reuse never counts against a page: classes that the evidence would invert go by recency.
                worth[:_PARTIAL] = np.maximum.accumulate(worth[:_PARTIAL])
            self._table = worth.tolist()
        return self._table

    def _hazards(self, now: float) -> NDArray[np.float64]:
        """[class, age]: returns for each second that a page of that age has waited."""
        waits = [(use.kind, age, pages, 1) for use in self._uses for age, pages in use.returns]
        waits += [(use.kind, now - use.time, use.waiting, 0) for use in self._uses]
        kinds, ages, pages, returned = np.array(waits, np.float64).T
        ages = ages.clip(0, _AGE_WIDTHS.sum() - 1)
        bins = np.searchsorted(_AGE_WIDTHS.cumsum(), ages, side="right")

        def total(weights: NDArray[np.float64]) -> NDArray[np.float64]:
            cells = kinds.astype(np.intp) * _AGES + bins
            return np.bincount(cells, weights, CLASSES * _AGES).reshape(CLASSES, _AGES).astype(np.float64)

        hits, ended = total(pages * returned), total(pages)
        outlasted = ended[:, ::-1].cumsum(axis=1)[:, ::-1] - ended
        waited = outlasted * _AGE_WIDTHS + total(pages * (ages - (_AGE_WIDTHS.cumsum() - _AGE_WIDTHS)[bins]))

        # Where a class has little evidence, it follows the average curve, scaled by how it does overall.
        average = hits.sum(axis=0) / waited.sum(axis=0).clip(1e-9)
        expected, prior = average * waited, _PRIOR_USES * pages.sum() / len(self._uses)
        overall = (hits.sum(axis=1, keepdims=True) + prior) / (expected.sum(axis=1, keepdims=True) + prior)
        return np.asarray(average * (hits + prior * overall) / (expected + prior))


def _hits_per_second(hazards: NDArray[np.float64]) -> NDArray[np.float64]:
    """For each class and age, the best ratio of hits to time held, over all the ages that it could be kept to."""
    worth = np.empty_like(hazards)
    for age in range(_AGES):
        leaving = -np.expm1(-hazards[:, age:] * _AGE_WIDTHS[age:])
        present = np.cumprod(np.hstack([np.ones((CLASSES, 1)), 1 - leaving[:, :-1]]), axis=1)
        held = present * (1 - leaving / 2) * _AGE_WIDTHS[age:]
        worth[:, age] = ((present * leaving).cumsum(axis=1) / held.cumsum(axis=1)).max(axis=1)
    return worth


def _age_bin(age: float) -> int:
    return min(max(frexp(age)[1] + 3, 0), _AGES - 1) if age > 0 else 0
