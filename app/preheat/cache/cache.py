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
    """The cache joins this process's prefixes to those of the other replicas. Only the event loop calls it."""

    def __init__(self, prefixes: PrefixCache, shared: AsyncSharedTier | None, purger: Purger) -> None:
        self.prefixes = prefixes
        self.purger = purger
        self._shared = shared
        self._purge_watcher = asyncio.create_task(purger.watch()) if shared else None

    @property
    def is_shared(self) -> bool:
        """Says whether a shared tier is configured, even if that tier is down."""
        return self._shared is not None

    @property
    def is_shared_tier_up(self) -> bool:
        return self._shared is not None and not self._shared.tier.outage

    async def discover(self, namespace: Namespace, tokens: Sequence[int], label_prefix: bytes | None = None) -> None:
        """Adds to the index what other replicas have stored of this prompt. Call it before a look-up.

        `label_prefix` is what the labels of the engine's checkpoints start with, or None if the engine keeps none.
        """
        if self._shared:
            await self._shared.discover(namespace, tokens, label_prefix)

    def stop_following_purges(self) -> None:
        """Stops polling the shared tier for the purges that other replicas make."""
        if self._purge_watcher:
            self._purge_watcher.cancel()

    async def close(self) -> None:
        """Finishes the writes that are queued, and closes the tiers."""
        self.stop_following_purges()
        await asyncio.to_thread(self.prefixes.close)


def open_cache(
    settings: Settings, models: Collection[ModelIdentity], listener: PurgeListener, *, has_upstreams: bool
) -> Cache:
    """Opens the cache for these models. Call it on the event loop, once their weights have taken their memory.

    The salts that go to upstreams are derived from the purge marks. So with upstreams, the marks are kept in a file
    even where there is no disk tier.
    """
    context = CacheContext(settings.cache_quotas, settings.cache_max_age)
    keeps_marks = settings.disk_cache != 0 or has_upstreams
    marks = PurgeMarks(SnapshotFolder(settings.cache_dir) if keeps_marks else None)
    model_tags = {model.tag for model in models}
    prefixes = PrefixCache(context, open_tiers(settings, context, model_tags, marks))
    if models or prefixes.tiers:
        prefixes.start_upkeep()
    shared = None
    for tier in prefixes.tiers:
        if isinstance(tier, SharedTier):
            shared = AsyncSharedTier(tier, settings.shared_timeout)
    return Cache(prefixes, shared, Purger(prefixes, shared, marks, listener, marks_every_purge=has_upstreams))
