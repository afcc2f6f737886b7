"""A running sequence's hold on device pages."""

from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import islice

from preheat.cache.device.page_pool import PagePool
from preheat.cache.device.pending_load import PendingLoad
from preheat.cache.device.state_pool import StatePool
from preheat.cache.index.checkpoints import pin, renew, single_label
from preheat.cache.index.lookup import LookupResult
from preheat.cache.index.tree import Match, Node
from preheat.cache.write_options import WriteOptions
from preheat.identity import Namespace
from preheat.kv_layout import PAGE_SIZE, pages_for
from preheat.utils.tokens import pack_tokens


class Lease:
    """
        pages:  [ shared, whole ][ shared, whole ][ tail ][ private ][ private ]

    Whole pages are never written again. The tail may be published while the sequence still appends to it:
    others read only the rows that its node names, and from a copy.

    A lease with a `promotion` computes nothing. It brings pages up from the lower tiers, and is then traded for
    one that finds them on the device.
    """

    def __init__(self, pool: PagePool, namespace: Namespace, match: Match, write_options: WriteOptions) -> None:
        """`match` is of pages on the device."""
        self.namespace = namespace
        self.matched = match.length
        self.lookup = LookupResult()
        self.activation = match.activation
        """If set, every token is cached, and this gives the next one's logits."""
        self.cached = match.length
        """How many tokens need no computing."""
        self.pages = array("I")
        self.state: bytes | None = None
        """A hybrid model's rolling buffers after the `cached` tokens, if there are any."""
        self.promotion: PendingLoad | None = None
        self.promoted: Counter[str] = Counter()
        """The tokens that the promotion has brought up, by tier."""
        self._purge_token = pool.books.purges.token(namespace.tenant)
        self.released = False
        self._pool = pool
        self._books = pool.books
        self._write_options = write_options
        self._whole: list[Node] = []
        self._states: list[Node] = []
        self._tail: Node | None = None
        self._cover: Node | None = None  # another prompt's longer page, which stands in for a tail
        self._guarded: Node | None = None
        self._prompt_end = (match.length, match.activation)

    @property
    def purged(self) -> bool:
        """After its tenant's purge it keeps its pages, but publishes and leaves nothing."""
        return not self._purge_token.is_current

    def take(self, match: Match, length: int) -> bool:
        """Hold the match, and room for `length` tokens in all. Called once, by the cache."""
        if self.activation is None:
            self.cached = min(match.length, length - 1)  # the last token must run, for its logits
        self._whole = match.nodes[: self.cached // PAGE_SIZE]
        places = self._pool.ledger.places
        self.pages = array("I", map(places.__getitem__, self._whole))
        self._guard()
        # Even if making room evicts this page, nothing can overwrite it before the copy.
        partial = places[match.nodes[len(self._whole)]] if self.cached % PAGE_SIZE else None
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

    def resume_from(self, state: Node) -> None:
        """Called by the cache, with a checkpoint on the shelf."""
        assert self._pool.shelf
        self.state, state.used = self._pool.shelf.buffers(state), self._books.clock()
        self._states.append(state)

    def keep_state(self, tokens: Sequence[int], length: int, read: Callable[[], bytes]) -> None:
        """Take a checkpoint of the state after `length` tokens, which are committed."""
        shelf, index = self._pool.shelf, self._books.index
        if not shelf or self.purged or self.promotion or not self.cached < length <= self._write_options.limit:
            return
        rows, pages = shelf.rows_of(read()), length // PAGE_SIZE
        with self._books.lock:
            if not self.purged:
                parent = self._whole[pages - 1] if pages else index.root(self.namespace)
                if shelf.put(node := index.add(parent, single_label(pack_tokens(tokens), length)), rows):
                    self._states.append(node)

    def grow(self, length: int) -> bool:
        """Have room for so many tokens. False if leases hold the whole pool."""
        missing = pages_for(length) - len(self.pages)
        if missing <= 0:
            return True
        with self._books.lock:
            pages = self._pool.allocate(self.namespace.tenant, missing)
        self.pages.extend(pages or ())
        return pages is not None

    def promote(self) -> bool:
        """Put the promotion's next pages on the device, if they have arrived. Returns whether it did."""
        if self.promotion is None or (arrived := self.promotion.take()) is None:
            return False
        read, rows = arrived
        if (shelf := self._pool.shelf) and (state := read.nodes[0]).is_state:
            with self._books.lock:
                if state.holders and not self.purged:
                    shelf.put(state, rows[0])
            return True
        first = len(self._whole)
        with self._pool.speeds.upload.measuring(sum(page.nbytes for page in rows)):
            self._pool.store.write_pages(self.pages[first : first + len(rows)], rows)
        with self._books.lock:
            for node in () if self.purged else read.nodes:
                self._publish(node.tokens).keep_activations(node.activations)
                self.promoted[read.tier.name] += min(node.width, self.promotion.length - node.depth * PAGE_SIZE)
        return True

    def commit(self, tokens: Sequence[int], length: int, activation: bytes | None = None) -> None:
        """Publish the first `length` tokens, which are computed. Pass a prompt's last activation with it.

        A page that turns out to be cached already is swapped for that one, so `pages` may change.
        """
        if activation is not None and length <= self._write_options.limit:
            self._prompt_end = (length, activation)
        length = min(length, self._write_options.limit)
        with self._books.lock:
            if self.purged or self.promotion:
                return
            for start in range(len(self._whole) * PAGE_SIZE, length, PAGE_SIZE):
                page = pack_tokens(tokens[start : min(start + PAGE_SIZE, length)])
                node = self._extend_tail(self._tail, page) if self._tail else self._publish(page)
                end, last = self._prompt_end
                if last is not None and start < end <= start + node.width:
                    node.keep_activations({end - start: last})

    def release(self, *, used: bool = True) -> None:
        """Its pages will go down the tiers. `used` means that its request has ended, and will not lease again."""
        pool, books = self._pool, self._books
        with books.lock:
            if self.released:
                raise RuntimeError("a lease was released twice")
            self.released = True
            if self.promotion:
                self.promotion.stop(self.promotion.state)
            path = [*self._whole, self._tail] if self._tail else self._whole
            pool.give_back(self.namespace.tenant, self.pages[len(path) :])
            pool.move_guard(self._guarded, None)
            if self.purged:
                for node in reversed(path):
                    if node not in pool.ledger.guarded:
                        pool.drop(node)
                return
            if not self.promotion:  # its last page may go on with another request's tokens
                books.claim(path, self._write_options)
            if used and not self.promotion:
                cover = [self._cover] if self._cover and self._cover in pool.ledger.places else []
                books.pin(self.namespace.tenant, path + cover, self._write_options)
            pool.unsaved.add(path)
            if pool.shelf and not self.promotion:
                self._release_states(pool.shelf, path, used=used)
            if used and path:
                books.record_use(path)
                for tier in pool.tiers:
                    tier.touch(path)
                pool.enforce_quota(self.namespace.tenant)

    def _release_states(self, shelf: StatePool, path: list[Node], *, used: bool) -> None:
        """The checkpoints follow the terms of their pages. A pin covers the one that its prefix resumes from."""
        states = [node for node in self._states if node in shelf.ledger.places]
        shelf.unsaved.update(dict.fromkeys(states))
        pages = [*path, *([self._cover] if self._cover else [])]
        for length, _ in self._write_options.pins if used else ():
            if pages_for(length) <= len(pages):
                tokens = b"".join(page.tokens for page in pages)
                for checkpoint in islice(shelf.along(self.namespace, tokens, Match(pages, length), anywhere=True), 1):
                    pin(self._books, checkpoint, pages[pages_for(length) - 1].pinned_until)
        renew(self._books, shelf.below, states, self._write_options.retention)

    def _extend_tail(self, tail: Node, tokens: bytes) -> Node:
        if tokens == tail.tokens:
            return tail
        assert tail.parent
        heir = self._books.index.add(tail.parent, tokens)  # first, so that it takes over any pin
        self._tail = None
        self._guard()
        self._pool.withdraw(tail)
        node = self._publish(tokens)
        node.keep_activations(tail.activations)
        self._books.index.prune(heir)
        return node

    def _publish(self, tokens: bytes) -> Node:
        pool, index, at = self._pool, self._books.index, len(self._whole)
        places = pool.ledger.places
        parent = self._whole[-1] if self._whole else index.root(self.namespace)
        node = next((node for node in parent.extensions(tokens) if node in places), None)
        is_new = node is None
        node = node or index.add(parent, tokens)
        node.used = self._books.clock()
        if is_new:
            pool.publish(node, self.pages[at])
            for shorter in node.shorter_siblings():
                node.keep_activations(shorter.activations)
                if shorter in places and shorter not in pool.ledger.guarded and shorter not in pool.unsaved:
                    pool.drop(shorter)

        if node.width == PAGE_SIZE and node.tokens == tokens:
            if not is_new:
                pool.give_back(self.namespace.tenant, [self.pages[at]])
                self.pages[at] = places[node]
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
