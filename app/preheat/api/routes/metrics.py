"""The metrics that Prometheus scrapes from /metrics. No label takes its value from a client."""

from collections.abc import Iterator, Mapping
from typing import get_args

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from preheat.events import Cause
from preheat.gateway import Gateway
from preheat.telemetry.request_stats import RequestStats

_LATENCY_BUCKET_SECONDS = (0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 120)
_OPEN_MODE_TENANT = "open"  # one label for all, since in open mode every key that a client invents is a tenant


class Metrics(Collector):
    """Counts each request when it ends, and reads the state of the cache and the models at each scrape."""

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._registry = registry = CollectorRegistry()

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"preheat_{name}", meaning, labels, registry=registry)

        def seconds(name: str, meaning: str, *labels: str) -> Histogram:
            full_name = f"preheat_{name}_seconds"
            return Histogram(full_name, meaning, labels, buckets=_LATENCY_BUCKET_SECONDS, registry=registry)

        self._requests = counter("requests", "Requests that have ended; 499 is a hang-up", "route", "status")
        self._errors = counter("errors", "Errors, those inside a stream included", "code")
        self._prompt = counter("prompt_tokens", "By the tier that had them, or none", "tenant", "model", "tier")
        self._completion = counter("completion_tokens", "Generated tokens", "tenant", "model")
        self._first_token = seconds("first_token", "Warm means that at least half was cached", "model", "cache")
        self._per_token = seconds("per_token", "Each request's mean time between tokens", "model")
        ProcessCollector(registry=registry)
        registry.register(self)

    def record(self, stats: RequestStats, route: str, status: int) -> None:
        """Counts a request that has ended."""
        self._requests.labels(route, status).inc()
        if stats.error:
            self._errors.labels(stats.error).inc()
        if stats.prompt_tokens is not None:
            tenant = _OPEN_MODE_TENANT if self._gateway.tenants.is_open else stats.tenant
            # An upstream may report counts that make no sense, and a counter cannot go down.
            for tier, tokens in _prompt_tokens_by_tier(stats.prompt_tokens, stats.hits).items():
                self._prompt.labels(tenant, stats.model, tier).inc(max(tokens, 0))
            self._completion.labels(tenant, stats.model).inc(max(stats.completion_tokens, 0))
        if stats.first_token is not None:
            self._first_token.labels(stats.model, stats.warmth).observe(stats.first_token)
        if stats.per_token is not None:
            self._per_token.labels(stats.model).observe(stats.per_token)

    def render(self) -> bytes:
        """Returns every metric in Prometheus's text format. This takes the cache's lock, so call it in a thread."""
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        """Yields the metrics that are read from the gateway's present state. The registry calls this at a scrape."""
        gateway = self._gateway
        cache = gateway.cache.prefixes
        usage = cache.usage()
        pins = cache.pins()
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


def _prompt_tokens_by_tier(prompt_tokens: int, hits: Mapping[str, int] | None) -> dict[str, int]:
    """Splits a prompt's tokens by the tier that had them. Misses are "none", and all are "unknown" without `hits`."""
    if hits is None:
        return {"unknown": prompt_tokens}
    return {**hits, "none": prompt_tokens - sum(hits.values())}


def _labelled(
    kind: type[GaugeMetricFamily | CounterMetricFamily], name: str, meaning: str, label: str, values: Mapping[str, int]
) -> Metric:
    """Makes a metric with one label, and one sample for each of the label's values."""
    family = kind(f"preheat_{name}", meaning, labels=[label])
    for label_value, value in values.items():
        family.add_metric([label_value], value)
    return family
