"""A `PageHold` keeps device pages for one sequence, and publishes them to the index as they fill."""

from abc import ABC, abstractmethod
from array import array
from itertools import groupby

from preheat.cache.device.page_pool import PagePool
from preheat.cache.eviction.exchanges import Exchange
from preheat.cache.index.chain import PACKED_PAGE_BYTES
from preheat.cache.index.tree import Match, Node
from preheat.identity import Namespace
from preheat.kv_layout import PAGE_SIZE, pages_for


class PoolFull(Exception):
    """Other sequences hold so many of the pool's pages or blocks that this one does not fit."""


class PageHold(ABC):
    """This is what a `Lease` and a `PendingLoad` have in common.

        pages:  [ shared, whole ][ shared, whole ][ tail ][ private ][ private ]

    To *publish* a page is to give it a node in the index, through which other sequences can share it. Whole pages are
    never written again. The partial tail may be published while the sequence still appends to it: others read only
    the tokens that its node names, and from a copy (copy-on-write).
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
        self._whole_pages: list[Node] = []
        self._tail: Node | None = None
        # If another prompt's page starts with all of the tail's tokens, it stands in, and the tail stays private.
        self._covering_page: Node | None = None
        self._last_protected: Node | None = None

    @property
    def is_purged(self) -> bool:
        """Says whether the tenant was purged meanwhile. The hold then keeps its pages, but publishes nothing."""
        return not self._purge_token.is_current

    def grow(self, length: int) -> bool:
        """Extends the page table to `length` tokens. Returns False if running sequences hold too much of the pool."""
        missing = pages_for(length) - len(self.pages)
        if missing <= 0:
            return True
        with self._context.lock:
            new_pages = self._pool.allocate(self.namespace.tenant, missing)
        if new_pages is None:
            return False
        self.pages.extend(new_pages)
        return True

    def release(self, *, used: bool = True, exchange: Exchange | None = None) -> None:
        """Frees the private pages, and leaves the published ones cached.

        `used` means that the request has ended and will not acquire again, so this counts as its one use of the pages.
        The eviction policy then learns from its `exchange`.
        """
        pool = self._pool
        with self._context.lock:
            if self.released:
                raise RuntimeError("a lease was released twice")
            self.released = True
            path = [*self._whole_pages, self._tail] if self._tail else self._whole_pages
            pool.give_back(self.namespace.tenant, self.pages[len(path) :])
            pool.move_protection(self._last_protected, None)
            if self.is_purged:
                for node in reversed(path):
                    if node not in pool.table.protected:
                        pool.drop(node)
                return
            self._hand_over(path, used=used)
            if used and path:
                self._context.record_request(path, exchange)
                for tier in pool.tiers:
                    tier.touch(path)
                pool.enforce_quota(self.namespace.tenant)

    @abstractmethod
    def _hand_over(self, path: list[Node], *, used: bool) -> None:
        """Leaves the published pages to the cache, under its lock, when the hold is released."""

    def _reserve(self, match: Match, length: int) -> None:
        """Shares the match's pages, and allocates room for `length` tokens in all, or raises `PoolFull`.

        A subclass calls it once, from its constructor.
        """
        locations = self._pool.table.locations
        whole_pages = self.cached // PAGE_SIZE
        self._whole_pages = match.nodes[:whole_pages]
        self.pages = array("I", map(locations.__getitem__, self._whole_pages))
        self._protect_published()
        # Even if making room evicts the partly matched page, nothing can overwrite it before it is copied.
        partial_page = locations[match.nodes[whole_pages]] if self.cached % PAGE_SIZE else None
        try:
            if not self.grow(length):
                raise PoolFull
            if partial_page is not None and partial_page != self.pages[whole_pages]:
                self._pool.store.copy_page(partial_page, self.pages[whole_pages])
        except BaseException:
            PageHold.release(self, used=False)  # An override could need what its constructor has yet to set.
            raise

    def _publish(self, tokens: bytes) -> list[Node]:
        """Publishes the pages after the whole ones, which have the KV of these packed tokens. Returns their nodes.

        Where the pool already has a page that starts with the same tokens, that page's node is returned instead.
        """
        whole_bytes = len(tokens) - len(tokens) % PACKED_PAGE_BYTES
        self._covering_page = None
        nodes = self._publish_whole_pages(tokens[:whole_bytes])
        if whole_bytes < len(tokens):
            nodes.append(self._publish_tail(tokens[whole_bytes:]))
        self._context.mark_used(nodes)
        self._protect_published()
        return nodes

    def _publish_whole_pages(self, tokens: bytes) -> list[Node]:
        """Publishes whole pages a run at a time. One that the pool has already is swapped for the pool's."""
        pool = self._pool
        locations = pool.table.locations
        nodes = self._context.index.add_pages(self._last_whole_page(), tokens)
        for is_cached, group in groupby(nodes, locations.__contains__):
            run = list(group)
            places = slice(run[0].depth, run[-1].depth + 1)
            if is_cached:
                pool.give_back(self.namespace.tenant, self.pages[places])
                self.pages[places] = array("I", map(locations.__getitem__, run))
            else:
                pool.publish(run, self.pages[places])
        self._whole_pages += nodes
        return nodes

    def _publish_tail(self, tokens: bytes) -> Node:
        parent = self._last_whole_page()
        locations = self._pool.table.locations
        self._covering_page = next((child for child in parent.extensions(tokens) if child in locations), None)
        if self._covering_page:
            return self._covering_page
        self._tail = self._context.index.add(parent, tokens)
        self._pool.publish([self._tail], [self.pages[self._tail.depth]])
        return self._tail

    def _last_whole_page(self) -> Node:
        """Returns the node under which the next page is published, which is the root if there is no page yet."""
        return self._whole_pages[-1] if self._whole_pages else self._context.index.root(self.namespace)

    def _protect_published(self) -> None:
        """Moves this hold's protection to its last published page, which protects all the pages before it too."""
        last_page = self._tail or (self._whole_pages[-1] if self._whole_pages else None)
        self._pool.move_protection(self._last_protected, last_page)
        self._last_protected = last_page
