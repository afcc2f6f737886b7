"""A `PendingLoad` brings a prefix up from the lower tiers to the device, before its sequence can be computed."""

import time
from collections import Counter
from collections.abc import Sequence

from preheat.cache.device.page_hold import PageHold
from preheat.cache.device.page_pool import PagePool
from preheat.cache.device.resuming import LoadPlan
from preheat.cache.eviction.exchanges import Exchange
from preheat.cache.index.tree import Node
from preheat.cache.tiers.base import TierRead
from preheat.cache.tiers.read_ahead import ReadAhead
from preheat.identity import Namespace
from preheat.kv_layout import Rows

_TURN_SECONDS = 0.002
"""A load gives the engine's thread back once it has had it for this long."""


class PendingLoad(PageHold):
    """A pending load holds room for the whole prompt. Once it has ended, release it and acquire again for a `Lease`."""

    def __init__(self, pool: PagePool, namespace: Namespace, plan: LoadPlan, prompt_length: int) -> None:
        """Takes the room and starts the reads, or raises `PoolFull`. The caller holds the cache's lock."""
        super().__init__(pool, namespace, plan.on_device.tokens_to_skip(prompt_length))
        self.loaded: Counter[str] = Counter()
        """This counts the tokens that have arrived, by tier."""
        self._length = plan.length
        self._reserve(plan.on_device, prompt_length)
        self._reads = ReadAhead(plan.reads, pool.cost_model)

    @property
    def has_ended(self) -> bool:
        """Says whether all the pages have arrived, or a read has failed or timed out."""
        return self._reads.status != "loading"

    @property
    def may_retry(self) -> bool:
        """Says whether a tier has dropped pages that it could not read, so that the next longest match may load."""
        return self._reads.status == "pages lost"

    def advance(self) -> bool:
        """Puts the pages that have arrived on the device, for one turn. Returns whether there were any."""
        deadline = time.monotonic() + _TURN_SECONDS
        progressed = False
        while arrived := self._reads.take():
            progressed = True
            read, rows = arrived
            if self._pool.state_pool and read.nodes[0].is_checkpoint:
                checkpoint = read.nodes[0]
                with self._context.lock:
                    if checkpoint.holders and not self.is_purged:  # Without a holder, it has left the index meanwhile.
                        self._pool.state_pool.put(checkpoint, rows[0])
            else:
                self._upload_pages(read, rows)
            if time.monotonic() > deadline:
                break
        return progressed

    def release(self, *, used: bool = True, exchange: Exchange | None = None) -> None:
        self._reads.cancel()
        super().release(used=used, exchange=exchange)

    def _upload_pages(self, read: TierRead, rows: Sequence[Rows]) -> None:
        """Writes the rows of one read to the next private pages, and publishes those."""
        first = len(self._whole_pages)
        with self._pool.cost_model.upload.measuring(sum(page.nbytes for page in rows)):
            self._pool.store.write_pages(self.pages[first : first + len(rows)], rows)
        with self._context.lock:
            if self.is_purged:
                return
            # The read's nodes may have left the index meanwhile, so the pages are published by their tokens.
            published = self._publish(b"".join([node.tokens for node in read.nodes]))
            for node, source in zip(published, read.nodes, strict=True):
                if node is not source:
                    node.add_last_hidden_states(source.last_hidden_states)
        self.loaded[read.tier.name] += min(read.nodes[-1].token_end, self._length) - read.nodes[0].token_start

    def _hand_over(self, path: list[Node], *, used: bool) -> None:
        """Queues the pages for the tiers that lack them.

        The request's retention is not applied, since the last page may go on with another request's tokens.
        """
        self._pool.offload.add(path)
