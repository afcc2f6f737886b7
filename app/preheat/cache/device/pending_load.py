"""A `PendingLoad` brings a prefix up from the lower tiers to the device, before its sequence can be computed."""

from collections import Counter

from preheat.cache.device.page_hold import PageHold
from preheat.cache.device.page_pool import PagePool
from preheat.cache.index.tree import Node
from preheat.cache.tiers.read_ahead import ReadAhead
from preheat.identity import Namespace
from preheat.kv_layout import PAGE_SIZE


class PendingLoad(PageHold):
    """It holds room for the whole prompt. Once it has ended, release it and acquire again, to get a `Lease`."""

    def __init__(self, pool: PagePool, namespace: Namespace, cached: int) -> None:
        super().__init__(pool, namespace, cached)
        self.loaded: Counter[str] = Counter()
        """This counts the tokens that have arrived, by tier."""
        self._reads: ReadAhead | None = None

    def begin(self, reads: ReadAhead) -> None:
        """The cache calls this once the room is held."""
        self._reads = reads

    @property
    def has_ended(self) -> bool:
        return self._reads is not None and self._reads.state != "loading"

    @property
    def may_retry(self) -> bool:
        """It is True if a tier has disowned what it could not read, so that the next longest match may be loaded."""
        return self._reads is not None and self._reads.state == "failed"

    def advance(self) -> bool:
        """Puts the next pages on the device, if they have arrived. Returns whether it did."""
        if self._reads is None or (arrived := self._reads.take()) is None:
            return False
        read, rows = arrived
        if (state_pool := self._pool.state_pool) and (state := read.nodes[0]).is_state:
            with self._context.lock:
                if state.holders and not self.purged:
                    state_pool.put(state, rows[0])
            return True
        first = len(self._whole)
        with self._pool.cost_model.upload.measuring(sum(page.nbytes for page in rows)):
            self._pool.store.write_pages(self.pages[first : first + len(rows)], rows)
        with self._context.lock:
            if not self.purged:
                for node in read.nodes:
                    self._publish(node.tokens).keep_activations(node.activations)
                    self.loaded[read.tier.name] += min(node.width, self._reads.length - node.depth * PAGE_SIZE)
        return True

    def release(self, *, used: bool = True) -> None:
        if self._reads:
            self._reads.stop(self._reads.state)
        super().release(used=used)

    def _hand_over(self, path: list[Node], *, used: bool) -> None:
        """The pages are not claimed, since the last one may go on with another request's tokens."""
        self._pool.offload.add(path)
