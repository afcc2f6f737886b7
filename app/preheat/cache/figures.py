"""These figures say what the cache holds. `/cache/stats`, the metrics and the start-up message show them."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from preheat.cache.context import CacheContext
from preheat.cache.device.page_pool import PagePool
from preheat.cache.device.state_pool import StatePool
from preheat.cache.eviction.tier_table import TierTable
from preheat.cache.tiers.base import DEVICE_TIER, AnyTier
from preheat.cache.tiers.registry import TIER_NAMES


@dataclass(frozen=True)
class PageCounts:
    """Each page of the device tier is free, cached for later, or in use by a running request."""

    total: int
    free: int
    cached: int
    in_use: int


@dataclass(frozen=True)
class PinCounts:
    """These count the pins that are in force now, and those that could not be kept since start-up."""

    active: int
    broken: int


@dataclass(frozen=True)
class TierUsage:
    """This is how much of one tier is taken, by one tenant or by all."""

    bytes: int
    capacity_bytes: int
    evictions: int
    details: Mapping[str, object] = field(default_factory=dict)
    """These are the tier's `details`. They are for the operator, so one tenant's figures leave them out."""


class Holdings(NamedTuple):
    """This is what the cache holds of one tenant, or of all."""

    pages: PageCounts
    tiers: dict[str, TierUsage]
    """Every tier is here, in the order of `TIER_NAMES`, with zeros for one that is off."""
    pins: PinCounts


class CacheFigures:
    """This base of `PrefixCache` knows the pools and tiers, and only counts. A `tenant` of None means all tenants."""

    def __init__(self, context: CacheContext, tiers: Sequence[AnyTier]) -> None:
        self.context = context
        self.tiers = tuple(tiers)
        """These are the tiers under the device, the fastest first."""
        self._pools: list[PagePool] = []

    def holdings(self, tenants: Iterable[str | None]) -> dict[str | None, Holdings]:
        """Returns each tenant's figures at one moment, so that they add up to those of all tenants."""
        holdings = {}
        with self.context.lock:
            for tenant in tenants:
                tiers = dict.fromkeys(TIER_NAMES, TierUsage(0, 0, 0)) | self.usage(tenant)
                holdings[tenant] = Holdings(self.pages(tenant), tiers, self.pins(tenant))
        return holdings

    def pages(self, tenant: str | None = None) -> PageCounts:
        """Counts the device tier's pages. To a tenant, the pages of other tenants look free."""
        with self.context.lock:
            total = sum(pool.store.pages for pool in self._pools)
            held = sum(_count_for(pool.table.bytes_by_tenant, tenant) // pool.page_bytes for pool in self._pools)
            in_use = sum(_count_for(pool.in_use, tenant) for pool in self._pools)
        return PageCounts(total, total - held, held - in_use, in_use)

    def usage(self, tenant: str | None = None) -> dict[str, TierUsage]:
        """Returns the usage of the device tier and of each lower tier that is on, by name."""
        with self.context.lock:
            usage = {DEVICE_TIER: _add_up(self._device_tables(), tenant, {})}
            for tier in self.tiers:
                usage[tier.name] = _add_up([tier.table], tenant, tier.details if tenant is None else {})
            return usage

    def pins(self, tenant: str | None = None) -> PinCounts:
        """Counts the pins. A checkpoint is pinned along with its prefix, so it is not counted again."""
        with self.context.lock:
            pins = self.context.pins
            last_pages = (node for node in pins.last_pages(self.context.clock()) if not node.is_checkpoint)
            active = sum(tenant in (None, node.namespace.tenant) for node in last_pages)
            return PinCounts(active, _count_for(pins.broken, tenant))

    def tenants(self) -> set[str]:
        """Returns the tenants that have bytes in any tier."""
        with self.context.lock:
            return {tenant for table in self._all_tables() for tenant in table.bytes_by_tenant}

    def faults(self) -> dict[str, Counter[Any]]:
        """Returns how often each fault has happened, by tier. Faults that never happened are left out."""
        return {tier.name: +tier.faults.counts for tier in self.tiers}

    def _state_pools(self) -> list[StatePool]:
        return [pool.state_pool for pool in self._pools if pool.state_pool]

    def _device_tables(self) -> list[TierTable[Any]]:
        return [*(pool.table for pool in self._pools), *(state_pool.table for state_pool in self._state_pools())]

    def _all_tables(self) -> list[TierTable[Any]]:
        return [*self._device_tables(), *(tier.table for tier in self.tiers)]


def _add_up(tables: Sequence[TierTable[Any]], tenant: str | None, details: Mapping[str, object]) -> TierUsage:
    return TierUsage(
        bytes=sum(_count_for(table.bytes_by_tenant, tenant) for table in tables),
        capacity_bytes=sum(table.capacity for table in tables),
        evictions=sum(_count_for(table.evictions, tenant) for table in tables),
        details=details,
    )


def _count_for(counts: Mapping[str, int], tenant: str | None) -> int:
    """Returns one tenant's count, or the sum over all tenants for None."""
    return sum(counts.values()) if tenant is None else counts.get(tenant, 0)
