"""llama.cpp's slot files, versions 2 and 4, little-endian and packed:

    magic, version, word count       3 u32
    tokens                           i32 each. Version 4 wraps them: -1, 1, count, the tokens, 0 media
    streams                          u32; then for each, its cell count, and if that is not 0:
        cells                        position, sequence count, [more on M-RoPE models], sequence id
        V transposed, layers         2 u32. Version 4 adds two rotation sizes
        each layer's K               type i32, row bytes u64, a row for each cell
        each layer's V               likewise; or type, element bytes, width, and the data by dimension

Sliding-window and hybrid models have a second section after that.
"""

import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from preheat.cache.rows import RowLayout, Rows

_MAGIC = 0x67677371
_VERSIONS = (2, 4)
_CELL_WORDS = (3, 5, 6)


class UnknownSlotFile(Exception):
    pass


class MoreThanAttention(UnknownSlotFile):
    """Attention state is followed by another kind, which cannot be cut."""


@dataclass(frozen=True)
class Plane:
    """One layer's keys or values."""

    head: bytes
    row_bytes: int
    element_bytes: int = 0
    """Set if it is transposed."""


@dataclass(frozen=True)
class SlotFormat:
    """All of a file that does not depend on its tokens. It is learned from a probe."""

    version: int
    streams: int
    cell: tuple[int | str, ...]
    """Each word of a cell: "position", "token", or a constant."""
    section_head: bytes
    planes: tuple[Plane, ...]
    """Every layer's keys, then every layer's values."""

    @property
    def layers(self) -> list[tuple[Plane, Plane]]:
        half = len(self.planes) // 2
        return list(zip(self.planes[:half], self.planes[half:], strict=True))

    @property
    def layout(self) -> RowLayout:
        return RowLayout("ggml", tuple((key.row_bytes, value.row_bytes) for key, value in self.layers))

    def write(self, path: Path, tokens: Sequence[int], rows: Rows) -> None:
        """A file for these tokens, which any slot can restore."""
        count = len(tokens)
        words = [-1, 1, count, *tokens, 0] if self.version == 4 else tokens
        columns: dict[int | str, NDArray[np.int64]] = {"position": np.arange(count), "token": np.asarray(tokens)}
        cells = np.column_stack([columns.get(word, np.full(count, word)) for word in self.cell])
        ends = np.cumsum([plane.row_bytes for layer in self.layers for plane in layer])
        parts = np.split(rows, ends[:-1], axis=1)
        with path.open("wb") as file:
            file.write(struct.pack("<III", _MAGIC, self.version, len(words)) + np.asarray(words, "<i4").tobytes())
            file.write(struct.pack("<II", self.streams, count) + cells.astype("<i4").tobytes() + self.section_head)
            for plane, part in zip(self.planes, [*parts[::2], *parts[1::2]], strict=True):
                data = part.view(f"u{plane.element_bytes}").T if plane.element_bytes else part
                file.write(plane.head)
                file.write(np.ascontiguousarray(data).data)
            file.write(bytes(4 * (self.streams - 1)))


@dataclass(frozen=True)
class SlotState:
    format: SlotFormat
    tokens: list[int]
    _cells: NDArray[np.intp]
    """Of each position: they can be out of order."""
    _planes: list[NDArray[np.uint8]]
    """[cells, ...] views of the file."""

    def rows(self, tokens: slice) -> Rows:
        cells, half = self._cells[tokens], len(self._planes) // 2
        by_layer = (self._planes[at + side] for at in range(half) for side in (0, half))
        return np.concatenate([plane[cells].reshape(len(cells), -1) for plane in by_layer], axis=1)


class _Reader:
    def __init__(self, data: Rows) -> None:
        self.data = data
        self.at = 0

    def take(self, size: int) -> Rows:
        if not 0 <= size <= len(self.data) - self.at:
            raise UnknownSlotFile("its layout is not known")
        self.at += size
        return self.data[self.at - size : self.at]

    def words(self, count: int) -> list[int]:
        return list(struct.unpack(f"<{count}i", self.take(4 * count).data))


def read_tokens(data: Rows) -> list[int]:
    return _read_tokens(_Reader(data))[1]


def _read_tokens(reader: _Reader) -> tuple[int, list[int]]:
    magic, version, count = reader.words(3)
    if magic != _MAGIC or version not in _VERSIONS:
        raise UnknownSlotFile(f"its version, {version}, is not known" if magic == _MAGIC else "its magic is not known")
    words = reader.words(count)
    if version == 4 and (words[:3] != [-1, 1, count - 4] or words[-1]):
        raise UnknownSlotFile("its tokens are wrapped in a way that is not known")
    return version, words[3:-1] if version == 4 else words


def parse(data: Rows) -> SlotState:
    reader = _Reader(data)
    version, tokens = _read_tokens(reader)
    [streams] = reader.words(1)
    stream = 0
    while not (count := reader.words(1)[0]):
        stream += 1
    if count != len(tokens) or stream >= streams:
        raise UnknownSlotFile("its cells are not its tokens'")
    cell, order = _read_cells(reader, tokens)

    section_head = reader.take(16 if version == 4 else 8).tobytes()
    transposed, layers = struct.unpack_from("<II", section_head)
    if transposed > 1 or not layers:
        raise UnknownSlotFile("its layout is not known")
    planes: list[Plane] = []
    views: list[NDArray[np.uint8]] = []
    for index in range(2 * layers):
        head = reader.take(12).tobytes()
        if transposed and index >= layers:
            _, element, width = struct.unpack("<iII", head)
            planes.append(Plane(head, element * width, element))
            views.append(reader.take(count * element * width).reshape(width, count, element).transpose(1, 0, 2))
        else:
            planes.append(Plane(head, struct.unpack("<iQ", head)[1]))
            views.append(reader.take(count * planes[-1].row_bytes).reshape(count, planes[-1].row_bytes))
    if any(reader.words(streams - stream - 1)):
        raise UnknownSlotFile("it has several streams' state")
    if reader.at < len(data):
        raise MoreThanAttention("it has more than attention state")
    return SlotState(SlotFormat(version, streams, cell, section_head, tuple(planes)), tokens, order, views)


def _read_cells(reader: _Reader, tokens: list[int]) -> tuple[tuple[int | str, ...], NDArray[np.intp]]:
    """Nothing says how long a cell is. The right length is the one that gives each position once."""
    count, start = len(tokens), reader.at
    for words in _CELL_WORDS:
        reader.at = start
        cells = reader.take(4 * words * count).view("<i4").reshape(count, words)
        order = np.argsort(cells[:, 0])
        if np.array_equal(cells[order, 0], np.arange(count)) and (cells[:, 1] == 1).all():
            return ("position", 1, *(_describe(column, tokens) for column in cells[order].T[2:-1]), 0), order
    raise UnknownSlotFile("its cells are not known")


def _describe(column: NDArray[np.int32], tokens: list[int]) -> int | str:
    if np.array_equal(column, np.arange(len(column))):
        return "position"
    if np.array_equal(column, tokens):
        return "token"
    if (column == column[0]).all():
        return int(column[0])
    raise UnknownSlotFile("its cells are not known")
