"""Builds a slot file from cached pages and a checkpoint's state. `slot_file/format.py` describes the layout."""

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from preheat.backends.llamacpp.slot_file.format import (
    MAGIC,
    WINDOW_LENGTH,
    WORD_BYTES,
    Block,
    CellWord,
    SlotFormat,
    as_array,
)
from preheat.kv_layout import Chunks, Rows


class SlotWriter:
    """Writes one slot file into a buffer of `size` bytes.

    After `begin`, the rows and the state may be written in any order, and from several threads at once. The cells go
    in the first stream, from which llama-server restores any slot.
    """

    def __init__(self, slot_format: SlotFormat, tokens: Sequence[int], state_bytes: int) -> None:
        """`state_bytes` is the size of the checkpoint's state, in the form in which the cache keeps it."""
        self._format = slot_format
        self._cell_count = len(tokens)
        self._opening = _opening_bytes(slot_format, tokens)
        self._plane_offsets = slot_format.plane_offsets(len(self._opening), self._cell_count)
        self._empty_streams = bytes(WORD_BYTES * (slot_format.stream_count - 1))  # a cell count of 0 for each
        self._state_start = self._plane_offsets[-1] + len(self._empty_streams)
        self._blocks: list[Block] = []
        self.size = self._state_start
        if slot_format.needs_checkpoints:
            self.size += state_bytes - WINDOW_LENGTH.size
        if slot_format.has_window:
            self.size += WORD_BYTES + len(self._empty_streams)  # the window's count of streams, and its empty ones

    def begin(self, buffer: Rows) -> None:
        """Takes the buffer to fill, and writes all of the file but the rows and the state."""
        self._buffer = buffer
        self._blocks = self._format.blocks(buffer, len(self._opening), self._cell_count)
        plane_headers = [plane.header for plane in self._format.planes]
        pieces = [self._opening, *plane_headers, self._empty_streams]
        for offset, piece in zip([0, *self._plane_offsets], pieces, strict=True):
            buffer[offset : offset + len(piece)] = as_array(piece)

    def write_rows(self, position: int, pages: Sequence[Rows]) -> None:
        """Writes consecutive pages of attention KV, of which the first starts at the token `position`."""
        for page in pages:
            for block in self._blocks:
                block.in_file[position : position + len(page)] = block.in_rows(page)
            position += len(page)

    def state_copies(self, state: Chunks) -> list[tuple[Rows, Rows]]:
        """Returns the (target, source) pairs that put a checkpoint's state in the file, for the caller to copy."""
        if not self._format.needs_checkpoints:
            return []
        length_field = np.concatenate(state.between(0, WINDOW_LENGTH.size).arrays)
        [window_bytes] = WINDOW_LENGTH.unpack(length_field.data)
        window_end = WINDOW_LENGTH.size + window_bytes

        sources: list[Rows] = []
        if self._format.has_window:
            sources.append(as_array(struct.pack("<I", self._format.stream_count)))
            sources += state.between(WINDOW_LENGTH.size, window_end).arrays
            sources.append(as_array(self._empty_streams))
        sources += state.between(window_end, state.size).arrays  # the recurrent state

        copies = []
        offset = self._state_start
        for source in sources:
            copies.append((self._buffer[offset : offset + source.size], source))
            offset += source.size
        return copies

    def write_all(self, buffer: Rows, rows: Rows, state: Chunks) -> None:
        """Writes the whole file on the calling thread."""
        self.begin(buffer)
        self.write_rows(0, [rows])
        for target, source in self.state_copies(state):
            np.copyto(target, source)


def _opening_bytes(slot_format: SlotFormat, tokens: Sequence[int]) -> bytes:
    """Returns all that comes before the first plane: the file's header, its tokens, and the attention's cells."""
    count = len(tokens)
    token_ids = np.asarray(tokens, "<i4")
    token_words = np.concatenate([[-1, 1, count], token_ids, [0]]) if slot_format.version == 4 else token_ids

    def cell_column(word: CellWord) -> NDArray[np.int32]:
        if word == "position":
            return np.arange(count, dtype=np.int32)
        return token_ids if word == "token" else np.full(count, word, np.int32)

    cells = np.column_stack([cell_column(word) for word in slot_format.cell_words])
    return b"".join(
        [
            struct.pack("<III", MAGIC, slot_format.version, len(token_words)),
            token_words.astype("<i4").tobytes(),
            struct.pack("<II", slot_format.stream_count, count),
            cells.astype("<i4").tobytes(),
            slot_format.section_header,
        ]
    )
