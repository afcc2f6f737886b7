"""Parses a slot file that llama-server has saved. `slot_file/format.py` describes the layout.

The file says little about its own structure, so the parser infers some of it. It checks each inference, and refuses a
file that it does not understand.
"""

import re
import struct
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from preheat.backends.llamacpp.slot_file.format import (
    MAGIC,
    PLANE_HEADER_BYTES,
    WINDOW_LENGTH,
    WORD_BYTES,
    Block,
    CellWord,
    Plane,
    SlotFormat,
    as_array,
)
from preheat.kv_layout import Chunks, Rows
from preheat.utils.units import MIB

_VERSIONS = (2, 4)
_POSSIBLE_CELL_WORDS = (3, 5, 6)
_POSITION, _SEQUENCE_COUNT = 0, 1  # the first two words of a cell
_CHECKPOINTS_TAG = b"SCKP\1\0\0\0"
_DRAFT_TAG = b"SDFT\1\0\0\0"
_APPENDIX_TAG = re.compile(rb"S(?:CKP|DFT)\x01\0\0\0")  # either of those two
_CHECKPOINT_PREAMBLE_BYTES = 8  # a magic number and the sequence's id
_SCAN_BYTES = 4 * MIB  # a search holds the GIL, so a large state is searched in pieces


class UnknownSlotFile(Exception):
    """The file is not laid out in a way that preheat knows. The message says how."""


@dataclass(frozen=True)
class SavedSlot:
    """A parsed slot file. Its arrays are views of the file's bytes."""

    format: SlotFormat
    tokens: list[int]
    state: Chunks
    """The checkpoint's state after the last token. It is empty if the model has only full attention."""
    earlier_states: dict[int, Chunks]
    """The states of llama-server's in-slot checkpoints, by position, if the file has them."""
    has_draft: bool
    """True if the file also holds a draft model's state, which is not cached."""
    _cell_of_position: NDArray[np.intp] = field(repr=False)
    _blocks: list[Block] = field(repr=False)

    def rows(self, positions: slice) -> Rows:
        """Returns a copy of the attention KV at these positions, as the cache lays it out: one row for each token."""
        cells = self._cell_of_position[positions]
        rows = np.empty((len(cells), self.format.layout.token_bytes), np.uint8)
        if len(cells) == 0:
            return rows
        is_in_order = (np.diff(cells) == 1).all()
        selection = slice(cells[0], cells[-1] + 1) if is_in_order else cells  # a slice spares a copy
        for block in self._blocks:
            block.in_rows(rows)[:] = block.in_file[selection]
        return rows


def parse_slot_file(data: Rows, *, has_values: bool = True, window_cells: int | None = None) -> SavedSlot:
    """Parses a slot file, or raises `UnknownSlotFile`. `has_values` is False for latent attention (MLA).

    With `window_cells`, a sliding window's state is cut to its last so many cells. Some builds save many more.
    """
    reader = _Reader(data)
    version, tokens = _read_tokens(reader)
    attention = _read_section(reader, version, has_values)
    cell_of_position = np.argsort(attention.cells[:, _POSITION])
    cells = attention.cells[cell_of_position]
    if not np.array_equal(cells[:, _POSITION], np.arange(len(tokens))):
        raise UnknownSlotFile("its cells are not its tokens'")
    extra_words = [_describe_cell_word(column, tokens) for column in cells.T[2:-1]]

    rest = data[reader.offset :]
    appendices = _find_appendices(rest) if version == 4 else _Appendices(len(rest), {}, has_draft=False)
    window, recurrent = _split_state(rest[: appendices.start], version, has_values)
    slot_format = SlotFormat(
        version=version,
        stream_count=attention.stream_count,
        cell_words=("position", 1, *extra_words, 0),  # a rebuilt file has one sequence, whose id is 0
        section_header=attention.header,
        keys=attention.planes[: attention.layer_count],
        values=attention.planes[attention.layer_count :],
        has_window=window is not None,
        is_recurrent=len(recurrent) > 0,
    )
    earlier_states = {}
    for position, checkpoint in appendices.checkpoints.items():
        earlier_window, earlier_recurrent = _split_state(checkpoint, version, has_values)
        earlier_states[position] = _checkpoint_state(earlier_window, earlier_recurrent, window_cells)
    state = _checkpoint_state(window, recurrent, window_cells)
    blocks = slot_format.blocks(data, attention.planes_start, len(tokens))
    return SavedSlot(slot_format, tokens, state, earlier_states, appendices.has_draft, cell_of_position, blocks)


class _Reader:
    """Reads fields one after another, and raises `UnknownSlotFile` for one that runs past the data's end."""

    def __init__(self, data: Rows, offset: int = 0) -> None:
        self.data = data
        self.offset = offset

    def take(self, size: int) -> Rows:
        """Returns a view of the next `size` bytes."""
        if not 0 <= size <= len(self.data) - self.offset:
            raise UnknownSlotFile("its layout is not known")
        start = self.offset
        self.offset += size
        return self.data[start : self.offset]

    def words(self, count: int) -> list[int]:
        return list(struct.unpack(f"<{count}i", self.take(WORD_BYTES * count).data))

    def word(self) -> int:
        return self.words(1)[0]

    def take_sized(self) -> Rows:
        """Reads a u64 length, and returns a view of that many bytes."""
        [size] = struct.unpack("<Q", self.take(8).data)
        return self.take(size)

    def accept(self, expected: bytes) -> bool:
        """Skips the `expected` bytes if they come next, and says whether they did."""
        if self.data[self.offset : self.offset + len(expected)].tobytes() != expected:
            return False
        self.offset += len(expected)
        return True


@dataclass(frozen=True)
class _Section:
    """A KV section, in which exactly one stream has cells."""

    stream_count: int
    stream: Rows
    """All the bytes of that stream, from its cell count on."""
    cells: NDArray[np.int32]
    """The cells, as [cells, words], in the file's order, which need not be that of their positions."""
    header: bytes
    layer_count: int
    planes_start: int
    planes: tuple[Plane, ...]
    plane_data: Sequence[Rows]

    def stream_of_last_cells(self, count: int) -> list[Rows]:
        """Returns the stream's bytes, in pieces, with only the cells of the last `count` positions."""
        if len(self.cells) <= count:
            return [self.stream]
        kept = np.argsort(self.cells[:, _POSITION])[-count:]
        pieces = [as_array(struct.pack("<I", count) + self.cells[kept].tobytes() + self.header)]
        for plane, data in zip(self.planes, self.plane_data, strict=True):
            # This is [dimensions, cells, an element] for a transposed plane, and [1, cells, a row] for any other.
            by_cell = data.reshape(-1, len(self.cells), plane.element_bytes or plane.row_bytes)
            pieces += [as_array(plane.header), by_cell[:, kept].reshape(-1)]
        return pieces


class _Appendices(NamedTuple):
    """What version 4 may add after the model's state."""

    start: int
    checkpoints: dict[int, Rows]
    """The bytes of each in-slot checkpoint, by position."""
    has_draft: bool


def _read_tokens(reader: _Reader) -> tuple[int, list[int]]:
    """Reads the opening of the file, and returns its version and its tokens."""
    magic, version, word_count = reader.words(3)
    if magic != MAGIC:
        raise UnknownSlotFile("its magic is not known")
    if version not in _VERSIONS:
        raise UnknownSlotFile(f"its version, {version}, is not known")
    words = reader.words(word_count)
    if version == 2:
        return version, words
    if words[:3] != [-1, 1, word_count - 4] or words[-1] != 0:
        raise UnknownSlotFile("its tokens are wrapped in a way that is not known")
    return version, words[3:-1]


def _read_section(reader: _Reader, version: int, has_values: bool) -> _Section:
    stream_count = reader.word()
    streams_left = stream_count
    cell_count = 0
    while cell_count == 0:  # the other slots' streams are empty
        if streams_left <= 0:
            raise UnknownSlotFile("it has no attention state")
        cell_count = reader.word()
        streams_left -= 1
    stream_start = reader.offset - WORD_BYTES

    cells = _read_cells(reader, cell_count)
    header_words = 4 if version == 4 else 2
    header = reader.take(header_words * WORD_BYTES).tobytes()
    values_transposed, layer_count = struct.unpack_from("<II", header)
    if values_transposed > 1 or layer_count == 0:
        raise UnknownSlotFile("its layout is not known")

    planes_start = reader.offset
    planes = []
    plane_data = []
    for index in range(2 * layer_count if has_values else layer_count):
        plane = _read_plane_header(reader, is_transposed=values_transposed and index >= layer_count)
        planes.append(plane)
        plane_data.append(reader.take(cell_count * plane.row_bytes))
    stream = reader.data[stream_start : reader.offset]
    if any(reader.words(streams_left)):
        raise UnknownSlotFile("it has several streams' state")
    return _Section(stream_count, stream, cells, header, layer_count, planes_start, tuple(planes), plane_data)


def _read_plane_header(reader: _Reader, *, is_transposed: bool) -> Plane:
    header = reader.take(PLANE_HEADER_BYTES).tobytes()
    if is_transposed:
        _ggml_type, element_bytes, width = struct.unpack("<iII", header)
        if element_bytes in (1, 2, 4) and width:
            return Plane(header, element_bytes * width, element_bytes)
    else:
        _ggml_type, row_bytes = struct.unpack("<iQ", header)
        if row_bytes:
            return Plane(header, row_bytes)
    raise UnknownSlotFile("its layout is not known")


def _read_cells(reader: _Reader, cell_count: int) -> NDArray[np.int32]:
    """Reads a stream's cells. The file does not say how long a cell is, so each known length is tried.

    The right one gives consecutive positions, each in one sequence.
    """
    start = reader.offset
    for word_count in _POSSIBLE_CELL_WORDS:
        reader.offset = start
        cells = reader.take(WORD_BYTES * word_count * cell_count).view("<i4").reshape(cell_count, word_count)
        if (cells[:, _SEQUENCE_COUNT] == 1).all() and (np.diff(np.sort(cells[:, _POSITION])) == 1).all():
            return cells
    raise UnknownSlotFile("its cells are not known")


def _describe_cell_word(column: NDArray[np.int32], tokens: list[int]) -> CellWord:
    """Works out what one word of the cells holds, from its values in order of position, so that it can be written."""
    if np.array_equal(column, np.arange(len(column))):
        return "position"
    if np.array_equal(column, tokens):
        return "token"
    if (column == column[0]).all():
        return int(column[0])
    raise UnknownSlotFile("its cells are not known")


def _split_state(data: Rows, version: int, has_values: bool) -> tuple[_Section | None, Rows]:
    """Returns the sliding window's section, if the data begins with one, and the rest, which is the recurrent state."""
    reader = _Reader(data)
    try:
        window = _read_section(reader, version, has_values)
    except UnknownSlotFile:
        return None, data
    return window, data[reader.offset :]


def _checkpoint_state(window: _Section | None, recurrent: Rows, window_cells: int | None) -> Chunks:
    """Joins a window and a recurrent state in the form in which the cache keeps a checkpoint."""
    is_recurrent = len(recurrent) > 0
    if window is None and not is_recurrent:
        return Chunks([])
    if window is None:
        stream = []
    elif window_cells and not is_recurrent:
        # Cutting is safe only here. llama-server notices a window that is too short, and computes the prompt again,
        # but on a hybrid model it would not.
        stream = window.stream_of_last_cells(window_cells)
    else:
        stream = [window.stream]
    return Chunks([as_array(WINDOW_LENGTH.pack(Chunks(stream).size)), *stream, recurrent])


def _find_appendices(data: Rows) -> _Appendices:
    """Finds the appendices in all that follows the attention section.

    The file does not say where the recurrent state ends, and that state could contain a tag by chance. So the
    appendices start at the first tag from which they can be read to the file's very end.
    """
    for start in range(0, len(data), _SCAN_BYTES):
        piece = data[start : start + _SCAN_BYTES + len(_CHECKPOINTS_TAG)]
        for tag in _APPENDIX_TAG.finditer(piece.data):
            with suppress(UnknownSlotFile):
                return _read_appendices(_Reader(data, start + tag.start()))
    return _Appendices(len(data), {}, has_draft=False)


def _read_appendices(reader: _Reader) -> _Appendices:
    start = reader.offset
    checkpoints = {}
    if reader.accept(_CHECKPOINTS_TAG):
        for _ in range(reader.word()):
            position, _, _ = struct.unpack("<qii", reader.take(16).data)
            checkpoints[position] = reader.take_sized()[_CHECKPOINT_PREAMBLE_BYTES:]
            _skip_draft_state(reader)
    has_draft = reader.accept(_DRAFT_TAG)
    if has_draft:
        _skip_draft_state(reader)
    if reader.offset < len(reader.data):
        raise UnknownSlotFile("its appendices are not known")
    return _Appendices(start, checkpoints, has_draft)


def _skip_draft_state(reader: _Reader) -> None:
    reader.take_sized()  # the draft model's state
    reader.take_sized()  # the state of speculative decoding
