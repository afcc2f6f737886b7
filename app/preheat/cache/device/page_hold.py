"""A `PageHold` keeps device pages for one sequence, and publishes them to the index as they fill."""

from abc import ABC, abstractmethod
from array import array

from preheat.cache.device.page_pool import PagePool
from preheat.cache.index.tree import Match, Node
from preheat.identity import Namespace
from preheat.kv_layout import PAGE_SIZE, pages_for


class PageHold(ABC):
    """This is what a `Lease` and a `PendingLoad` have in common.

        pages:  [ shared, whole ][ shared, whole ][ tail ][ private ][ private ]

    Whole pages are never written again. The tail may be published while the sequence still appends to it:
    others read only the rows that its node names, and from a copy (copy-on-write).
    """

    def __init__(self, pool: PagePool, namespace: Namespace, cached: int) -> None:
        self.namespace = namespace
        self.cached = cached
        """This many tokens need no computing."""
        self.pages = array("I")
        """This is the sequence's page table."""
        self.released = False
        self._purge_token = pool.context.purges.token(namespace.tenant)
        self._pool = pool
        self._context = pool.context
        self._whole: list[Node] = []
        self._tail: Node | None = None
        self._cover: Node | None = None  # another prompt's longer page, which stands in for a tail
        self._guarded: Node | None = None

    @property
    def purged(self) -> bool:
        """After its tenant's purge it keeps its pages, but publishes and leaves nothing."""
        return not self._purge_token.is_current

    def take(self, match: Match, length: int) -> bool:
        """Hold the match, and room for `length` tokens in all. Called once, by the cache."""
        self._whole = match.nodes[: self.cached // PAGE_SIZE]
        locations = self._pool.table.locations
        self.pages = array("I", map(locations.__getitem__, self._whole))
        self._guard()
        # Even if making room evicts this page, nothing can overwrite it before the copy.
        partial = locations[match.nodes[len(self._whole)]] if self.cached % PAGE_SIZE else None
        taken = False
        try:
            if self.grow(length):
                if partial is not None and partial != self.pages[len(self._whole)]:
                    self._pool.store.copy_page(partial, self.pages[len(self._whole)])
                taken = True
        finally:
            if not taken:
                self.release(used=False)
        return taken

    def grow(self, length: int) -> bool:
        """Have room for so many tokens. False if leases hold the whole pool."""
        missing = pages_for(length) - len(self.pages)
        if missing <= 0:
            return True
        with self._context.lock:
            pages = self._pool.allocate(self.namespace.tenant, missing)
        self.pages.extend(pages or ())
        return pages is not None

    def release(self, *, used: bool = True) -> None:
        """Its pages will go down the tiers. `used` means that its request has ended, and will not lease again."""
        pool, context = self._pool, self._context
        with context.lock:
            if self.released:
                raise RuntimeError("a lease was released twice")
            self.released = True
            path = [*self._whole, self._tail] if self._tail else self._whole
            pool.give_back(self.namespace.tenant, self.pages[len(path) :])
            pool.move_guard(self._guarded, None)
            if self.purged:
                for node in reversed(path):
                    if node not in pool.table.guarded:
                        pool.drop(node)
                return
            self._hand_over(path, used=used)
            if used and path:
                context.record_use(path)
                for tier in pool.tiers:
                    tier.touch(path)
                pool.enforce_quota(self.namespace.tenant)

    @abstractmethod
    def _hand_over(self, path: list[Node], *, used: bool) -> None:
        """Leaves the published pages to the cache, under its lock, when the hold is released."""

    def _publish(self, tokens: bytes) -> Node:
        pool, index, at = self._pool, self._context.index, len(self._whole)
        locations = pool.table.locations
        parent = self._whole[-1] if self._whole else index.root(self.namespace)
        node = next((node for node in parent.extensions(tokens) if node in locations), None)
        is_new = node is None
        node = node or index.add(parent, tokens)
        node.used = self._context.clock()
        if is_new:
            pool.publish(node, self.pages[at])
            for shorter in node.shorter_siblings():
                node.keep_activations(shorter.activations)
                if shorter in locations and shorter not in pool.table.guarded and shorter not in pool.offload:
                    pool.drop(shorter)

        if node.width == PAGE_SIZE and node.tokens == tokens:
            if not is_new:
                pool.give_back(self.namespace.tenant, [self.pages[at]])
                self.pages[at] = locations[node]
            self._whole.append(node)
        elif is_new:
            self._tail = node
        self._cover = None if node is self._tail or node in self._whole[-1:] else node
        self._guard()
        return node

    def _guard(self) -> None:
        tip = self._tail or (self._whole[-1] if self._whole else None)
        self._pool.move_guard(self._guarded, tip)
        self._guarded = tip
