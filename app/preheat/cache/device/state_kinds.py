"""A `StateKind` says how state that exists only at checkpoints lies in the device's blocks, and in the lower tiers.

    recurrent state   one block, which every step overwrites, so a checkpoint is a copy of it
    sliding window    a block is a page, to which steps only append, so a checkpoint shares the sequence's pages

Only the thread that owns the device may call the methods that move bytes, and it holds no lock meanwhile.
"""

import secrets
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import numpy as np

from preheat.cache.device.stores import PageStore, StateStore
from preheat.cache.index.checkpoints import PART_BYTES
from preheat.cache.index.labels import DIGEST_BYTES, PartLabel, SmallCheckpointLabel
from preheat.kv_layout import CONVOLUTION, PAGE_SIZE, Chunks, RowLayout, Rows, pages_for
from preheat.utils.units import MIB

PendingPart = Callable[[], Rows]
"""Any thread may call it, once. It waits for a part of a checkpoint, and returns that as the page that tiers keep."""

PARTS_AHEAD = 2
"""At most this many parts are being copied off the device at once."""
_CHECKPOINT_SHARE = 4  # Running sequences leave one in this many recurrent states to checkpoints.
_MIN_CHUNK_TOKENS = 128  # A sequence's own window pages have room for this much prefill, or for a window if less.
_CHUNK_BYTES = 512 * MIB  # A chunk's window pages may take this much, or three quarters of a window if that is more.


class StateKind(ABC):
    """A checkpoint of any kind is a list of blocks on the device, and one or more labelled parts below it."""

    blocks: range
    """These are the numbers of the blocks that may be handed out."""
    block_bytes: int
    max_running_blocks: int
    """Running sequences may hold this many blocks together."""
    request_blocks: int
    """A new request needs about this many blocks to get through its prompt."""
    part_bytes: int
    """Every part of a checkpoint but the last has this many bytes."""
    can_rewind = False
    """If set, a checkpoint can be taken at any position in the last step, and not only at that step's end."""
    name: str
    """This says what the blocks are, in the plural."""
    is_small = False
    """A small checkpoint costs about as much as a page, so that it is not worth choosing between them."""

    @abstractmethod
    def blocks_at(self, position: int) -> int:
        """Returns how many blocks the checkpoint after so many tokens has."""

    @abstractmethod
    def stored_bytes(self, position: int) -> int:
        """Returns the size of the checkpoint after so many tokens, in a lower tier."""

    def new_labels(self, tokens: bytes, position: int) -> list[bytes]:
        """Returns the labels of a new checkpoint's parts.

        Its bytes are never all on the host at once, so a random number stands in for their hash.
        """
        save_id = secrets.token_bytes(DIGEST_BYTES)
        labels = PartLabel.for_all_parts(tokens, position, save_id, self.stored_bytes(position), self.part_bytes)
        return [label.pack() for label in labels]

    def layout_of(self, label: bytes) -> RowLayout:
        return PartLabel.unpack(label).layout

    @abstractmethod
    def read_part(self, blocks: Sequence[int], label: bytes) -> PendingPart:
        """Captures one part of the checkpoint in these blocks."""

    @abstractmethod
    def write_part(self, blocks: Sequence[int], label: bytes, page: Rows) -> None:
        """Uploads what `read_part` gave, on this device or on any other."""

    @abstractmethod
    def warm_up(self) -> None:
        """Moves state in each way once, so that the device compiles and allocates what that takes. It needs no pool."""

    def _move_largest_part(self, position: int) -> None:
        blocks = self.blocks[: self.blocks_at(position)]
        label = self.new_labels(b"", position)[0]
        for collect in [self.read_part(blocks, label) for _ in range(PARTS_AHEAD)]:
            self.write_part(blocks, label, collect())


class RecurrentStates(StateKind):
    """A checkpoint's bytes are those of one state of the store."""

    name = "recurrent states"
    request_blocks = 3  # One runs, and the others are for the checkpoints before and after the generation prompt.
    MIN_BLOCKS = 2
    """One is for a sequence, and the other for the checkpoint from which it resumes."""

    def __init__(self, store: StateStore, state_bytes: int) -> None:
        self.store = store
        self.blocks = range(store.states)
        self.block_bytes = state_bytes
        self.max_running_blocks = store.states - max(store.states // _CHECKPOINT_SHARE, 1)
        self.part_bytes = PART_BYTES

    def blocks_at(self, position: int) -> int:
        return 1

    def stored_bytes(self, position: int) -> int:
        return self.block_bytes

    def read_part(self, blocks: Sequence[int], label: bytes) -> PendingPart:
        part = PartLabel.unpack(label)
        collect = self.store.read_state(blocks[0], part.start, part.start + part.size)
        return lambda: part.as_page(Chunks([collect()]))

    def write_part(self, blocks: Sequence[int], label: bytes, page: Rows) -> None:
        part = PartLabel.unpack(label)
        self.store.write_state(blocks[0], part.start, part.content_of(page))

    def warm_up(self) -> None:
        self.store.zero_state(0)
        self.store.copy_state(0, 1)
        self._move_largest_part(PAGE_SIZE)


class ConvolutionStates(RecurrentStates):
    """A checkpoint of nothing but rolling buffers is one page. In its snapshot, a layer's `k_data` is its buffer."""

    is_small = True

    def __init__(self, store: StateStore, state_bytes: int, layers: int) -> None:
        super().__init__(store, state_bytes)
        self._layers = layers
        self._layout = RowLayout(CONVOLUTION, ((state_bytes // layers // PAGE_SIZE, 0),) * layers)

    def new_labels(self, tokens: bytes, position: int) -> list[bytes]:
        return [SmallCheckpointLabel.for_position(tokens, position).pack()]

    def layout_of(self, label: bytes) -> RowLayout:
        return self._layout

    def read_part(self, blocks: Sequence[int], label: bytes) -> PendingPart:
        collect = self.store.read_state(blocks[0], 0, self.block_bytes)
        return lambda: np.concatenate(collect().reshape(self._layers, PAGE_SIZE, -1), axis=1)

    def write_part(self, blocks: Sequence[int], label: bytes, page: Rows) -> None:
        by_layer = page.reshape(PAGE_SIZE, self._layers, -1).swapaxes(0, 1)
        self.store.write_state(blocks[0], 0, np.ascontiguousarray(by_layer).reshape(-1))


class SlidingWindows(StateKind):
    """A checkpoint's bytes are the rows from the start of its window's first page on. A part has whole pages."""

    name = "pages of sliding windows"
    can_rewind = True

    def __init__(self, store: PageStore, page_bytes: int, layout: RowLayout, window: int) -> None:
        self.store = store
        self.blocks = range(1, store.pages)  # The first page stands in for those behind a window.
        self.block_bytes = page_bytes
        self.max_running_blocks = len(self.blocks)
        self.working_pages = self.min_blocks(window) - 1
        """With this many pages, a sequence of any length can go on."""
        self.request_blocks = self.working_pages
        self.max_chunk_tokens = max(window * 3 // 4, _CHUNK_BYTES // page_bytes * PAGE_SIZE)
        """A sequence has pages for at most this many tokens that it has not computed."""
        self._window = window
        self._token_bytes = layout.token_bytes
        self._stored_page_bytes = PAGE_SIZE * layout.token_bytes
        part_pages = min(max(PART_BYTES // self._stored_page_bytes, 1), layout.run_pages)
        self.part_bytes = part_pages * self._stored_page_bytes

    @staticmethod
    def min_blocks(window: int) -> int:
        """Counts the pages for one window and a chunk, which may start inside a page, and for one that is copied."""
        return pages_for(window + min(window, _MIN_CHUNK_TOKENS)) + 2

    def first_page(self, position: int) -> int:
        """Returns the place in a page table of the first page that the token at this position sees."""
        return max(position + 1 - self._window, 0) // PAGE_SIZE

    def blocks_at(self, position: int) -> int:
        return pages_for(position) - self.first_page(position)

    def stored_bytes(self, position: int) -> int:
        return (position - self.first_page(position) * PAGE_SIZE) * self._token_bytes

    def read_part(self, blocks: Sequence[int], label: bytes) -> PendingPart:
        part = PartLabel.unpack(label)
        tokens = part.size // self._token_bytes
        widths = [min(tokens - start, PAGE_SIZE) for start in range(0, tokens, PAGE_SIZE)]
        collect = self.store.read_pages(self._pages_of(part, blocks), widths)
        return lambda: part.as_page(Chunks([rows.reshape(-1) for rows in collect()]))

    def write_part(self, blocks: Sequence[int], label: bytes, page: Rows) -> None:
        part = PartLabel.unpack(label)
        rows = part.content_of(page).reshape(-1, self._token_bytes)
        self.store.write_pages(self._pages_of(part, blocks), np.split(rows, range(PAGE_SIZE, len(rows), PAGE_SIZE)))

    def warm_up(self) -> None:
        self.store.copy_page(*self.blocks[:2])
        self._move_largest_part(self._window)

    def _pages_of(self, part: PartLabel, blocks: Sequence[int]) -> Sequence[int]:
        first = part.start // self._stored_page_bytes
        return blocks[first : first + pages_for(part.size // self._token_bytes)]
