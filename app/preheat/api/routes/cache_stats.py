"""Writes the answer of `GET /cache/stats`. A viewer is the one tenant that a key may see, or None for the admin."""

import asyncio
from dataclasses import asdict
from statistics import median
from typing import get_args

from preheat.api.routes.cache_warnings import TierWarnings, model_warnings
from preheat.api.translator import Json
from preheat.cache import Holdings
from preheat.events import Cause
from preheat.gateway import Gateway
from preheat.telemetry.totals import BUCKET_SECONDS, RecentTraffic, Traffic


async def known_tenants(gateway: Gateway) -> set[str]:
    """Returns the tenants that are configured, have sent a request, or have pages in the cache."""
    tenants_with_pages = await asyncio.to_thread(gateway.cache.prefixes.tenants)
    return {*gateway.tenants.configured, *gateway.totals.tenants, *tenants_with_pages}


async def cache_stats_json(gateway: Gateway, viewer: str | None, tier_warnings: TierWarnings) -> Json:
    """Returns the totals of all that the viewer may see, and then the same by tenant and by model."""
    tenants = [viewer] if viewer else sorted(await known_tenants(gateway))
    holdings = await asyncio.to_thread(gateway.cache.prefixes.holdings, [None, *tenants])
    by_tenant = {tenant: _tenant_json(gateway, tenant, held) for tenant, held in holdings.items()}
    models = _visible_models(gateway, viewer)
    return {
        "viewer": viewer,
        "open_mode": gateway.tenants.is_open,
        "warnings": [
            *model_warnings(gateway.backends, models, is_admin=viewer is None),
            *tier_warnings.describe(by_tenant[None]["tiers"], is_admin=viewer is None),
        ],
        **by_tenant[viewer],
        **_recent_json(gateway.totals.recent(viewer)),
        "tenants": {tenant: by_tenant[tenant] for tenant in tenants},
        "models": {model: _model_json(gateway, model, viewer) for model in models},
    }


def _visible_models(gateway: Gateway, viewer: str | None) -> list[str]:
    tenant = gateway.tenants.configured.get(viewer) if viewer else None
    if tenant is None or tenant.models is None:
        return list(gateway.backends)
    offered_backends = gateway.offered(tenant).values()
    return [name for name in gateway.backends if name in offered_backends]


def _model_json(gateway: Gateway, model: str, viewer: str | None) -> Json:
    """Describes a model and the viewer's traffic on it. Only the admin sees the backend's details."""
    backend = gateway.backends[model]
    description: Json = {
        "kind": backend.kind,
        "device": backend.device,
        "context": backend.context,
        "isolation": backend.isolation,
    }
    if not viewer:
        description.update(backend.details)
    return description | _traffic_json(gateway.totals.traffic(viewer, model))


def _tenant_json(gateway: Gateway, tenant: str | None, holdings: Holdings) -> Json:
    """Describes a tenant's traffic, and what the cache holds for it."""
    traffic = gateway.totals.traffic(tenant)
    quota = gateway.cache.prefixes.context.quotas.get(tenant) if tenant else None  # a reload changes these
    pages, usage_by_tier, pins = holdings
    tiers = {}
    for tier, usage in usage_by_tier.items():
        figures = asdict(usage)
        details = figures.pop("details")
        tiers[tier] = figures | {"hit_tokens": traffic.hits[tier]} | details
    return _traffic_json(traffic) | {"pages": asdict(pages), "tiers": tiers, "pins": asdict(pins), "quota_bytes": quota}


def _recent_json(recent: RecentTraffic) -> Json:
    first_token = {}
    for warmth, seconds in recent.first_tokens.items():
        median_ms = round(median(seconds) * 1000, 2) if seconds else None
        first_token[warmth] = {"requests": len(seconds), "median_ms": median_ms}
    buckets = recent.history()
    history = {
        "seconds": BUCKET_SECONDS,
        "prompt_tokens": [bucket.prompt_tokens for bucket in buckets],
        "cached_tokens": [bucket.cached_tokens for bucket in buckets],
    }
    return {"first_token": first_token, "history": history}


def _traffic_json(traffic: Traffic) -> Json:
    return {
        "requests": traffic.requests,
        "prompt_tokens": traffic.prompt_tokens,
        "cached_tokens": traffic.cached_tokens,
        "hit_rate": traffic.hit_rate,
        "lost_tokens": {cause: traffic.lost[cause] for cause in get_args(Cause)},
        "unknown": {"requests": traffic.unknown_requests, "prompt_tokens": traffic.unknown_tokens},
    }
