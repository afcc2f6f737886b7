"""A `Lease` gives a running sequence its page table, and publishes the sequence's KV as it is computed."""

from collections.abc import Collection, Sequence

from preheat.cache.device.page_hold import PageHold
from preheat.cache.device.page_pool import PagePool
from preheat.cache.device.resuming import ResumePoint
from preheat.cache.device.state_hold import StateHold, hold_state
from preheat.cache.device.state_offload import HeldCheckpoint, Turn
from preheat.cache.device.state_pool import StatePool
from preheat.cache.eviction.exchanges import Exchange
from preheat.cache.index.chain import PACKED_PAGE_BYTES
from preheat.cache.index.checkpoints import Checkpoint, pin_checkpoint, renew_checkpoint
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
        """The device had pages for this many tokens. A model with checkpoints may be able to use fewer."""
        self.lookup = lookup
        self.last_hidden_state = match.last_hidden_state
        """If it is set, every token is cached, and the next token's logits follow from it."""
        self.state: StateHold | None = None
        """A model with a state pool has the sequence's blocks here."""
        self.needed_positions: Collection[int] = ()
        """Later prompts are expected to branch at these positions. Set them before the release."""
        self.history_length: int | None = None
        """Checkpoints from here on are only for the conversation's next turn. Set it if the request has ended."""
        self._turn = Turn(resume_point.prompt_length)
        self._write_options = write_options
        self._committed = self.cached
        self._checkpoints: list[HeldCheckpoint] = []  # The sequence has resumed from these, or taken them.
        # The page in which the prompt ends gets this hidden state when it is published.
        self._prompt_end = match.length
        self._prompt_hidden_state = match.last_hidden_state

        if pool.state_pool:
            self.state = hold_state(
                pool.state_pool, namespace.tenant, resume_point.checkpoint, resume_point.prompt_length
            )
        try:
            self._reserve(match, resume_point.prompt_length)
        except BaseException:
            if self.state:
                self.state.release()
            raise
        if pool.state_pool and (source := resume_point.checkpoint):
            self._checkpoints.append(source)
            retention = write_options.retention
            is_kept_as_long = retention.widened(source.parts[0].retention) == retention
            if is_kept_as_long and resume_point.prompt_length <= write_options.max_cached_tokens:
                pool.state_pool.supersede_turn(source, resume_point.prompt_length)

    def take_checkpoint(
        self, tokens: Sequence[int], position: int, *, is_last: bool = False, is_expendable: bool = False
    ) -> None:
        """Takes a checkpoint after the first `position` tokens, which must be committed, if there is room for it.

        If it `is_last`, the sequence will compute no more, and its own blocks become the checkpoint's.
        """
        state_pool = self._pool.state_pool
        if not (state_pool and self.state and self.cached < position <= self._write_options.max_cached_tokens):
            return
        packed = pack_tokens(tokens)
        with self._context.lock:
            if self.is_purged:
                return
            pages = Match(self._whole_pages, position)
            previous = next(state_pool.along(self.namespace, packed, pages, in_any_tier=False), None)
            if previous and previous.position == position:
                self._checkpoints.append(state_pool.table.locations[previous.parts[0]])
                return
        saved_tokens = position - (previous.position if previous else 0)
        blocks = self.state.blocks_for_checkpoint(position, saved_tokens, is_last=is_last)
        if blocks is None:
            return
        labels = state_pool.kind.new_labels(packed, position)
        index = self._context.index
        with self._context.lock:
            if self.is_purged:
                state_pool.blocks.release(self.namespace.tenant, blocks)
                return
            whole_pages = position // PAGE_SIZE
            parent = self._whole_pages[whole_pages - 1] if whole_pages else index.root(self.namespace)
            parts = [index.add(parent, label) for label in labels]
            checkpoint = HeldCheckpoint(position, parts, blocks, saved_tokens, is_new=True)
            state_pool.add(checkpoint)
            state_pool.set_expendable(parts, is_expendable)
            self._checkpoints.append(checkpoint)

    def release(self, *, used: bool = True, exchange: Exchange | None = None) -> None:
        if self.state and not self.released:
            self.state.release()
        super().release(used=used, exchange=exchange)

    def commit(self, tokens: Sequence[int], length: int, last_hidden_state: bytes | None = None) -> None:
        """Publishes the first `length` tokens, whose KV is computed. At a prompt's end, pass its last hidden state.

        A page that turns out to be cached already is swapped for the cached one, so `pages` may change.
        """
        if last_hidden_state is not None and length <= self._write_options.max_cached_tokens:
            self._prompt_end = length
            self._prompt_hidden_state = last_hidden_state
        length = min(length, self._write_options.max_cached_tokens)
        self._committed = length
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
        if pool.state_pool:
            self._hand_over_checkpoints(pool.state_pool, path, used=used)

    def _hand_over_checkpoints(self, state_pool: StatePool, path: list[Node], *, used: bool) -> None:
        """Renews the request's checkpoints, ranks all those of its prompt, and queues the ones worth offloading."""
        retention = self._write_options.retention
        held = [checkpoint for checkpoint in self._checkpoints if state_pool.holds(checkpoint)]
        for checkpoint in held:
            if checkpoint.is_new and self.history_length is not None and checkpoint.position >= self.history_length:
                checkpoint.turn = self._turn
            checkpoint.is_new = False
        renew_checkpoint(self._context, self._pool.tiers, [part for each in held for part in each.parts], retention)

        if self._covering_page:
            path = [*path, self._covering_page]
        has_pins = used and self._write_options.pins
        is_ranked = self.needed_positions and not state_pool.kind.is_small
        if path and (has_pins or is_ranked):
            tokens = b"".join(page.tokens for page in path)
            match = Match(path, min(path[-1].token_end, self._committed))
            checkpoints = list(state_pool.along(self.namespace, tokens, match, in_any_tier=True))
            if has_pins:
                self._pin_checkpoints(checkpoints, path)
            if is_ranked:
                state_pool.rank(checkpoints, self.needed_positions, retention)
        for checkpoint in held:
            state_pool.queue_for_offload(checkpoint)

    def _pin_checkpoints(self, deepest_first: list[Checkpoint], path: list[Node]) -> None:
        """Extends each of the request's pins to the checkpoint from which its prefix would resume."""
        for pin in self._write_options.pins:
            pinned_pages = pages_for(pin.length)
            deepest = next((checkpoint for checkpoint in deepest_first if checkpoint.position <= pin.length), None)
            if deepest and pinned_pages <= len(path):
                pin_checkpoint(self._context, deepest, path[pinned_pages - 1].pinned_until)
