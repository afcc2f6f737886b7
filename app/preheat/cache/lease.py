"""A running sequence's hold on device pages."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from preheat.cache.identity import PAGE_SIZE, Namespace, pack_tokens, pages_for
from preheat.cache.index import Match, Node
from preheat.cache.pool import PagePool

if TYPE_CHECKING:
    from preheat.cache.prefix_cache import PrefixCache


class Lease:
    """
        pages:  [ shared, whole ][ shared, whole ][ tail ][ private ][ private ]

    Whole pages are never written again. The tail may be published while the sequence still appends to it:
    others read only the rows that its node names, and from a copy.
    """

    def __init__(self, cache: "PrefixCache", pool: PagePool, namespace: Namespace, match: Match) -> None:
        self.matched = match.length
        self.activation = match.activation
        """If set, every token is cached, and this gives the next one's logits."""
        self.cached = match.length
        """How many tokens need no computing."""
        self._cache = cache
        self._pool = pool
        self._namespace = namespace
        self._whole: list[Node] = []
        self._tail: Node | None = None
        self._pinned: Node | None = None
        self._prompt_end = (match.length, match.activation)
        self._released = False
        self.pages: list[int] = []

    def take(self, match: Match, length: int) -> bool:
        """Hold the match, and room for `length` tokens in all. Called once, by the cache."""
        if self.activation is None:
            self.cached = min(match.length, length - 1)  # the last token must run, for its logits
        self._whole = match.nodes[: self.cached // PAGE_SIZE]
        places = self._pool.ledger.places
        self.pages = [places[node] for node in self._whole]
        self._pin()
        # Even if making room evicts this page, nothing can overwrite it before the copy.
        partial = places[match.nodes[len(self._whole)]] if self.cached % PAGE_SIZE else None
        if not self.grow(length):
            self.release()
            return False
        if partial is not None and partial != self.pages[len(self._whole)]:
            try:
                self._pool.store.copy_page(partial, self.pages[len(self._whole)])
            except BaseException:
                self.release()
                raise
        return True

    def grow(self, length: int) -> bool:
        """Have room for so many tokens. False if leases hold the whole pool."""
        missing = pages_for(length) - len(self.pages)
        if missing <= 0:
            return True
        with self._cache.lock:
            pages = self._pool.allocate(self._namespace.tenant, missing)
        self.pages += pages or ()
        return pages is not None

    def commit(self, tokens: Sequence[int], length: int, activation: bytes | None = None) -> None:
        """Publish the first `length` tokens, which are computed. Pass a prompt's last activation with it.

        A page that turns out to be cached already is swapped for that one, so `pages` may change.
        """
        if activation is not None:
            self._prompt_end = (length, activation)
        with self._cache.lock:
            inherited = self._withdraw_tail()
            for start in range(len(self._whole) * PAGE_SIZE, length, PAGE_SIZE):
                node = self._publish(pack_tokens(tokens[start : min(start + PAGE_SIZE, length)]))
                node.keep_activations(inherited)
                inherited = None
                end, last = self._prompt_end
                if last is not None and start < end <= start + PAGE_SIZE:
                    node.keep_activations({end - start: last})

    def release(self) -> None:
        with self._cache.lock:
            if self._released:
                raise RuntimeError("a lease was released twice")
            self._released = True
            published = len(self._whole) + (self._tail is not None)
            self._pool.give_back(self._namespace.tenant, self.pages[published:])
            self._pool.move_pin(self._pinned, None)
            self._pool.enforce_quota(self._namespace.tenant)

    def _withdraw_tail(self) -> dict[int, bytes] | None:
        """The tail's node is about to be replaced by a longer one. Returns its activations."""
        tail, self._tail = self._tail, None
        if tail is None:
            return None
        self._pin()
        self._pool.withdraw(tail)
        return tail.activations

    def _publish(self, tokens: bytes) -> Node:
        pool, index, at = self._pool, self._cache.index, len(self._whole)
        places = pool.ledger.places
        parent = self._whole[-1] if self._whole else index.root(self._namespace)
        node = next((node for node in parent.extensions(tokens) if node in places), None)
        is_new = node is None
        node = node or index.add(parent, tokens)
        node.used = self._cache.clock()
        if is_new:
            pool.publish(node, self.pages[at])
            for shorter in node.shorter_siblings():
                node.keep_activations(shorter.activations)
                if shorter in places and shorter not in pool.ledger.pins:
                    pool.drop(shorter)

        if node.width == PAGE_SIZE and node.tokens == tokens:
            if not is_new:
                pool.give_back(self._namespace.tenant, [self.pages[at]])
                self.pages[at] = places[node]
            self._whole.append(node)
        elif is_new:
            self._tail = node
        self._pin()
        return node

    def _pin(self) -> None:
        tip = self._tail or (self._whole[-1] if self._whole else None)
        self._pool.move_pin(self._pinned, tip)
        self._pinned = tip
