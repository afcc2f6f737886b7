"""Opens the tiers that the settings ask for, with budgets that suit the machine where they name none."""

import os
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress

from preheat.cache.context import CacheContext
from preheat.cache.snapshot.folder import SnapshotFolder
from preheat.cache.tiers.base import AnyTier
from preheat.cache.tiers.disk import DiskTier
from preheat.cache.tiers.ram import RamTier
from preheat.cache.tiers.shared.purges import Purges
from preheat.cache.tiers.shared.tier import SharedTier
from preheat.cache.tiers.shared.valkey_store import ValkeyStore
from preheat.config import Settings
from preheat.utils.memory import available_memory, garbage_collection_paused
from preheat.utils.units import GIB

_MOST_DISK = 64 * GIB
_MOST_QUEUED = 1 * GIB
_FIRST_CONTACT_SECONDS = 3


def _ram(settings: Settings, books: CacheContext, models: Collection[int]) -> AnyTier | None:
    budget = available_memory() // 4 if settings.ram_cache is None else settings.ram_cache
    return RamTier(books, budget) if budget else None


def _disk(settings: Settings, books: CacheContext, models: Collection[int]) -> AnyTier | None:
    if settings.disk_cache == 0:
        return None
    folder = SnapshotFolder(settings.cache_dir)
    return DiskTier(books, settings.disk_cache or _disk_budget(folder), folder, _queue_bytes(), models)


def _disk_budget(folder: SnapshotFolder) -> int:
    """What the cache takes counts as free, and always fits: a restart on a fuller disk must not evict it."""
    free = shutil.disk_usage(next(path for path in (folder.path, *folder.path.parents) if os.path.exists(path))).free
    taken = 0
    if free < 4 * _MOST_DISK:
        with suppress(OSError):
            taken = sum(map(os.path.getsize, folder.scan()[0]))
    return min(max((free + taken) // 4, taken), _MOST_DISK)


def open_shared(settings: Settings, books: CacheContext, purges: Purges, *, keeps_pages: bool) -> SharedTier | None:
    if settings.shared_cache is None:
        return None
    remote = ValkeyStore(settings.shared_cache.get_secret_value())
    tier = SharedTier(books, remote, purges, _queue_bytes(), keeps_pages=keeps_pages)
    tier.wait_for_first_contact(_FIRST_CONTACT_SECONDS)
    return tier


def _queue_bytes() -> int:
    return min(available_memory() // 8, _MOST_QUEUED)


TIERS: list[Callable[[Settings, CacheContext, Collection[int]], AnyTier | None]] = [_ram, _disk]
"""These are this machine's, the fastest first. The shared tier comes after them."""


def open_tiers(
    settings: Settings, books: CacheContext, models: Collection[int], purges: Purges | None = None
) -> list[AnyTier]:
    with garbage_collection_paused():  # indexing a folder makes millions of objects
        tiers = [tier for opener in TIERS if (tier := opener(settings, books, models))]
    if shared := open_shared(settings, books, purges or Purges(None), keeps_pages=True):
        tiers.append(shared)
    for at, tier in enumerate(tiers):
        tier.below = tiers[at + 1 :]
    return tiers
