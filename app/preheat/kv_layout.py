"""Describes model state as the lower tiers see it: opaque bytes, with a row for each token."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise

import numpy as np
from numpy.typing import NDArray

from preheat.utils.units import MIB

PAGE_SIZE = 16
"""A page holds the KV of this many tokens."""
NULL_PAGE = 0
"""No sequence owns this page of a store's `windows`. It has finite numbers, so a kernel may read it and mask them."""

# State of these dtypes is cut into rows only to fit the snapshot format. Its rows do not stand for tokens.
OPAQUE = "opaque"
"""This is the dtype of a part of an engine's own checkpoint, of a span of vLLM's, or of a whole llama.cpp slot."""
CONVOLUTION = "convolution-f32"
"""This is the dtype of the rolling buffers of the embedded engine's convolution layers."""
CROSS_ATTENTION = "cross-attention"
"""This is the dtype of the KV of an encoder's whole output."""

Rows = NDArray[np.uint8]
"""Rows have the shape [tokens, token_bytes]. A row holds each layer's key and then its value, in the layers' order."""

_RUN_BYTES = 32 * MIB
_MIN_RUN_PAGES = 4
_MAX_RUN_PAGES = 32


def pages_for(tokens: int) -> int:
    """Returns how many pages so many tokens fill, counting a partial one."""
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class RowLayout:
    """Says how a row's bytes divide into the keys and values of a model's layers."""

    dtype: str
    layers: tuple[tuple[int, int], ...]
    """For each layer, these are the sizes in bytes of one token's key and of its value."""

    @cached_property
    def token_bytes(self) -> int:
        return sum(key + value for key, value in self.layers)

    @cached_property
    def columns(self) -> list[slice]:
        """These slices of a row hold the first layer's key, its value, the second layer's key, and so on."""
        offsets = accumulate(chain.from_iterable(self.layers), initial=0)
        return [slice(start, stop) for start, stop in pairwise(offsets)]

    @property
    def run_pages(self) -> int:
        """This many pages move between tiers at once, and so make up one snapshot."""
        pages = _RUN_BYTES // (self.token_bytes * PAGE_SIZE)
        return min(max(pages, _MIN_RUN_PAGES), _MAX_RUN_PAGES)


@dataclass(frozen=True)
class Chunks:
    """One string of bytes that lies in several flat arrays. A checkpoint is too large to join without need."""

    arrays: Sequence[Rows] = ()

    @property
    def size(self) -> int:
        return sum(array.size for array in self.arrays)

    def between(self, start: int, stop: int) -> "Chunks":
        """Returns the bytes from `start` up to `stop`, as views that copy nothing."""
        views = []
        offset = 0
        for array in self.arrays:
            if start < offset + array.size and offset < stop:
                views.append(array[max(start - offset, 0) : stop - offset])
            offset += array.size
        return Chunks(views)

    def copy_to(self, target: Rows) -> None:
        """Writes all the bytes, end to end, to the start of a flat array."""
        offset = 0
        for array in self.arrays:
            target[offset : offset + array.size] = array
            offset += array.size

    def copy_from(self, source: Rows) -> None:
        """Overwrites all the bytes with those at the start of a flat array."""
        offset = 0
        for array in self.arrays:
            array[:] = source[offset : offset + array.size]
            offset += array.size


class PageMemory:
    """Rows whose `base` is one of these are alone in their memory, which a device has chosen. Keep them as they are."""

    __slots__ = ()
