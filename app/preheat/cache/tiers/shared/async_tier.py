"""The shared tier as the event loop sees it: no request waits for it longer than a set time."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TypeVar

from preheat.cache.tiers.shared.tier import SharedTier
from preheat.identity import Namespace
from preheat.utils.tokens import pack_tokens

Result = TypeVar("Result")

_PURGE_SECONDS = 60


class AsyncSharedTier:
    def __init__(self, tier: SharedTier, patience: float) -> None:
        self.tier = tier
        self._patience = patience

    async def look_up(self, namespace: Namespace, tokens: Sequence[int], labels: bytes | None) -> None:
        if not self.tier.fault:
            await self._within_patience(self.tier.look_up(namespace, pack_tokens(tokens), labels))

    async def new_purges(self, *tenants: str) -> dict[str, str]:
        found = None if self.tier.fault else await self._within_patience(self.tier.new_purges(*tenants))
        return found or {}

    async def announce_purge(self, tenant: str | None) -> None:
        """Raises `OSError` if the other replicas may not have heard."""
        await asyncio.wait_for(asyncio.wrap_future(self.tier.announce_purge(tenant)), _PURGE_SECONDS)

    async def _within_patience(self, future: Future[Result]) -> Result | None:
        try:
            return await asyncio.wait_for(asyncio.wrap_future(future), self._patience)
        except TimeoutError:
            if future.done() and not future.cancelled():  # it was the event loop that was slow
                return future.result()
            await asyncio.to_thread(self.tier.set_fault, f"it took over {self._patience:g} s (--shared-timeout)")
            return None
