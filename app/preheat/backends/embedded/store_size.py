"""Splits a model's device cache between its pages and the state that it keeps only at checkpoints."""

from typing import NamedTuple

from preheat.cache import RecurrentStates, SlidingWindows
from preheat.devices.base import AnyStore
from preheat.devices.uniform import UnsupportedSpec
from preheat.errors import StartupError
from preheat.kv_layout import PAGE_SIZE
from preheat.kv_spec import CacheSpec, ConvolutionSpec
from preheat.utils.units import format_size

_MIN_PAGES = 2
# The split suits conversations of this many tokens, each with a running state and two checkpoints.
_TYPICAL_TOKENS = 8192
_TYPICAL_STATES = 3
_MIN_STATE_SHARE = 1 / 8
# These leave the pages room for a long prompt. The windows' share is the larger, since it holds chunks of prefill too.
_MAX_RECURRENT_SHARE = 0.4
_MAX_WINDOW_SHARE = 0.6
_MAX_CONVOLUTION_SHARE = 1 / 4
_MAX_STATES = 8192


class StoreSize(NamedTuple):
    """A store has so many pages, recurrent states, and pages in its `windows`."""

    pages: int
    states: int = 0
    window_pages: int = 0

    @classmethod
    def of(cls, store: AnyStore) -> "StoreSize":
        return cls(store.pages, store.states, store.windows.pages if store.windows else 0)

    def at_least(self, other: "StoreSize") -> "StoreSize":
        return StoreSize(*map(max, self, other))

    def shrunk(self) -> "StoreSize":
        """Returns two thirds of each number."""
        return StoreSize(*(count * 2 // 3 for count in self))

    def state_bytes(self, spec: CacheSpec, element_bytes: int) -> int:
        """Returns the bytes of all but the pages, on a device where an element of KV takes `element_bytes`."""
        window_page_bytes = spec.windows.page_bytes(element_bytes) if spec.windows else 0
        return self.states * spec.state_bytes + self.window_pages * window_page_bytes


def has_only_convolutions(spec: CacheSpec) -> bool:
    """Says whether a model's recurrent state is nothing but rolling buffers, which are tiny beside its pages."""
    return all(isinstance(layer, ConvolutionSpec) for layer in spec.state_layers.values())


def smallest_store(spec: CacheSpec) -> StoreSize:
    """Returns the size below which a model cannot run."""
    if spec.windows and spec.state_layers:
        raise UnsupportedSpec("it has both recurrent layers and layers that keep only their window")
    if spec.windows and spec.windows.window:
        return StoreSize(_MIN_PAGES, 0, SlidingWindows.min_blocks(spec.windows.window) + 1)  # One is the null page.
    return StoreSize(_MIN_PAGES, RecurrentStates.MIN_BLOCKS if spec.state_layers else 0)


def split_budget(spec: CacheSpec, budget: int, element_bytes: int, max_sequences: int) -> StoreSize:
    """Returns the store that takes at most `budget` bytes, or raises `StartupError` if none is so small."""
    page_bytes = spec.page_bytes(element_bytes)
    smallest = smallest_store(spec)
    min_state_bytes = smallest.state_bytes(spec, element_bytes)
    if budget < smallest.pages * page_bytes + min_state_bytes:
        needs = f"each {PAGE_SIZE} tokens take {format_size(page_bytes)}"
        if min_state_bytes:
            what = "the sliding window takes" if spec.windows else f"{smallest.states} recurrent states take"
            needs = f"{what} {format_size(min_state_bytes)}, and {needs}"
        raise StartupError(f"A device cache of {format_size(budget)} is too small: {needs}. Raise --device-cache.")

    def bytes_for(sequence_bytes: int, max_share: float) -> int:
        """Returns the budget of a kind of state, of which one sequence has `sequence_bytes`."""
        typical_bytes = _TYPICAL_STATES * sequence_bytes
        share = typical_bytes / (typical_bytes + _TYPICAL_TOKENS // PAGE_SIZE * page_bytes)
        return min(int(budget * min(max(share, _MIN_STATE_SHARE), max_share)), budget - _MIN_PAGES * page_bytes)

    size = smallest
    if spec.windows and spec.windows.window:
        window_page_bytes = spec.windows.page_bytes(element_bytes)
        window_bytes = spec.windows.window * window_page_bytes // PAGE_SIZE
        size = StoreSize(0, 0, bytes_for(window_bytes, _MAX_WINDOW_SHARE) // window_page_bytes)
    elif spec.state_layers:
        states = bytes_for(spec.state_bytes, _MAX_RECURRENT_SHARE) // spec.state_bytes
        if has_only_convolutions(spec):
            # Each message has a checkpoint, and running sequences must not take their room.
            states = min(states + max_sequences, bytes_for(budget, _MAX_CONVOLUTION_SHARE) // spec.state_bytes)
        size = StoreSize(0, min(states, _MAX_STATES))
    size = size.at_least(smallest)
    return size._replace(pages=(budget - size.state_bytes(spec, element_bytes)) // page_bytes)
