"""Describes the layout of llama.cpp's slot files, versions 2 and 4. They are little-endian and packed:

    magic, version, word count       3 u32
    tokens                           i32 each. Version 4 wraps them: -1, 1, count, the tokens, 0 media
    attention                        a KV section, with a cell for each token
    window                           on sliding-window models, a KV section with the last tokens' cells
    recurrent state                  on hybrid models; preheat does not look inside
    appendices                       version 4 may add llama-server's in-slot checkpoints, and a draft model's state

A *cell* is llama.cpp's entry for one token in its KV cache. A *stream* is one of its KV buffers: each slot has its own,
unless `--kv-unified` gives them one in all. A KV section is a count of streams, u32, and then for each stream its cell
count, u32, and if that is not 0:

    cells                            position, sequence count, [more on M-RoPE models], sequence id
    V transposed, layers             2 u32. Version 4 adds two rotation sizes
    each layer's K                   type i32, row bytes u64, a row for each cell
    each layer's V                   likewise; or, if transposed: type, element bytes, width, and the data by dimension.
                                     Latent attention (MLA) has no V

The file is thus ordered by layer, and the cache by token. The cache takes the attention section's rows as pages. The
window and the recurrent state make a checkpoint's state, in a form that suits any number of slots:

    window length in bytes           u64
    the window's one stream
    recurrent state
"""

import struct
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from preheat.kv_layout import RowLayout, Rows

MAGIC = 0x67677371
WORD_BYTES = 4
PLANE_HEADER_BYTES = 12
WINDOW_LENGTH = struct.Struct("<Q")
"""This field opens a checkpoint's state."""

CellWord = int | Literal["position", "token"]
"""A word of a cell holds a constant, the cell's position, or its token."""


@dataclass(frozen=True)
class Plane:
    """The format of one layer's keys, or of its values."""

    header: bytes
    row_bytes: int
    """The size of one token's key, or value, in this layer."""
    element_bytes: int = 0
    """The size of one number if the plane is transposed, as values are without flash attention. Otherwise 0."""

    @property
    def is_transposed(self) -> bool:
        return self.element_bytes > 0


class Block(NamedTuple):
    """The keys, or the values, of neighbouring layers of one shape, which one array operation can copy."""

    in_file: NDArray[Any]
    """A view of the block in the file, as [cells, layers, elements]."""
    layer_columns: slice
    """The bytes of a cache row that hold these layers, keys and values alike."""
    plane_columns: slice
    """The bytes of one layer's part of a cache row that belong to this block."""

    def in_rows(self, rows: Rows) -> NDArray[Any]:
        """Returns a view of the block in the cache's rows, with the same axes as `in_file`."""
        layer_count = self.in_file.shape[1]
        by_layer = rows[:, self.layer_columns].reshape(len(rows), layer_count, -1)
        return by_layer[:, :, self.plane_columns].view(self.in_file.dtype)


@dataclass(frozen=True)
class SlotFormat:
    """All about a model's slot files that does not depend on their tokens. The probe learns it from one file."""

    version: int
    stream_count: int
    cell_words: tuple[CellWord, ...]
    section_header: bytes
    """The bytes between the attention section's cells and its first plane."""
    keys: tuple[Plane, ...]
    values: tuple[Plane, ...]
    has_window: bool
    is_recurrent: bool

    @property
    def planes(self) -> tuple[Plane, ...]:
        """The attention section's planes, in the file's order."""
        return self.keys + self.values

    @property
    def needs_checkpoints(self) -> bool:
        """True if a part of the state cannot be cut at just any token."""
        return self.has_window or self.is_recurrent

    @cached_property
    def layout(self) -> RowLayout:
        """The layout of one token's KV in the cache."""
        key_bytes = [plane.row_bytes for plane in self.keys]
        value_bytes = [plane.row_bytes for plane in self.values] if self.values else [0] * len(self.keys)
        return RowLayout("ggml", tuple(zip(key_bytes, value_bytes, strict=True)))

    def holds_same_state_as(self, other: "SlotFormat") -> bool:
        """Says whether two formats have the same planes and kinds of state, whatever their number of streams."""
        return (
            self.planes == other.planes
            and self.has_window == other.has_window
            and self.is_recurrent == other.is_recurrent
        )

    def plane_offsets(self, start: int, cell_count: int) -> list[int]:
        """Returns where each plane's header is, the first being at `start`, and then where the last plane ends."""
        offsets = [start]
        for plane in self.planes:
            offsets.append(offsets[-1] + PLANE_HEADER_BYTES + cell_count * plane.row_bytes)
        return offsets

    def blocks(self, data: Rows, start: int, cell_count: int) -> list[Block]:
        """Returns blocks that cover the planes of a file, which begin at the offset `start`."""
        planes = self.planes
        offsets = self.plane_offsets(start, cell_count)
        layer_count = len(self.keys)
        columns = self.layout.columns  # two for each layer: its key's, and its value's
        blocks = []
        for _, same_shape in groupby(range(layer_count), key=lambda layer: planes[layer::layer_count]):
            layers = list(same_shape)
            layer_columns = slice(columns[2 * layers[0]].start, columns[2 * layers[-1] + 1].stop)
            column = 0
            for index in range(layers[0], len(planes), layer_count):  # the first layer's keys, and then its values
                plane = planes[index]
                in_file = _view_planes(data, offsets[index], plane, len(layers), cell_count)
                blocks.append(Block(in_file, layer_columns, slice(column, column + plane.row_bytes)))
                column += plane.row_bytes
        return blocks


def as_array(data: bytes) -> Rows:
    return np.frombuffer(data, np.uint8)


def _view_planes(data: Rows, offset: int, plane: Plane, layer_count: int, cell_count: int) -> NDArray[Any]:
    """Returns a [cells, layers, elements] view of consecutive planes of one format, whose first header is at `offset`.

    Only a transposed plane has elements of its own size. Any other is viewed as bytes.
    """
    plane_stride = PLANE_HEADER_BYTES + cell_count * plane.row_bytes
    if plane.is_transposed:
        element_bytes = plane.element_bytes
        strides = (element_bytes, plane_stride, cell_count * element_bytes)
    else:
        element_bytes = 1
        strides = (plane.row_bytes, plane_stride, 1)
    shape = (cell_count, layer_count, plane.row_bytes // element_bytes)
    return np.ndarray(shape, f"u{element_bytes}", data, offset + PLANE_HEADER_BYTES, strides)
