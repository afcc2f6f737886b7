"""Enforces each tenant's `max_concurrent` and `tokens_per_minute`. Only the event loop may call into it."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil

from preheat.errors import Overloaded
from preheat.telemetry.request_stats import RequestStats
from preheat.tenancy.tenants import Tenant

_SECONDS_PER_MINUTE = 60


class RateLimits:
    """Limits tokens with a leaky bucket: what a tenant uses is its debt, which drains at `tokens_per_minute`.

    A request is admitted while the debt is under one minute's worth, and may take it far beyond that. The request is
    charged an estimate at once, so that a burst cannot slip through, and the difference when it ends.
    """

    def __init__(self) -> None:
        self._running: Counter[str] = Counter()  # each choice counts as one request
        self._debts: dict[str, tuple[float, float]] = {}  # a tenant's debt in tokens, and the time when it was that

    @contextmanager
    def admit(self, tenant: Tenant, request_stats: RequestStats, choices: int) -> Iterator[None]:
        """Counts a request while it runs, or raises `Overloaded`. Either way, its response gets the limits' headers."""
        self._check(tenant, request_stats)
        estimate = min(request_stats.estimated_prompt_tokens, tenant.tokens_per_minute or 0)
        self._charge(tenant, estimate)
        self._running[tenant.name] += choices
        request_stats.headers |= self._headers(tenant)
        try:
            yield
        finally:
            self._running[tenant.name] -= choices
            self._charge(tenant, request_stats.tokens_used - estimate)

    def _check(self, tenant: Tenant, request_stats: RequestStats) -> None:
        """Raises `Overloaded` if the tenant is at either of its limits."""
        if tenant.max_concurrent and self._running[tenant.name] >= tenant.max_concurrent:
            request_stats.headers |= self._headers(tenant)
            message = f"This key may run {tenant.max_concurrent} requests at once (max_concurrent)."
            raise Overloaded(message, code="rate_limit_exceeded")
        rate = tenant.tokens_per_minute
        debt = self._debt(tenant)
        if rate and debt >= rate:
            seconds = (debt - rate + 1) * _SECONDS_PER_MINUTE / rate  # until one token is free again
            request_stats.headers |= self._headers(tenant)
            request_stats.headers |= {"retry-after": str(ceil(seconds)), "retry-after-ms": str(ceil(seconds * 1000))}
            message = f"This key may use {rate} tokens a minute (tokens_per_minute). Try again in {ceil(seconds)} s."
            raise Overloaded(message, code="rate_limit_exceeded")

    def _debt(self, tenant: Tenant) -> float:
        """Returns the tokens that the tenant has used and that have not yet drained away."""
        if not tenant.tokens_per_minute or tenant.name not in self._debts:
            return 0
        debt, since = self._debts[tenant.name]
        drained = (time.monotonic() - since) * tenant.tokens_per_minute / _SECONDS_PER_MINUTE
        return max(debt - drained, 0)

    def _charge(self, tenant: Tenant, tokens: float) -> None:
        """Adds to the tenant's debt. A negative number refunds an estimate that was too high."""
        if tenant.tokens_per_minute:
            self._debts[tenant.name] = (max(self._debt(tenant) + tokens, 0), time.monotonic())

    def _headers(self, tenant: Tenant) -> dict[str, str]:
        """Returns OpenAI's `x-ratelimit-` headers, for those limits that the tenant has."""
        headers = {}
        if tenant.max_concurrent:
            headers["x-ratelimit-limit-requests"] = str(tenant.max_concurrent)
            headers["x-ratelimit-remaining-requests"] = str(max(tenant.max_concurrent - self._running[tenant.name], 0))
        if rate := tenant.tokens_per_minute:
            debt = self._debt(tenant)
            headers["x-ratelimit-limit-tokens"] = str(rate)
            headers["x-ratelimit-remaining-tokens"] = str(max(int(rate - debt), 0))
            headers["x-ratelimit-reset-tokens"] = f"{debt * _SECONDS_PER_MINUTE / rate:.3f}s"
        return headers
