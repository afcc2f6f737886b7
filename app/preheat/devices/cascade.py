"""Finds the prefixes that a batch's sequences share, so that attention reads each only once (cascade attention)."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from preheat.devices.batch import Batch, SequenceChunk
from preheat.kv_layout import PAGE_SIZE
from preheat.utils.tokens import common_prefix

_KEY_ALIGNMENT = 128  # A shared prefix ends at a multiple of this, which every kernel's block of keys divides.
_MIN_SHARED_KEYS = 256


class Segment(NamedTuple):
    """The attention of some chunks' rows over a range of keys, for which the chunks have the same pages."""

    chunks: Sequence[int]
    """These are indices into the batch. If there are several, all of their rows come after the last key."""
    rows: int
    """The chunks have this many rows together."""
    first_key: int
    end_key: int


def whole_chunk(index: int, chunk: SequenceChunk, first_key: int = 0) -> Segment:
    """Returns the segment of one chunk's own keys, from `first_key` to its end."""
    return Segment((index,), len(chunk.tokens), first_key, chunk.end)


def within_windows(batch: Batch, window: int) -> list[Segment]:
    """Returns a segment for each chunk, without the keys that none of its rows sees. Such chunks share nothing."""
    segments = []
    for index, chunk in enumerate(batch.chunks):
        first_visible_key = max(chunk.start + 1 - window, 0)
        segments.append(whole_chunk(index, chunk, first_visible_key // _KEY_ALIGNMENT * _KEY_ALIGNMENT))
    return segments


class Cascade:
    """Chunks that have the same pages get one segment for those, and are then grouped again by what follows.

    Each chunk's remaining keys are a segment of its own.
    """

    MAX_LEVELS = 3
    """Prefixes nest this deep, as do a system prompt, then a document, then a question."""

    def __init__(self, batch: Batch, least_rows: int) -> None:
        """A prefix is shared only by chunks that have `least_rows` together."""
        self._batch = batch
        self._least_rows = least_rows

    def segments(self, indices: Sequence[int], first_key: int = 0, levels: int = MAX_LEVELS) -> Iterator[Segment]:
        """Yields segments that cover these chunks' keys from `first_key` on."""
        chunks = self._batch.chunks
        # Chunks can share enough keys only if they have the same page where that many would end.
        least_end = first_key + _MIN_SHARED_KEYS
        sharers_by_page: dict[int, list[int]] = {}
        for index in indices:
            chunk = chunks[index]
            if levels and chunk.start >= least_end:
                sharers_by_page.setdefault(chunk.page_table[least_end // PAGE_SIZE - 1], []).append(index)
            else:
                yield whole_chunk(index, chunk, first_key)

        for sharers in sharers_by_page.values():
            rows = sum(len(chunks[index].tokens) for index in sharers)
            shared_end = self._shared_keys(sharers) if len(sharers) > 1 and rows >= self._least_rows else 0
            if shared_end >= least_end:
                yield Segment(sharers, rows, first_key, shared_end)
                yield from self.segments(sharers, shared_end, levels - 1)
            else:
                for index in sharers:
                    yield whole_chunk(index, chunks[index], first_key)

    def _shared_keys(self, indices: list[int]) -> int:
        """Returns how many leading keys all these chunks have in the same pages, rounded down to the alignment."""
        first, *others = (self._batch.chunks[index] for index in indices)
        shared_pages = first.page_table[: min(chunk.start for chunk in (first, *others)) // PAGE_SIZE]
        for chunk in others:
            shared_pages = shared_pages[: common_prefix(shared_pages, chunk.page_table)]
        return len(shared_pages) * PAGE_SIZE // _KEY_ALIGNMENT * _KEY_ALIGNMENT
