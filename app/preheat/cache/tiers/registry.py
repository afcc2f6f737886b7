"""Opens the tiers that the settings ask for, with budgets that suit the machine where they name none."""

import os
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress

from preheat.cache.context import CacheContext
from preheat.cache.purge_marks import PurgeMarks
from preheat.cache.snapshot.folder import SnapshotFolder
from preheat.cache.tiers.base import AnyTier
from preheat.cache.tiers.disk import DiskTier
from preheat.cache.tiers.ram import RamTier
from preheat.cache.tiers.shared.tier import SharedTier
from preheat.cache.tiers.shared.valkey_store import ValkeyStore
from preheat.config import Settings
from preheat.utils.memory import available_memory, garbage_collection_paused
from preheat.utils.units import GIB

_MOST_DISK = 64 * GIB
_MOST_QUEUED = 1 * GIB
_FIRST_CONTACT_SECONDS = 3


def _ram(settings: Settings, context: CacheContext, models: Collection[int]) -> AnyTier | None:
    budget = available_memory() // 4 if settings.ram_cache is None else settings.ram_cache
    return RamTier(context, budget) if budget else None


def _disk(settings: Settings, context: CacheContext, models: Collection[int]) -> AnyTier | None:
    if settings.disk_cache == 0:
        return None
    folder = SnapshotFolder(settings.cache_dir)
    return DiskTier(context, settings.disk_cache or _disk_budget(folder), folder, _queue_bytes(), models)


def _disk_budget(folder: SnapshotFolder) -> int:
    """What the cache takes counts as free, and always fits: a restart on a fuller disk must not evict it."""
    free = shutil.disk_usage(next(path for path in (folder.path, *folder.path.parents) if os.path.exists(path))).free
    taken = 0
    if free < 4 * _MOST_DISK:
        with suppress(OSError):
            taken = sum(map(os.path.getsize, folder.scan()[0]))
    return min(max((free + taken) // 4, taken), _MOST_DISK)


def _shared(settings: Settings, context: CacheContext, purges: PurgeMarks, *, keeps_pages: bool) -> SharedTier | None:
    if settings.shared_cache is None:
        return None
    remote = ValkeyStore(settings.shared_cache.get_secret_value())
    tier = SharedTier(context, remote, purges, _queue_bytes(), keeps_pages=keeps_pages)
    tier.wait_for_first_contact(_FIRST_CONTACT_SECONDS)
    return tier


def _queue_bytes() -> int:
    return min(available_memory() // 8, _MOST_QUEUED)


LOCAL_TIERS: dict[str, Callable[[Settings, CacheContext, Collection[int]], AnyTier | None]] = {
    RamTier.name: _ram,
    DiskTier.name: _disk,
}
"""These are this machine's tiers under the device, the fastest first. A new tier is one row here."""

TIER_NAMES = ("device", *LOCAL_TIERS, SharedTier.name)
"""Figures, logs and headers name the tiers so, the fastest first."""


def open_tiers(
    settings: Settings, context: CacheContext, models: Collection[int], marks: PurgeMarks | None = None
) -> list[AnyTier]:
    """Returns the tiers under the device. With no model, only the shared tier is opened, to carry purges."""
    tiers: list[AnyTier] = []
    if models:
        with garbage_collection_paused():  # indexing a folder makes millions of objects
            tiers += [tier for opener in LOCAL_TIERS.values() if (tier := opener(settings, context, models))]
    if shared := _shared(settings, context, marks or PurgeMarks(None), keeps_pages=bool(models)):
        tiers.append(shared)
    for position, tier in enumerate(tiers):
        tier.below = tiers[position + 1 :]
    return tiers
