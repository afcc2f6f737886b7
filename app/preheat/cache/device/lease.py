"""A running sequence's hold on device pages."""

from collections.abc import Callable, Sequence
from itertools import islice

from preheat.cache.device.page_hold import PageHold
from preheat.cache.device.page_pool import PagePool
from preheat.cache.device.state_pool import StatePool
from preheat.cache.index.checkpoints import pin, renew, single_label
from preheat.cache.index.lookup import LookupResult
from preheat.cache.index.tree import Match, Node
from preheat.cache.write_options import WriteOptions
from preheat.identity import Namespace
from preheat.kv_layout import PAGE_SIZE, pages_for
from preheat.utils.tokens import pack_tokens


class Lease(PageHold):
    """It holds the longest usable prefix and room for the rest, which its sequence computes and commits."""

    def __init__(
        self,
        pool: PagePool,
        namespace: Namespace,
        match: Match,
        length: int,
        write_options: WriteOptions,
        lookup: LookupResult,
        matched: int,
    ) -> None:
        """`match` is the part of the prompt's `length` tokens that the model can go on from."""
        super().__init__(pool, namespace, match.tokens_to_skip(length))
        self.matched = matched
        """The device had pages for this many tokens. A hybrid model may be able to use fewer."""
        self.lookup = lookup
        self.last_hidden_state = match.last_hidden_state
        """If set, every token is cached, and this gives the next one's logits."""
        self.state: bytes | None = None
        """A hybrid model's rolling buffers after the `cached` tokens, if there are any."""
        self._write_options = write_options
        self._states: list[Node] = []
        self._prompt_end = (match.length, match.last_hidden_state)

    def resume_from(self, state: Node) -> None:
        """Called by the cache, with a checkpoint on the shelf."""
        assert self._pool.state_pool
        self.state, state.used = self._pool.state_pool.buffers(state), self._context.clock()
        self._states.append(state)

    def keep_state(self, tokens: Sequence[int], length: int, read: Callable[[], bytes]) -> None:
        """Take a checkpoint of the state after `length` tokens, which are committed."""
        state_pool, index = self._pool.state_pool, self._context.index
        if not state_pool or self.purged or not self.cached < length <= self._write_options.max_cached_tokens:
            return
        rows, pages = state_pool.rows_of(read()), length // PAGE_SIZE
        with self._context.lock:
            if not self.purged:
                parent = self._whole[pages - 1] if pages else index.root(self.namespace)
                if state_pool.put(node := index.add(parent, single_label(pack_tokens(tokens), length)), rows):
                    self._states.append(node)

    def commit(self, tokens: Sequence[int], length: int, last_hidden_state: bytes | None = None) -> None:
        """Publish the first `length` tokens, which are computed. Pass a prompt's last activation with it.

        A page that turns out to be cached already is swapped for that one, so `pages` may change.
        """
        if last_hidden_state is not None and length <= self._write_options.max_cached_tokens:
            self._prompt_end = (length, last_hidden_state)
        length = min(length, self._write_options.max_cached_tokens)
        with self._context.lock:
            if self.purged:
                return
            for start in range(len(self._whole) * PAGE_SIZE, length, PAGE_SIZE):
                page = pack_tokens(tokens[start : min(start + PAGE_SIZE, length)])
                node = self._extend_tail(self._tail, page) if self._tail else self._publish(page)
                end, last = self._prompt_end
                if last is not None and start < end <= start + node.width:
                    node.keep_activations({end - start: last})

    def _hand_over(self, path: list[Node], *, used: bool) -> None:
        pool, context = self._pool, self._context
        context.claim(path, self._write_options)
        if used:
            cover = [self._cover] if self._cover and self._cover in pool.table.locations else []
            context.pin(self.namespace.tenant, path + cover, self._write_options)
        pool.offload.add(path)
        if pool.state_pool:
            self._release_states(pool.state_pool, path, used=used)

    def _release_states(self, state_pool: StatePool, path: list[Node], *, used: bool) -> None:
        """The checkpoints follow the terms of their pages. A pin covers the one that its prefix resumes from."""
        states = [node for node in self._states if node in state_pool.table.locations]
        state_pool.offload.update(dict.fromkeys(states))
        pages = [*path, *([self._cover] if self._cover else [])]
        for length, _ in self._write_options.pins if used else ():
            if pages_for(length) <= len(pages):
                tokens = b"".join(page.tokens for page in pages)
                for checkpoint in islice(
                    state_pool.along(self.namespace, tokens, Match(pages, length), anywhere=True), 1
                ):
                    pin(self._context, checkpoint, pages[pages_for(length) - 1].pinned_until)
        renew(self._context, state_pool.below, states, self._write_options.retention)

    def _extend_tail(self, tail: Node, tokens: bytes) -> Node:
        if tokens == tail.tokens:
            return tail
        assert tail.parent
        heir = self._context.index.add(tail.parent, tokens)  # first, so that it takes over any pin
        self._tail = None
        self._guard()
        self._pool.withdraw(tail)
        node = self._publish(tokens)
        node.keep_activations(tail.activations)
        self._context.index.prune(heir)
        return node
