"""A `Lease` gives a running sequence its page table, and publishes the sequence's KV as it is computed."""

from collections.abc import Callable, Sequence

from preheat.cache.device.page_hold import PageHold
from preheat.cache.device.page_pool import PagePool
from preheat.cache.device.resuming import ResumePoint
from preheat.cache.device.state_pool import StatePool
from preheat.cache.index.chain import PACKED_PAGE_BYTES
from preheat.cache.index.checkpoints import pin_checkpoint, renew_checkpoint
from preheat.cache.index.labels import SmallCheckpointLabel
from preheat.cache.index.lookup import LookupResult
from preheat.cache.index.tree import Match, Node
from preheat.cache.write_options import WriteOptions
from preheat.identity import Namespace
from preheat.kv_layout import PAGE_SIZE, pages_for
from preheat.utils.tokens import pack_tokens


class Lease(PageHold):
    """A lease holds the longest usable prefix and room for the rest, which its sequence computes and commits."""

    def __init__(
        self,
        pool: PagePool,
        namespace: Namespace,
        resume_point: ResumePoint,
        write_options: WriteOptions,
        lookup: LookupResult,
    ) -> None:
        """Takes the pages, or raises `PoolFull`. The caller holds the cache's lock."""
        match = resume_point.match
        super().__init__(pool, namespace, match.tokens_to_skip(resume_point.prompt_length))
        self.matched = resume_point.tokens_on_device
        """The device had pages for this many tokens. A hybrid model may be able to use fewer."""
        self.lookup = lookup
        self.last_hidden_state = match.last_hidden_state
        """If it is set, every token is cached, and the next token's logits follow from it."""
        self.state: bytes | None = None
        """This is a hybrid model's recurrent state after the `cached` tokens, or None if there are none."""
        self._write_options = write_options
        self._checkpoints: list[Node] = []
        # The page in which the prompt ends gets this hidden state when it is published.
        self._prompt_end = match.length
        self._prompt_hidden_state = match.last_hidden_state

        self._reserve(match, resume_point.prompt_length)
        if checkpoint := resume_point.checkpoint:
            assert pool.state_pool
            self.state = pool.state_pool.read(checkpoint)
            checkpoint.last_used = self._context.clock()
            self._checkpoints.append(checkpoint)

    def take_checkpoint(self, tokens: Sequence[int], length: int, read: Callable[[], bytes]) -> None:
        """Takes a checkpoint after the first `length` tokens, which must be committed.

        `read` fetches the recurrent state from the device. It is called without the lock, and only if need be.
        """
        state_pool = self._pool.state_pool
        if not state_pool or self.is_purged or not self.cached < length <= self._write_options.max_cached_tokens:
            return
        rows = state_pool.rows_of(read())
        whole_pages = length // PAGE_SIZE
        index = self._context.index
        with self._context.lock:
            if self.is_purged:
                return
            parent = self._whole_pages[whole_pages - 1] if whole_pages else index.root(self.namespace)
            checkpoint = index.add(parent, SmallCheckpointLabel.for_position(pack_tokens(tokens), length).pack())
            if state_pool.put(checkpoint, rows):
                self._checkpoints.append(checkpoint)

    def commit(self, tokens: Sequence[int], length: int, last_hidden_state: bytes | None = None) -> None:
        """Publishes the first `length` tokens, whose KV is computed. At a prompt's end, pass its last hidden state.

        A page that turns out to be cached already is swapped for the cached one, so `pages` may change.
        """
        if last_hidden_state is not None and length <= self._write_options.max_cached_tokens:
            self._prompt_end = length
            self._prompt_hidden_state = last_hidden_state
        length = min(length, self._write_options.max_cached_tokens)
        first_page = len(self._whole_pages)
        packed = pack_tokens(tokens[first_page * PAGE_SIZE : length])
        with self._context.lock:
            if self.is_purged or not packed:
                return
            nodes = self._extend_tail(self._tail, packed) if self._tail else self._publish(packed)
            if self._prompt_hidden_state is not None and nodes[0].token_start < self._prompt_end <= nodes[-1].token_end:
                node = nodes[pages_for(self._prompt_end) - 1 - first_page]
                node.add_last_hidden_states({self._prompt_end - node.token_start: self._prompt_hidden_state})

    def _extend_tail(self, tail: Node, tokens: bytes) -> list[Node]:
        """Publishes the tail's page again with more tokens, and any pages after it.

        A node's tokens never change, so the tail's node is replaced.
        """
        if tokens == tail.tokens:
            return [tail]
        assert tail.parent
        # The longer node must be in the index before the tail leaves it, to take over any pin.
        successor = self._context.index.add(tail.parent, tokens[:PACKED_PAGE_BYTES])
        self._tail = None
        self._protect_published()
        self._pool.withdraw(tail)
        nodes = self._publish(tokens)
        nodes[0].add_last_hidden_states(tail.last_hidden_states)
        self._context.index.prune(successor)  # It is unused if another prompt's page covers these tokens.
        return nodes

    def _hand_over(self, path: list[Node], *, used: bool) -> None:
        """Applies the request's retention and pins to its pages and checkpoints, and queues both for offloading."""
        pool = self._pool
        self._context.apply_retention(path, self._write_options)
        if used:
            pinnable = path
            if self._covering_page and self._covering_page in pool.table.locations:
                pinnable = [*path, self._covering_page]
            self._context.apply_pins(self.namespace.tenant, pinnable, self._write_options)
        pool.offload.add(path)
        if state_pool := pool.state_pool:
            checkpoints = [node for node in self._checkpoints if node in state_pool.table.locations]
            state_pool.queue_for_offload(checkpoints)
            if used and self._write_options.pins:
                self._pin_checkpoints(state_pool, path)
            renew_checkpoint(self._context, pool.tiers, checkpoints, self._write_options.retention)

    def _pin_checkpoints(self, state_pool: StatePool, path: list[Node]) -> None:
        """Extends each of the request's pins to the checkpoint from which its prefix would resume."""
        if self._covering_page:
            path = [*path, self._covering_page]
        tokens = b"".join(page.tokens for page in path)
        for pin in self._write_options.pins:
            pinned_pages = pages_for(pin.length)
            if pinned_pages > len(path):
                continue
            checkpoints = state_pool.along(self.namespace, tokens, Match(path, pin.length), in_any_tier=True)
            if deepest := next(checkpoints, None):
                pin_checkpoint(self._context, deepest, path[pinned_pages - 1].pinned_until)
