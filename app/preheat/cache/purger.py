"""The `Purger` carries out purges: in this process, on the other replicas, and those that other replicas have made."""

import asyncio
import logging
from typing import Protocol

from preheat.cache.prefix_cache import PrefixCache
from preheat.cache.purge_marks import EVERYONE, PurgeMarks, new_mark
from preheat.cache.tiers.shared.async_tier import AsyncSharedTier
from preheat.errors import Unavailable
from preheat.utils.concurrency import finish_all

logger = logging.getLogger(__name__)

_POLL_SECONDS = 1.0


class PurgeListener(Protocol):
    """A listener stands for whatever holds parts of tenants' prompts outside the cache. None means every tenant."""

    async def forget(self, tenant: str | None) -> None:
        """Drops what this process holds of the tenant."""

    async def purge_elsewhere(self, tenant: str | None) -> None:
        """Passes the purge on to the servers behind this one."""


class Purger:
    """Only the event loop calls the purger, and one purge runs at a time."""

    def __init__(
        self,
        prefixes: PrefixCache,
        shared: AsyncSharedTier | None,
        marks: PurgeMarks,
        listener: PurgeListener,
        *,
        marks_every_purge: bool,
    ) -> None:
        """With `marks_every_purge`, a purge gets a mark even if there is no shared tier to give it one."""
        self._prefixes = prefixes
        self._shared = shared
        self._marks = marks
        self._listener = listener
        self._marks_every_purge = marks_every_purge
        self._lock = asyncio.Lock()

    def marks_of(self, tenant: str) -> list[str | None]:
        """Returns the marks of the last purge of all tenants and of this one. They change with each purge."""
        return [self._marks.current.get(name) for name in (EVERYONE, tenant)]

    async def purge(self, tenant: str | None) -> dict[str, int]:
        """Purges a tenant, or all, here and on every other replica. Returns the bytes that each tier held.

        Every part is tried even if another fails, and then a failure is raised.
        """
        async with self._lock:
            try:
                bytes_by_tier = await self._purge_here(tenant)
            finally:
                await finish_all(self._announce(tenant), self._listener.purge_elsewhere(tenant))
        return bytes_by_tier

    async def apply_remote_purges(self, *tenants: str) -> None:
        """Carries out the purges that other replicas have made of these tenants, or of any if none is named."""
        if self._shared:
            new_marks = await self._shared.new_purges(*tenants)
            for name, mark in new_marks.items():
                # A client that disconnects must not leave the purge half done.
                await asyncio.shield(self._apply_remote_purge(name, mark))

    async def watch(self) -> None:
        """Follows the other replicas' purges until it is cancelled."""
        while True:
            await self.apply_remote_purges()
            await asyncio.sleep(_POLL_SECONDS)

    async def _purge_here(self, tenant: str | None) -> dict[str, int]:
        """Purges this process.

        A running request can store something until the cache counts the purge, so the listener forgets twice.
        """
        await self._listener.forget(tenant)
        try:
            return await asyncio.to_thread(self._prefixes.purge, tenant)
        except OSError as error:
            reason = error.strerror or "the disk is too slow"
            raise Unavailable(f"The pages are out of use, but not all files could be deleted: {reason}.") from error
        finally:
            await self._listener.forget(tenant)

    async def _announce(self, tenant: str | None) -> None:
        """Gives the purge a new mark, from which the other replicas and the upstreams' salts learn of it."""
        try:
            if self._shared:
                await self._shared.announce_purge(tenant)
            elif self._marks_every_purge:
                await asyncio.to_thread(self._marks.record, tenant or EVERYONE, new_mark())
        except OSError as error:
            reason = str(error) or "it is too slow"
            raise Unavailable(f"This replica is purged, but the shared cache is not: {reason}.") from error

    async def _apply_remote_purge(self, name: str, mark: str) -> None:
        async with self._lock:
            if self._marks.current.get(name) == mark:  # Another caller has carried it out meanwhile.
                return
            try:
                await self._purge_here(None if name == EVERYONE else name)
            except Unavailable as error:
                logger.error("Another replica's purge: %s", error)
            await asyncio.to_thread(self._marks.record, name, mark)
