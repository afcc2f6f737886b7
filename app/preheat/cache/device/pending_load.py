"""A `PendingLoad` brings a prefix up from the lower tiers to the device, before its sequence can be computed."""

import time
from collections import Counter
from collections.abc import Sequence

from preheat.cache.device.page_hold import PageHold, PoolFull
from preheat.cache.device.page_pool import PagePool
from preheat.cache.device.resuming import LoadPlan
from preheat.cache.device.state_offload import HeldCheckpoint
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
        """This counts the tokens that have arrived, by tier, and those that only a loaded checkpoint made usable."""
        self._gained_tokens = plan.length - plan.resumable
        self._length = plan.length
        self._needs_hidden_state = pool.state_pool is not None and plan.length == prompt_length
        self._lacks_hidden_state = False
        self._checkpoint = self._reserve_checkpoint(plan)
        try:
            self._reserve(plan.on_device, prompt_length)
        except BaseException:
            self._release_checkpoint()
            raise
        indivisible_tokens = plan.length if pool.state_pool else None
        self._reads = ReadAhead(plan.reads, pool.cost_model, indivisible_tokens=indivisible_tokens)

    @property
    def has_ended(self) -> bool:
        """Says whether all the pages have arrived, or a read has failed or timed out."""
        return self._reads.status != "loading"

    @property
    def may_retry(self) -> bool:
        """Says whether the next longest match may need loading.

        It may if a tier has dropped pages that it could not read, or if the prompt's last page came without the hidden
        state that a checkpoint at its end needs.
        """
        return self._reads.status == "pages lost" or (self._reads.status == "done" and self._lacks_hidden_state)

    def advance(self) -> bool:
        """Puts the pages that have arrived on the device, for one turn. Returns whether there were any."""
        deadline = time.monotonic() + _TURN_SECONDS
        progressed = False
        while arrived := self._reads.take():
            progressed = True
            read, rows = arrived
            if self._checkpoint and read.nodes[0].is_checkpoint:
                self._upload_part(read, rows[0])
            else:
                self._upload_pages(read, rows)
            if time.monotonic() > deadline:
                break
        return progressed

    def release(self, *, used: bool = True, exchange: Exchange | None = None) -> None:
        self._reads.cancel()
        self._release_checkpoint()
        super().release(used=used, exchange=exchange)

    def _reserve_checkpoint(self, plan: LoadPlan) -> HeldCheckpoint | None:
        """Takes blocks for the checkpoint that is to be loaded, if there is one, and keeps its parts in the index."""
        state_pool = self._pool.state_pool
        if not (state_pool and plan.checkpoint):
            return None
        blocks = state_pool.allocate(self.namespace.tenant, state_pool.kind.blocks_at(plan.length), may_wait=True)
        if blocks is None:
            raise PoolFull
        for part in plan.checkpoint.parts:
            self._context.index.retain(part)
        return HeldCheckpoint(plan.length, plan.checkpoint.parts, blocks, saved_tokens=plan.length)

    def _release_checkpoint(self) -> None:
        checkpoint, self._checkpoint = self._checkpoint, None
        if checkpoint and self._pool.state_pool:
            with self._context.lock:
                self._pool.state_pool.blocks.stop_using(checkpoint.tenant, checkpoint.blocks)
                for part in checkpoint.parts:
                    self._context.index.release(part)

    def _upload_part(self, read: TierRead, page: Rows) -> None:
        """Writes one part of the checkpoint to its blocks. After the last, the state pool has the checkpoint."""
        state_pool, checkpoint = self._pool.state_pool, self._checkpoint
        assert state_pool
        assert checkpoint
        [part] = read.nodes
        with self._pool.cost_model.upload.measuring(page.nbytes):
            state_pool.kind.write_part(checkpoint.blocks, part.tokens, page)
        if part is checkpoint.parts[-1]:
            self.loaded[read.tier.name] += max(self._gained_tokens - self.loaded.total(), 0)
            with self._context.lock:
                if not self.is_purged:
                    state_pool.blocks.retain(checkpoint.blocks)
                    state_pool.add(checkpoint)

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
            if self._needs_hidden_state:
                last_page = published[-1]
                self._lacks_hidden_state = self._length - last_page.token_start not in (
                    last_page.last_hidden_states or {}
                )
        self.loaded[read.tier.name] += min(read.nodes[-1].token_end, self._length) - read.nodes[0].token_start

    def _hand_over(self, path: list[Node], *, used: bool) -> None:
        """Queues the pages for the tiers that lack them.

        The request's retention is not applied, since the last page may go on with another request's tokens.
        """
        self._pool.offload.add(path)
