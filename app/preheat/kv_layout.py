"""Model state as the lower tiers see it: opaque bytes, a row for each token."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, pairwise

import numpy as np
from numpy.typing import NDArray

from preheat.utils.units import MIB

PAGE_SIZE = 16
"""A page holds the KV of this many tokens."""

OPAQUE = "opaque"
"""The dtype of a checkpoint's part, or of a whole slot, whose rows are not its tokens'."""
CONVOLUTION, CROSS_ATTENTION = "convolution-f32", "cross-attention"
"""Likewise: of rolling buffers, and of the KV of an encoder's whole output."""

Rows = NDArray[np.uint8]
"""[tokens, token_bytes]. A row is each layer's key and then its value, from the first layer to the last."""


def pages_for(tokens: int) -> int:
    """Returns how many pages so many tokens fill, counting a partial one."""
    return -(-tokens // PAGE_SIZE)


@dataclass(frozen=True)
class RowLayout:
    dtype: str
    layers: tuple[tuple[int, int], ...]
    """The bytes of one token's key and value, in each layer."""

    @cached_property
    def token_bytes(self) -> int:
        return sum(key + value for key, value in self.layers)

    @cached_property
    def columns(self) -> list[slice]:
        """Where each layer's key, and then its value, is in a row."""
        return [slice(*ends) for ends in pairwise(accumulate(chain.from_iterable(self.layers), initial=0))]

    @property
    def run_pages(self) -> int:
        """How many pages move between tiers at once, and so make a snapshot."""
        return min(max(32 * MIB // (self.token_bytes * PAGE_SIZE), 4), 32)


@dataclass(frozen=True)
class Chunks:
    """One string of bytes that lies in several flat arrays. A checkpoint is too large to join without need."""

    arrays: Sequence[Rows] = ()

    @property
    def size(self) -> int:
        return sum(array.size for array in self.arrays)

    def between(self, start: int, stop: int) -> "Chunks":
        """Returns views of these bytes."""
        views, offset = [], 0
        for array in self.arrays:
            if start < offset + array.size and offset < stop:
                views.append(array[max(start - offset, 0) : stop - offset])
            offset += array.size
        return Chunks(views)

    def copy_to(self, target: Rows) -> None:
        offset = 0
        for array in self.arrays:
            target[offset : offset + array.size] = array
            offset += array.size
