"""A `Region` is this process's mapping of the shared memory through which vLLM offloads its KV."""

import mmap
from collections.abc import Mapping, Sequence

import numpy as np

from preheat.backends.vllm.plugin.layout import Chunk, ChunkLayout
from preheat.kv_layout import Chunks, Rows

# Without this, the first load would stop for a page fault every 4 KiB.
_MAP_FLAGS = mmap.MAP_SHARED | getattr(mmap, "MAP_POPULATE", 0)


class Region:
    """The memory is unmapped once the region has been closed, and the last view of it has gone."""

    def __init__(self, descriptors: Sequence[int], layout: ChunkLayout) -> None:
        """Maps the region's files, of which all but the last have the same size. The caller may then close them."""
        self._layout = layout
        mappings = (mmap.mmap(descriptor, 0, _MAP_FLAGS) for descriptor in descriptors)
        self._segments = [np.frombuffer(mapping, np.uint8).reshape(-1, layout.slot_bytes) for mapping in mappings]
        self._discarded = np.empty(layout.slot_bytes, np.uint8)
        self._extents = {group.number: group.extents for group in layout.groups}

    @property
    def slot_count(self) -> int:
        return sum(map(len, self._segments))

    def memory_of(self, chunks: Sequence[Chunk], slots: Mapping[Chunk, int]) -> Chunks:
        """Returns these chunks' bytes, end to end. What is written to a chunk that has no slot is discarded."""
        views = []
        for chunk in chunks:
            slot = self._slot(slots[chunk]) if chunk in slots else self._discarded
            views += [slot[start:stop] for start, stop in self._extents[chunk.group]]
        return Chunks(views)

    def memory_of_spans(self, slots: Mapping[Chunk, int], start: int, end: int) -> dict[int, Chunks]:
        """Returns the bytes of each span between two positions that has a chunk in a slot, by the span's end."""
        layout = self._layout
        spans = {}
        for span_end in range(layout.span_start(start) + layout.span_tokens, end + 1, layout.span_tokens):
            chunks = layout.span_chunks(span_end)
            if not slots.keys().isdisjoint(chunks):
                spans[span_end] = self.memory_of(chunks, slots)
        return spans

    def close(self) -> None:
        """Gives the memory up now. Otherwise it might wait for the garbage collector, while a new vLLM needs it."""
        self._segments.clear()

    def _slot(self, slot: int) -> Rows:
        segment, row = divmod(slot, len(self._segments[0]))
        chunk: Rows = self._segments[segment][row]
        return chunk
