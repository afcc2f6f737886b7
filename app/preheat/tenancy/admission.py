"""Decides whether a request may start, by its model's queue and its tenant's rate limits. The event loop owns it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from preheat.errors import Overloaded, RequestError
from preheat.telemetry.request_stats import RequestStats
from preheat.tenancy.rate_limits import RateLimits
from preheat.tenancy.tenants import Tenant


class Admission:
    """A model's queue counts the requests that are running or waiting. Each of a request's choices takes one place."""

    def __init__(self, models: Iterable[str], max_queue: int) -> None:
        self._max_queue = max_queue
        self._rate_limits = RateLimits()
        self._queues: dict[str, Counter[str]] = {model: Counter() for model in models}  # places taken, by tenant

    @property
    def queue_lengths(self) -> dict[str, int]:
        """Counts the places taken in each model's queue. Any thread may ask, so each queue is copied first."""
        return {model: sum(list(queue.values())) for model, queue in self._queues.items()}

    @property
    def is_idle(self) -> bool:
        return not any(self._queues.values())

    @contextmanager
    def admit(self, model: str, tenant: Tenant, request_stats: RequestStats, choices: int) -> Iterator[None]:
        """Holds one place for each choice while the request runs, or raises `Overloaded`.

        A request is admitted while one place is free, and may overdraw the rest.
        """
        with self._take_places(model, tenant.name, choices), self._rate_limits.admit(tenant, request_stats, choices):
            try:
                yield
            except RequestError:
                request_stats.was_refused = True
                raise

    @contextmanager
    def _take_places(self, model: str, tenant: str, places: int) -> Iterator[None]:
        """A full queue still takes a tenant that has less than its share, so that no tenant can lock others out."""
        queue = self._queues[model]
        fair_share = max(self._max_queue // len({tenant, *queue}), 1)
        if queue.total() >= self._max_queue and queue[tenant] >= fair_share:
            message = f"The queue is full, at {self._max_queue} requests (--max-queue). Try again shortly."
            raise Overloaded(message, code="queue_full")
        queue[tenant] += places
        try:
            yield
        finally:
            queue[tenant] -= places
            if not queue[tenant]:
                del queue[tenant]
