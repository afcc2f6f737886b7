"""`open_tiers` opens the tiers that the settings ask for. A budget that is not set is chosen to suit the machine."""

import os
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress

from preheat.cache.context import CacheContext
from preheat.cache.purge_marks import PurgeMarks
from preheat.cache.snapshot.folder import SnapshotFolder
from preheat.cache.tiers.base import DEVICE_TIER, AnyTier
from preheat.cache.tiers.disk import DiskTier
from preheat.cache.tiers.ram import RamTier
from preheat.cache.tiers.shared.tier import SharedTier
from preheat.cache.tiers.shared.valkey_store import ValkeyStore
from preheat.config import Settings
from preheat.utils.memory import available_memory, garbage_collection_paused
from preheat.utils.units import GIB

_MAX_DEFAULT_DISK_BYTES = 64 * GIB
_MAX_QUEUED_BYTES = 1 * GIB
_FIRST_CONTACT_SECONDS = 3

TierOpener = Callable[[Settings, CacheContext, Collection[int]], AnyTier | None]
"""It opens one tier for the models with these tags, or returns None if the settings turn that tier off."""


def _open_ram(settings: Settings, context: CacheContext, model_tags: Collection[int]) -> AnyTier | None:
    budget = available_memory() // 4 if settings.ram_cache is None else settings.ram_cache
    return RamTier(context, budget) if budget else None


def _open_disk(settings: Settings, context: CacheContext, model_tags: Collection[int]) -> AnyTier | None:
    if settings.disk_cache == 0:
        return None
    folder = SnapshotFolder(settings.cache_dir)
    budget = settings.disk_cache or _default_disk_budget(folder)
    return DiskTier(context, budget, folder, _write_queue_budget(), model_tags)


def _default_disk_budget(folder: SnapshotFolder) -> int:
    """Returns a quarter of the free space, up to a limit.

    The folder's snapshots count as free space and always fit, so that a restart on a fuller disk does not evict them.
    """
    nearest_existing = next(path for path in (folder.path, *folder.path.parents) if os.path.exists(path))
    free_bytes = shutil.disk_usage(nearest_existing).free
    snapshot_bytes = 0
    if free_bytes // 4 < _MAX_DEFAULT_DISK_BYTES:  # Otherwise the limit decides, and the scan can be spared.
        with suppress(OSError):
            snapshot_bytes = sum(map(os.path.getsize, folder.scan().snapshots))
    return min(max((free_bytes + snapshot_bytes) // 4, snapshot_bytes), _MAX_DEFAULT_DISK_BYTES)


def _open_shared(
    settings: Settings, context: CacheContext, marks: PurgeMarks, *, keeps_pages: bool
) -> SharedTier | None:
    if settings.shared_cache is None:
        return None
    store = ValkeyStore(settings.shared_cache.get_secret_value())
    tier = SharedTier(context, store, marks, _write_queue_budget(), keeps_pages=keeps_pages)
    tier.wait_for_first_contact(_FIRST_CONTACT_SECONDS)
    return tier


def _write_queue_budget() -> int:
    """Returns how many bytes of snapshots one tier may hold in memory while they wait to be written."""
    return min(available_memory() // 8, _MAX_QUEUED_BYTES)


LOCAL_TIERS: dict[str, TierOpener] = {
    RamTier.name: _open_ram,
    DiskTier.name: _open_disk,
}
"""These are the tiers under the device that one server has to itself, the fastest first."""

TIER_NAMES = (DEVICE_TIER, *LOCAL_TIERS, SharedTier.name)
"""Figures, logs and headers call the tiers by these names, the fastest first."""


def open_tiers(
    settings: Settings, context: CacheContext, model_tags: Collection[int], marks: PurgeMarks | None = None
) -> list[AnyTier]:
    """Returns the tiers under the device. With no model, only the shared tier is opened, to carry purges."""
    tiers: list[AnyTier] = []
    if model_tags:
        with garbage_collection_paused():  # Indexing a folder makes millions of objects.
            for open_tier in LOCAL_TIERS.values():
                if tier := open_tier(settings, context, model_tags):
                    tiers.append(tier)
    if shared := _open_shared(settings, context, marks or PurgeMarks(None), keeps_pages=bool(model_tags)):
        tiers.append(shared)
    for position, tier in enumerate(tiers):
        tier.lower_tiers = tiers[position + 1 :]
    return tiers
