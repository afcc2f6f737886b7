"""How much each tenant may ask for. The event loop owns it."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from math import ceil

from preheat.errors import Overloaded
from preheat.telemetry.request_stats import RequestStats
from preheat.tenancy.tenants import Tenant


class RateLimits:
    """A request is admitted while its tenant has any tokens left, and may take it into debt.

    It is charged a guess at once, so that a burst cannot slip through, and the difference when it ends.
    """

    def __init__(self) -> None:
        self.running: Counter[str] = Counter()
        self._spent: dict[str, tuple[float, float]] = {}  # tokens not yet paid off, and when that was

    @contextmanager
    def admit(self, tenant: Tenant, request_stats: RequestStats, choices: int) -> Iterator[None]:
        name, most, rate = tenant.name, tenant.max_concurrent, tenant.tokens_per_minute
        debt = self._charge(tenant, 0)
        if most and self.running[name] >= most:
            request_stats.headers |= self._headers(tenant)
            raise Overloaded(f"This key may run {most} requests at once (max_concurrent).", code="rate_limit_exceeded")
        if rate and debt >= rate:
            seconds = (debt - rate + 1) * 60 / rate
            request_stats.headers |= self._headers(tenant)
            request_stats.headers |= {"retry-after": str(ceil(seconds)), "retry-after-ms": str(ceil(seconds * 1000))}
            message = f"This key may use {rate} tokens a minute (tokens_per_minute). Try again in {ceil(seconds)} s."
            raise Overloaded(message, code="rate_limit_exceeded")
        guess = min(request_stats.guessed_prompt, rate or 0)
        self._charge(tenant, guess)
        self.running[name] += choices
        request_stats.headers |= self._headers(tenant)
        try:
            yield
        finally:
            self.running[name] -= choices
            self._charge(tenant, request_stats.tokens_used - guess)

    def _charge(self, tenant: Tenant, tokens: float) -> float:
        """Returns its debt."""
        if not tenant.tokens_per_minute:
            return 0
        now = time.monotonic()
        debt, since = self._spent.get(tenant.name, (0, now))
        debt = max(max(debt - (now - since) * tenant.tokens_per_minute / 60, 0) + tokens, 0)
        self._spent[tenant.name] = (debt, now)
        return debt

    def _headers(self, tenant: Tenant) -> dict[str, str]:
        headers: dict[str, object] = {}
        if most := tenant.max_concurrent:
            headers |= {"limit-requests": most, "remaining-requests": max(most - self.running[tenant.name], 0)}
        if rate := tenant.tokens_per_minute:
            debt = self._charge(tenant, 0)
            headers |= {"limit-tokens": rate, "remaining-tokens": max(int(rate - debt), 0)}
            headers["reset-tokens"] = f"{debt * 60 / rate:.3f}s"
        return {f"x-ratelimit-{name}": str(value) for name, value in headers.items()}
