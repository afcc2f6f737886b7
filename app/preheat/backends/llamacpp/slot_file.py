"""Reads llama.cpp's slot files, versions 2 and 4. They are little-endian and packed:

    magic, version, word count       3 u32
    tokens                           i32 each. Version 4 wraps them: -1, 1, count, the tokens, 0 media
    attention                        a KV section, with a cell for each token
    window                           on sliding-window models, a KV section with the last tokens' cells
    recurrent state                  on hybrid models; preheat does not look inside
    appendices                       version 4 may add llama-server's in-slot checkpoints, and a draft model's state

A KV section is a count of streams, u32, and then for each stream its cell count, and if that is not 0:

    cells                            position, sequence count, [more on M-RoPE models], sequence id
    V transposed, layers             2 u32. Version 4 adds two rotation sizes
    each layer's K                   type i32, row bytes u64, a row for each cell
    each layer's V                   likewise; or type, element bytes, width, and the data by dimension.
                                     Latent attention (MLA) has none

The cache takes the attention rows as pages. The window and the recurrent state make a checkpoint's state, which is the
window's length in bytes as a u64, the window's one stream, and the recurrent state. It suits any number of slots.
"""

import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from preheat.kv_layout import Chunks, RowLayout, Rows
from preheat.utils.units import MIB

MAGIC = 0x67677371
PLANE_HEAD_BYTES = 12
WINDOW_LENGTH = struct.Struct("<Q")

_VERSIONS = (2, 4)
_CELL_WORDS = (3, 5, 6)
_APPENDIX_START = re.compile(rb"S(?:CKP|DFT)\x01\0\0\0")
_CHECKPOINT_PREAMBLE = 8  # a magic number and the sequence's id
_SCAN_BYTES = 4 * MIB  # a search holds the GIL


class UnknownSlotFile(Exception):
    pass


@dataclass(frozen=True)
class Plane:
    """One layer's keys or values."""

    head: bytes
    row_bytes: int
    element_bytes: int = 0
    """It is set if the plane is transposed."""


class Block(NamedTuple):
    """The keys, or the values, of neighbouring layers of one shape, which one array operation can copy."""

    in_file: NDArray[Any]
    """This view of the file is [cells, layers, elements]."""
    layer_columns: slice
    own_columns: slice

    def in_rows(self, rows: Rows) -> NDArray[Any]:
        """Returns the matching view of the cache's rows."""
        by_layer = rows[:, self.layer_columns].reshape(len(rows), self.in_file.shape[1], -1)
        return by_layer[:, :, self.own_columns].view(self.in_file.dtype)


@dataclass(frozen=True)
class SlotFormat:
    """All of a file that does not depend on its tokens. It is learned from a probe."""

    version: int
    streams: int
    cell: tuple[int | str, ...]
    """Each word of a cell is "position", "token", or a constant."""
    section_head: bytes
    keys: tuple[Plane, ...]
    values: tuple[Plane, ...]
    has_window: bool
    is_recurrent: bool

    @property
    def planes(self) -> tuple[Plane, ...]:
        return self.keys + self.values

    @property
    def needs_checkpoints(self) -> bool:
        return self.has_window or self.is_recurrent

    @cached_property
    def layout(self) -> RowLayout:
        value_bytes = [plane.row_bytes for plane in self.values] or [0] * len(self.keys)
        return RowLayout("ggml", tuple(zip((plane.row_bytes for plane in self.keys), value_bytes, strict=True)))

    def plane_offsets(self, start: int, cells: int) -> list[int]:
        """Returns where each plane's head is, and then where the last plane ends."""
        offsets = [start]
        for plane in self.planes:
            offsets.append(offsets[-1] + PLANE_HEAD_BYTES + cells * plane.row_bytes)
        return offsets

    def blocks(self, data: Rows, start: int, cells: int) -> list[Block]:
        """Returns views of the planes that begin at `start`."""
        offsets, layer_count = self.plane_offsets(start, cells), len(self.keys)
        blocks = []
        for _, run in groupby(range(layer_count), lambda layer: self.planes[layer::layer_count]):
            layers = list(run)
            columns = slice(self.layout.columns[2 * layers[0]].start, self.layout.columns[2 * layers[-1] + 1].stop)
            own_start = 0
            for number in range(layers[0], len(self.planes), layer_count):
                plane = self.planes[number]
                element = plane.element_bytes or 1
                plane_bytes = offsets[number + 1] - offsets[number]
                strides = (
                    (element, plane_bytes, cells * element)
                    if plane.element_bytes
                    else (plane.row_bytes, plane_bytes, 1)
                )
                shape = (cells, len(layers), plane.row_bytes // element)
                view: NDArray[Any] = np.ndarray(shape, f"u{element}", data, offsets[number] + PLANE_HEAD_BYTES, strides)
                blocks.append(Block(view, columns, slice(own_start, own_start + plane.row_bytes)))
                own_start += plane.row_bytes
        return blocks


@dataclass(frozen=True)
class SavedSlot:
    format: SlotFormat
    tokens: list[int]
    state: Chunks
    """This is a checkpoint's state after the last token. It is empty if the model has only attention."""
    earlier_states: dict[int, Chunks]
    """These are llama-server's in-slot checkpoints by position, where the file has them."""
    has_draft: bool
    _cell_of_position: NDArray[np.intp] = field(repr=False)
    _blocks: list[Block] = field(repr=False)

    def rows(self, tokens: slice) -> Rows:
        cells = self._cell_of_position[tokens]
        rows = np.empty((len(cells), self.format.layout.token_bytes), np.uint8)
        if len(cells):
            is_in_order = (np.diff(cells) == 1).all()
            for block in self._blocks:
                block.in_rows(rows)[:] = (
                    block.in_file[cells[0] : cells[-1] + 1] if is_in_order else block.in_file[cells]
                )
        return rows


def parse(data: Rows, *, has_values: bool = True, window: int | None = None) -> SavedSlot:
    """With `window`, a purely sliding-window state keeps only so many cells. Some builds save many more."""
    reader = _Reader(data)
    version, tokens = _read_tokens(reader)
    attention = _read_section(reader, version, has_values=has_values)
    order = np.argsort(attention.cells[:, 0])
    if not np.array_equal(attention.cells[order, 0], np.arange(len(tokens))):
        raise UnknownSlotFile("its cells are not its tokens'")
    cell = ("position", 1, *(_describe(column, tokens) for column in attention.cells[order].T[2:-1]), 0)

    rest = data[reader.at :]
    appendices = _find_appendices(rest) if version == 4 else _Appendices(len(rest), {}, has_draft=False)
    sliding, recurrent = _split_state(rest[: appendices.start], version, has_values)
    keys, values = attention.planes[: attention.layers], attention.planes[attention.layers :]
    format_ = SlotFormat(
        version, attention.streams, cell, attention.head, keys, values, sliding is not None, bool(len(recurrent))
    )
    earlier = {
        position: _state_of(*_split_state(saved, version, has_values), window)
        for position, saved in appendices.checkpoints.items()
    }
    blocks = format_.blocks(data, attention.planes_start, len(tokens))
    return SavedSlot(
        format_, tokens, _state_of(sliding, recurrent, window), earlier, appendices.has_draft, order, blocks
    )


class _Reader:
    def __init__(self, data: Rows, at: int = 0) -> None:
        self.data = data
        self.at = at

    def take(self, size: int) -> Rows:
        if not 0 <= size <= len(self.data) - self.at:
            raise UnknownSlotFile("its layout is not known")
        self.at += size
        return self.data[self.at - size : self.at]

    def words(self, count: int) -> list[int]:
        return list(struct.unpack(f"<{count}i", self.take(4 * count).data))

    def sized(self) -> Rows:
        return self.take(struct.unpack("<Q", self.take(8).data)[0])

    def accept(self, expected: bytes) -> bool:
        is_there = self.data[self.at : self.at + len(expected)].tobytes() == expected
        self.at += len(expected) * is_there
        return is_there


@dataclass(frozen=True)
class _Section:
    streams: int
    stream: Rows
    """These are the bytes of the one stream that has cells."""
    cells: NDArray[np.int32]
    head: bytes
    layers: int
    planes_start: int
    planes: tuple[Plane, ...]
    plane_data: Sequence[Rows]

    def last_cells(self, count: int) -> list[Rows]:
        """Returns the stream's bytes, with no more than the cells of the last `count` positions."""
        if len(self.cells) <= count:
            return [self.stream]
        kept = np.argsort(self.cells[:, 0])[-count:]
        arrays = [as_array(struct.pack("<I", count) + self.cells[kept].tobytes() + self.head)]
        for plane, data in zip(self.planes, self.plane_data, strict=True):
            by_cell = data.reshape(-1, len(self.cells), plane.element_bytes or plane.row_bytes)
            arrays += [as_array(plane.head), by_cell[:, kept].reshape(-1)]
        return arrays


class _Appendices(NamedTuple):
    start: int
    checkpoints: dict[int, Rows]
    has_draft: bool


def as_array(data: bytes) -> Rows:
    return np.frombuffer(data, np.uint8)


def _read_tokens(reader: _Reader) -> tuple[int, list[int]]:
    magic, version, count = reader.words(3)
    if magic != MAGIC or version not in _VERSIONS:
        raise UnknownSlotFile(f"its version, {version}, is not known" if magic == MAGIC else "its magic is not known")
    words = reader.words(count)
    if version == 4 and (words[:3] != [-1, 1, count - 4] or words[-1]):
        raise UnknownSlotFile("its tokens are wrapped in a way that is not known")
    return version, words[3:-1] if version == 4 else words


def _read_section(reader: _Reader, version: int, *, has_values: bool) -> _Section:
    [streams] = reader.words(1)
    stream = 0
    while stream < streams and not (count := reader.words(1)[0]):
        stream += 1
    if stream >= streams:
        raise UnknownSlotFile("it has no attention state")
    start = reader.at - 4
    cells = _read_cells(reader, count)
    head = reader.take(16 if version == 4 else 8).tobytes()
    transposed, layers = struct.unpack_from("<II", head)
    if transposed > 1 or not layers:
        raise UnknownSlotFile("its layout is not known")

    planes_start, planes, plane_data = reader.at, [], []
    for number in range(2 * layers if has_values else layers):
        plane_head = reader.take(PLANE_HEAD_BYTES).tobytes()
        if transposed and number >= layers:
            _, element, width = struct.unpack("<iII", plane_head)
            plane = Plane(plane_head, element * width if element in (1, 2, 4) else 0, element)
        else:
            plane = Plane(plane_head, struct.unpack("<iQ", plane_head)[1])
        if not plane.row_bytes:
            raise UnknownSlotFile("its layout is not known")
        planes.append(plane)
        plane_data.append(reader.take(count * plane.row_bytes))
    own_stream = reader.data[start : reader.at]
    if any(reader.words(streams - stream - 1)):
        raise UnknownSlotFile("it has several streams' state")
    return _Section(streams, own_stream, cells, head, layers, planes_start, tuple(planes), plane_data)


def _read_cells(reader: _Reader, count: int) -> NDArray[np.int32]:
    """Nothing says how long a cell is. The right length is the one that gives each position once."""
    start = reader.at
    for words in _CELL_WORDS:
        reader.at = start
        cells = reader.take(4 * words * count).view("<i4").reshape(count, words)
        if (cells[:, 1] == 1).all() and (np.diff(np.sort(cells[:, 0])) == 1).all():
            return cells
    raise UnknownSlotFile("its cells are not known")


def _describe(column: NDArray[np.int32], tokens: list[int]) -> int | str:
    if np.array_equal(column, np.arange(len(column))):
        return "position"
    if np.array_equal(column, tokens):
        return "token"
    if (column == column[0]).all():
        return int(column[0])
    raise UnknownSlotFile("its cells are not known")


def _split_state(data: Rows, version: int, has_values: bool) -> tuple[_Section | None, Rows]:
    """Returns the sliding window's section, if there is one, and the recurrent state."""
    reader = _Reader(data)
    try:
        return _read_section(reader, version, has_values=has_values), data[reader.at :]
    except UnknownSlotFile:
        return None, data


def _state_of(sliding: _Section | None, recurrent: Rows, window: int | None) -> Chunks:
    if sliding is None:
        return Chunks([as_array(WINDOW_LENGTH.pack(0)), recurrent] if len(recurrent) else [])
    # llama-server notices a window that is too short, and computes the prompt. On a hybrid model it would not.
    stream = sliding.last_cells(window) if window and not len(recurrent) else [sliding.stream]
    return Chunks([as_array(WINDOW_LENGTH.pack(Chunks(stream).size)), *stream, recurrent])


def _find_appendices(data: Rows) -> _Appendices:
    """Nothing says where the recurrent state ends. The appendices start where they can be read to the file's end."""
    for start in range(0, len(data), _SCAN_BYTES):
        for found in _APPENDIX_START.finditer(data[start : start + _SCAN_BYTES + 8].data):
            with suppress(UnknownSlotFile):
                return _read_appendices(_Reader(data, start + found.start()))
    return _Appendices(len(data), {}, has_draft=False)


def _read_appendices(reader: _Reader) -> _Appendices:
    start, checkpoints = reader.at, {}
    if reader.accept(b"SCKP\1\0\0\0"):
        for _ in range(reader.words(1)[0]):
            position, _, _ = struct.unpack("<qii", reader.take(16).data)
            target, _draft, _speculation = reader.sized(), reader.sized(), reader.sized()
            checkpoints[position] = target[_CHECKPOINT_PREAMBLE:]
    if has_draft := reader.accept(b"SDFT\1\0\0\0"):
        _draft, _speculation = reader.sized(), reader.sized()
    if reader.at < len(reader.data):
        raise UnknownSlotFile("its appendices are not known")
    return _Appendices(start, checkpoints, has_draft)
