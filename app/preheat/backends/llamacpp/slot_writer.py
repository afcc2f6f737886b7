"""Builds a slot file from cached pages and a checkpoint's state. `slot_file.py` describes the layout."""

import struct
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from preheat.backends.llamacpp.slot_file import MAGIC, WINDOW_LENGTH, Block, SlotFormat, as_array
from preheat.kv_layout import Chunks, Rows


class SlotWriter:
    """Fills a buffer in any order, and from several threads at once. Any slot can restore the result."""

    def __init__(self, format_: SlotFormat, tokens: Sequence[int], state_bytes: int) -> None:
        self._format = format_
        self._cells = len(tokens)
        self._opening = _opening(format_, tokens)
        self._offsets = format_.plane_offsets(len(self._opening), self._cells)
        self._empty_streams = bytes(4 * (format_.streams - 1))
        self._state_start = self._offsets[-1] + len(self._empty_streams)
        self._blocks: list[Block] = []
        self.size = self._state_start
        if format_.needs_checkpoints:
            self.size += state_bytes - WINDOW_LENGTH.size + 4 * format_.streams * format_.has_window

    def begin(self, buffer: Rows) -> None:
        """Writes all but the rows and the state."""
        self._buffer = buffer
        self._blocks = self._format.blocks(buffer, len(self._opening), self._cells)
        heads = [plane.head for plane in self._format.planes]
        for offset, data in zip([0, *self._offsets], [self._opening, *heads, self._empty_streams], strict=True):
            buffer[offset : offset + len(data)] = as_array(data)

    def put_rows(self, position: int, pages: Sequence[Rows]) -> None:
        for page in pages:
            for block in self._blocks:
                block.in_file[position : position + len(page)] = block.in_rows(page)
            position += len(page)

    def state_copies(self, state: Chunks) -> list[tuple[Rows, Rows]]:
        """Returns the copies that put the state in its place, each as a target and a source."""
        if not self._format.needs_checkpoints:
            return []
        [window_bytes] = WINDOW_LENGTH.unpack(np.concatenate(state.between(0, WINDOW_LENGTH.size).arrays).data)
        window_end = WINDOW_LENGTH.size + window_bytes
        sources = list(state.between(window_end, state.size).arrays)
        if self._format.has_window:
            window = state.between(WINDOW_LENGTH.size, window_end).arrays
            stream_count = as_array(struct.pack("<I", self._format.streams))
            sources = [stream_count, *window, as_array(self._empty_streams), *sources]
        copies, offset = [], self._state_start
        for source in sources:
            copies.append((self._buffer[offset : offset + source.size], source))
            offset += source.size
        return copies

    def write_all(self, buffer: Rows, rows: Rows, state: Chunks) -> None:
        self.begin(buffer)
        self.put_rows(0, [rows])
        for target, source in self.state_copies(state):
            np.copyto(target, source)


def _opening(format_: SlotFormat, tokens: Sequence[int]) -> bytes:
    """Returns the bytes before the first plane."""
    count = len(tokens)
    ids = np.asarray(tokens, "<i4")
    words = np.concatenate([[-1, 1, count], ids, [0]]) if format_.version == 4 else ids
    columns: dict[int | str, NDArray[np.int32]] = {"position": np.arange(count, dtype=np.int32), "token": ids}
    cells = np.column_stack([columns.get(word, np.full(count, word)) for word in format_.cell])
    return b"".join(
        [
            struct.pack("<III", MAGIC, format_.version, len(words)),
            words.astype("<i4").tobytes(),
            struct.pack("<II", format_.streams, count),
            cells.astype("<i4").tobytes(),
            format_.section_head,
        ]
    )
