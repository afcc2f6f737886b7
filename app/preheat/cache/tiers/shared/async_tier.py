"""The event loop calls the shared tier through `AsyncSharedTier`, so that no request waits for it past a timeout."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import Future
from typing import TypeVar

from preheat.cache.tiers.shared.tier import SharedTier
from preheat.identity import Namespace
from preheat.utils.tokens import pack_tokens

Result = TypeVar("Result")

_PURGE_TIMEOUT_SECONDS = 60


class AsyncSharedTier:
    """Each method awaits the `SharedTier` method of the same name. A query that times out starts an outage."""

    def __init__(self, tier: SharedTier, timeout_seconds: float) -> None:
        self.tier = tier
        self._timeout_seconds = timeout_seconds

    async def discover(self, namespace: Namespace, tokens: Sequence[int], label_prefix: bytes | None) -> None:
        if not self.tier.outage:
            await self._result_in_time(self.tier.discover(namespace, pack_tokens(tokens), label_prefix))

    async def new_purges(self, *tenants: str) -> dict[str, str]:
        if self.tier.outage:
            return {}
        return await self._result_in_time(self.tier.new_purges(*tenants)) or {}

    async def announce_purge(self, tenant: str | None) -> None:
        """Raises `OSError` if the other replicas may not learn of the purge."""
        await asyncio.wait_for(asyncio.wrap_future(self.tier.announce_purge(tenant)), _PURGE_TIMEOUT_SECONDS)

    async def _result_in_time(self, future: Future[Result]) -> Result | None:
        """Returns a query's result, or starts an outage and returns None if the server is too slow."""
        try:
            return await asyncio.wait_for(asyncio.wrap_future(future), self._timeout_seconds)
        except TimeoutError:
            if future.done() and not future.cancelled():  # The event loop was slow, and the server was not.
                return future.result()
            reason = f"it took over {self._timeout_seconds:g} s (--shared-timeout)"
            await asyncio.to_thread(self.tier.begin_outage, reason)
            return None
