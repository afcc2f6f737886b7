"""`open_cache` builds the whole cache in one step, and `Cache` is what the gateway and the backends get."""

import asyncio
from collections.abc import Collection, Sequence

from preheat.cache.context import CacheContext
from preheat.cache.prefix_cache import PrefixCache
from preheat.cache.purge_marks import PurgeMarks
from preheat.cache.purger import PurgeListener, Purger
from preheat.cache.snapshot.folder import SnapshotFolder
from preheat.cache.tiers.registry import open_tiers
from preheat.cache.tiers.shared.async_tier import AsyncSharedTier
from preheat.cache.tiers.shared.tier import SharedTier
from preheat.config import Settings
from preheat.identity import ModelIdentity, Namespace


class Cache:
    """The event loop owns it. It joins this process's prefixes to those of the other replicas."""

    def __init__(self, prefixes: PrefixCache, shared: AsyncSharedTier | None, purger: Purger) -> None:
        self.prefixes = prefixes
        self.purger = purger
        self._shared = shared
        self._watcher = asyncio.create_task(purger.watch()) if shared else None

    @property
    def is_shared(self) -> bool:
        """It is True if there is a shared tier, whether or not that is up."""
        return self._shared is not None

    @property
    def is_shared_tier_up(self) -> bool:
        return self._shared is not None and not self._shared.tier.fault

    async def discover(self, namespace: Namespace, tokens: Sequence[int], labels: bytes | None = None) -> None:
        """Adds to the index what other replicas have stored of this prompt. Call it before a look-up.

        `labels` is what the labels of the engine's checkpoints start with, if it keeps any.
        """
        if self._shared:
            await self._shared.look_up(namespace, tokens, labels)

    def stop_following_purges(self) -> None:
        if self._watcher:
            self._watcher.cancel()

    async def close(self) -> None:
        """Finishes the writes that are queued, and closes the tiers."""
        self.stop_following_purges()
        await asyncio.to_thread(self.prefixes.close)


def open_cache(
    settings: Settings, models: Collection[ModelIdentity], listener: PurgeListener, *, has_upstreams: bool
) -> Cache:
    """Opens the cache for these models. Call it on the event loop, once their weights have taken their memory.

    Upstreams' salts follow the marks of purges, so with upstreams those are kept even where there is no disk tier.
    """
    context = CacheContext(settings.cache_quotas, settings.cache_max_age)
    keeps_marks = settings.disk_cache != 0 or has_upstreams
    marks = PurgeMarks(SnapshotFolder(settings.cache_dir) if keeps_marks else None)
    prefixes = PrefixCache(context, open_tiers(settings, context, {model.tag for model in models}, marks))
    if models or prefixes.tiers:
        prefixes.start_upkeep()
    shared = None
    for tier in prefixes.tiers:
        if isinstance(tier, SharedTier):
            shared = AsyncSharedTier(tier, settings.shared_timeout)
    return Cache(prefixes, shared, Purger(prefixes, shared, marks, listener, marks_every_purge=has_upstreams))
