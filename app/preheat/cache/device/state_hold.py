"""A `StateHold` keeps the blocks of one running sequence: its recurrent state, or the pages of its sliding window."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence

from preheat.cache.device.page_hold import PoolFull
from preheat.cache.device.state_kinds import RecurrentStates, SlidingWindows
from preheat.cache.device.state_offload import HeldCheckpoint
from preheat.cache.device.state_pool import StatePool
from preheat.kv_layout import NULL_PAGE, PAGE_SIZE, pages_for


class StateHold(ABC):
    """Only the thread that owns the device uses a hold. Its methods take the cache's lock where they need it."""

    state_index = 0
    """The store keeps the sequence's recurrent state under this index."""
    window_table: Sequence[int] = ()
    """This is the sequence's page table in the store of the sliding layers."""

    def __init__(self, pool: StatePool, tenant: str) -> None:
        self._pool = pool
        self._tenant = tenant
        self._lock = pool.context.lock

    @abstractmethod
    def restore(self) -> None:
        """Fills the blocks from the checkpoint, if there is one. Call it once, before the device writes any block."""

    def grow(self, computed: int, length: int) -> bool:
        """Makes sure that a sequence of `length` tokens can go on. Returns False if others hold too much."""
        return True

    def reach(self, computed: int, end: int) -> int:
        """Makes room for a chunk that ends at `end`, if that costs little. Returns how far the chunk may go."""
        return end

    @abstractmethod
    def blocks_for_checkpoint(self, position: int, saved_tokens: int, *, is_last: bool) -> list[int] | None:
        """Returns blocks that have the state at `position`, each with a new reference, or None if there is no room.

        If it `is_last`, the sequence will compute no more.
        """

    @abstractmethod
    def release(self) -> None: ...


class RecurrentHold(StateHold):
    """A recurrent state can become a checkpoint only at the position that the last submitted step brings it to."""

    def __init__(self, pool: StatePool, kind: RecurrentStates, tenant: str, source: HeldCheckpoint | None) -> None:
        super().__init__(pool, tenant)
        blocks = pool.allocate(tenant, 1, may_wait=True)
        if blocks is None:
            raise PoolFull
        [self.state_index] = blocks
        self._store = kind.store
        self._source = source

    def restore(self) -> None:
        if self._source:
            self._store.copy_state(self._source.blocks[0], self.state_index)
        else:
            self._store.zero_state(self.state_index)

    def blocks_for_checkpoint(self, position: int, saved_tokens: int, *, is_last: bool) -> list[int] | None:
        with self._lock:
            if is_last:
                self._pool.blocks.retain([self.state_index])
                return [self.state_index]
            blocks = self._pool.allocate_for_checkpoint(self._tenant, saved_tokens)
        if blocks:
            try:
                self._store.copy_state(self.state_index, blocks[0])
            except BaseException:
                with self._lock:
                    self._pool.blocks.release(self._tenant, blocks)
                raise
        return blocks

    def release(self) -> None:
        with self._lock:
            self._pool.blocks.stop_using(self._tenant, [self.state_index])


class WindowHold(StateHold):
    """A window can become a checkpoint at any position since the last `grow`, so that it never cuts a chunk short.

        window_table:  [ null ][ null ][ shared, whole ][ shared, whole ][ being filled ][ room for the next chunk ]

    A checkpoint may share the page that is being filled, since it needs only the rows that are there already. A
    sequence that resumes from it copies that page (copy-on-write).
    """

    window_table: "array[int]"

    def __init__(
        self, pool: StatePool, kind: SlidingWindows, tenant: str, source: HeldCheckpoint | None, length: int
    ) -> None:
        super().__init__(pool, tenant)
        self._kind = kind
        position = source.position if source else 0
        self._first = kind.first_page(position)  # The hold has the table's pages from this one on.
        whole_pages = source.blocks[: position // PAGE_SIZE - self._first] if source else []
        self._partial_page = source.blocks[-1] if source and position % PAGE_SIZE else None
        self._partial_place = position // PAGE_SIZE
        self.window_table = array("I", [NULL_PAGE]) * self._first + array("I", whole_pages)
        pool.blocks.retain(whole_pages)
        pool.blocks.start_using(tenant, whole_pages)
        if not self._add_working_pages(length, may_wait=True):
            self.release()
            raise PoolFull

    def restore(self) -> None:
        if self._partial_page is not None:
            self._kind.store.copy_page(self._partial_page, self.window_table[self._partial_place])

    def grow(self, computed: int, length: int) -> bool:
        """Lets go of the pages behind the window, and gets new ones at once, before another sequence can take them."""
        first = self._kind.first_page(computed)
        if first == self._first and length <= len(self.window_table) * PAGE_SIZE:
            return True
        with self._lock:
            self._pool.blocks.stop_using(self._tenant, self.window_table[self._first : first])
            self.window_table[self._first : first] = array("I", [NULL_PAGE]) * (first - self._first)
            self._first = first
            return self._add_working_pages(length, may_wait=False)

    def reach(self, computed: int, end: int) -> int:
        end = min(end, computed + self._kind.max_chunk_tokens)
        missing = pages_for(end) - len(self.window_table)
        if missing > 0:
            with self._lock:
                self.window_table.extend(self._pool.allocate_spare(self._tenant, missing))
        return min(end, len(self.window_table) * PAGE_SIZE)

    def blocks_for_checkpoint(self, position: int, saved_tokens: int, *, is_last: bool) -> list[int] | None:
        first = self._kind.first_page(position)
        assert first >= self._first, "the window has slid past this position"
        blocks = self.window_table[first : pages_for(position)].tolist()
        with self._lock:
            self._pool.blocks.retain(blocks)
        return blocks

    def release(self) -> None:
        with self._lock:
            self._pool.blocks.stop_using(self._tenant, self.window_table[self._first :])

    def _add_working_pages(self, length: int, *, may_wait: bool) -> bool:
        """Extends the table to `length` tokens, or as far as a sequence needs to go on if that is less."""
        missing = min(pages_for(length), self._first + self._kind.working_pages) - len(self.window_table)
        pages = self._pool.allocate(self._tenant, max(missing, 0), may_wait=may_wait)
        self.window_table.extend(pages or ())
        return pages is not None


def hold_state(pool: StatePool, tenant: str, source: HeldCheckpoint | None, length: int) -> StateHold:
    """Takes the blocks for a prompt of `length` tokens that resumes from `source`, or raises `PoolFull`.

    The caller holds the cache's lock.
    """
    if source:
        pool.context.mark_used(source.parts)
        pool.set_expendable(source.parts, False)
        pool.table.protect(source.parts[0])
    try:
        if isinstance(pool.kind, SlidingWindows):
            return WindowHold(pool, pool.kind, tenant, source, length)
        assert isinstance(pool.kind, RecurrentStates)
        return RecurrentHold(pool, pool.kind, tenant, source)
    finally:
        if source:
            pool.table.unprotect(source.parts[0])
