"""The figures, for Prometheus. No label takes its value from a client."""

from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from preheat.events import Cause
from preheat.gateway import Gateway
from preheat.telemetry.request_stats import RequestStats

_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 120)
_ANY_KEY = "open"  # in open mode, tenants are as many as clients' keys


class Metrics(Collector):
    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"preheat_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"preheat_{name}_seconds", meaning, labels, buckets=_SECONDS, registry=registry)

        self._requests = counter("requests", "Requests that have ended; 499 is a hang-up", "route", "status")
        self._errors = counter("errors", "Errors, those inside a stream included", "code")
        self._prompt = counter("prompt_tokens", "By the tier that had them, or none", "tenant", "model", "tier")
        self._completion = counter("completion_tokens", "Generated tokens", "tenant", "model")
        self._first_token = seconds("first_token", "Warm means that at least half was cached", "model", "cache")
        self._per_token = seconds("per_token", "Each request's mean time between tokens", "model")
        ProcessCollector(registry=registry)
        registry.register(self)

    def record(self, request_stats: RequestStats, route: str, status: int) -> None:
        self._requests.labels(route, status).inc()
        if request_stats.error:
            self._errors.labels(request_stats.error).inc()
        if request_stats.prompt_tokens is not None:
            tenant = _ANY_KEY if self._gateway.tenants.is_open else request_stats.tenant
            rest = {
                "unknown" if request_stats.hits is None else "none": request_stats.prompt_tokens
                - (request_stats.cached_tokens or 0)
            }
            for tier, tokens in {**(request_stats.hits or {}), **rest}.items():
                self._prompt.labels(tenant, request_stats.model, tier).inc(max(tokens, 0))
            self._completion.labels(tenant, request_stats.model).inc(max(request_stats.completion_tokens, 0))
        if request_stats.first_token is not None:
            self._first_token.labels(request_stats.model, request_stats.warmth).observe(request_stats.first_token)
        if request_stats.per_token is not None:
            self._per_token.labels(request_stats.model).observe(request_stats.per_token)

    def render(self) -> bytes:
        """It takes the cache's lock."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        gateway, cache = self._gateway, self._gateway.cache.prefixes
        usage, pins = cache.usage(), cache.pins()
        held_bytes = {name: tier.bytes for name, tier in usage.items()}
        capacities = {name: tier.capacity_bytes for name, tier in usage.items()}
        evictions = {name: tier.evictions for name, tier in usage.items()}
        lost = gateway.totals.traffic().lost
        lost_tokens = {str(cause): lost[cause] for cause in get_args(Cause)}
        queue_lengths = gateway.admission.queue_lengths
        is_up = {name: not backend.unavailable_reason for name, backend in gateway.backends.items()}
        gauge, counter = GaugeMetricFamily, CounterMetricFamily
        yield _labelled(gauge, "tier_bytes", "What a tier holds", "tier", held_bytes)
        yield _labelled(gauge, "tier_capacity_bytes", "Its budget", "tier", capacities)
        yield _labelled(counter, "evictions", "Pages; snapshots, if shared", "tier", evictions)
        yield _labelled(counter, "lost_tokens", "Prompt tokens that missed", "cause", lost_tokens)
        yield _labelled(gauge, "queue_requests", "Requests that are running or waiting", "model", queue_lengths)
        yield _labelled(gauge, "model_up", "1 while it answers", "model", is_up)
        yield GaugeMetricFamily("preheat_pages_in_use", "Held by running requests", cache.pages().in_use)
        yield GaugeMetricFamily("preheat_pins", "Pinned prefixes", pins.active)
        yield CounterMetricFamily("preheat_broken_pins", "Pins that could not be kept", pins.broken)
        if gateway.cache.is_shared:
            yield GaugeMetricFamily("preheat_shared_up", "1 while it answers", gateway.cache.is_shared_tier_up)
        faults = CounterMetricFamily("preheat_tier_faults", "Each was a miss at worst", labels=["tier", "fault"])
        for tier, counts in cache.faults().items():
            for fault, count in counts.items():
                faults.add_metric([tier, fault], count)
        yield faults


def _labelled(
    kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, meaning: str, label: str, values: Mapping[str, int]
) -> Metric:
    """Makes a metric with one label, and one sample for each of the label's values."""
    family = kind(f"preheat_{name}", meaning, labels=[label])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family
