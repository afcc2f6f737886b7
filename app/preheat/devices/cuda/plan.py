"""Cuts a batch's attention into tiles, and packs all that the kernels need to know of the batch into 32-bit words.

A CUDA graph launches the same grids with the same arguments each time, so whatever differs between two steps with the
same number of rows must be in their plans:

    [ header ][ tokens ][ positions ][ slots ][ logit rows ][ recurrent layers ][ lists ][ tiles ][ merges ]

The header has the number of tiles and where they start, and the same for the merges. Sections up to the lists start at
places that depend only on the number of rows. The lists are each segment's pages and rows.

Recurrent layers have the batch's convolution records. DeltaNet has three lists of spans too: all chunks, the long
chunks, and those chunks' blocks.

With split-KV, a long range of keys is shared out among several tiles. That, or a cascade, leaves a row with several
partial results, its KV splits, which a second kernel merges.
"""

from array import array
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate, chain, repeat
from operator import itemgetter
from typing import NamedTuple

from preheat.devices.batch import Batch
from preheat.devices.cascade import Cascade, Segment, whole_chunk, within_windows
from preheat.devices.cuda.context import Card
from preheat.devices.cuda.tiling import DELTA_NET_BLOCK, MAX_SHORT_CHUNK, AttentionTiles, attention_tiles
from preheat.devices.uniform import UniformSpec
from preheat.kv_layout import PAGE_SIZE, pages_for
from preheat.kv_spec import DeltaNetSpec

_HEADER_WORDS = 4
_CONVOLUTION_WORDS = 3
_SECTION_ALIGNMENT = 4  # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
_MIN_SPLIT_KEYS = 256
_MIN_SPLIT_ELEMENTS = 256 * 128  # The keys of larger heads take longer to read, so fewer are worth a KV split.
_MAX_CASCADE_ROWS = 256  # More rows than this fill their tiles, and gain nothing by sharing them.
_PADDING = -1
_WHOLE = -1  # A tile that sees all of its rows' keys writes their results, and no KV split.

TILE_WORDS = 8
"""A tile is some queries of one segment, and a range of its keys. A query is one head of one row, for each KV head.

Its words are the number of its keys, and the first of them; the same for its queries; the least position of its rows;
where its segment's rows are listed, each followed by its first KV split in the segment; where a list of all its
sequence's pages would start, though only the segment's are there; and which KV split it writes, or `_WHOLE`.
"""
MERGE_WORDS = 3
"""A row to merge is listed with its first KV split and their number."""
SPAN_WORDS = 3
"""A span is its first row, its number of rows, and its sequence's state index. A list starts with its length."""


class Layout(NamedTuple):
    """Says where each section starts, in the plan of a step with so many rows, padding included."""

    rows: int
    logit_rows: int
    tokens_at: int
    positions_at: int
    slots_at: int
    logit_rows_at: int
    convolution_at: int
    chunks_at: int
    long_chunks_at: int
    blocks_at: int
    lists_at: int
    tiles: AttentionTiles
    programs: int
    """The attention kernel has this many programs for each KV head."""


class Planner:
    """Makes the plan of each step of one store, and knows how large a plan can get."""

    def __init__(self, card: Card, shape: UniformSpec, max_rows: int, max_sequences: int, pages: int) -> None:
        self._card = card
        self._shape = shape
        self._max_sequences = max_sequences
        self._has_delta_net = isinstance(shape.recurrent, DeltaNetSpec)
        self._min_split_keys = min(_MIN_SPLIT_KEYS, _MIN_SPLIT_ELEMENTS // shape.head_size)
        window = shape.spec.window
        row_counts = [1 << power for power in range(max_rows.bit_length())]
        layouts = [self.layout(rows, max_sequences) for rows in row_counts]
        # Splitting stops at a full grid. Beside that, a row has one KV split for each segment that it is in.
        most_split_tiles = max(self._full_grid(layout.tiles) for layout in layouts)
        rows_in_a_tile = max(_ceil_div(layout.tiles.queries, shape.group_size) for layout in layouts)
        cascade_rows = 0 if window else _MAX_CASCADE_ROWS * (Cascade.MAX_LEVELS + 1)
        self.max_splits = most_split_tiles * rows_in_a_tile + cascade_rows
        """The rows of one step have at most this many KV splits together."""
        segment_rows = max_rows + cascade_rows
        listed_pages = pages_for(window + 2 * max_rows) if window else max(pages, pages_for(max_rows))  # of a sequence
        self.max_words = (
            self.layout(max_rows, max_sequences).lists_at
            + (most_split_tiles + segment_rows * shape.group_size) * TILE_WORDS
            + segment_rows * 2
            + max_rows * MERGE_WORDS
            + max_sequences * listed_pages
        )

    def layout(self, rows: int, logit_rows: int) -> Layout:
        shape = self._shape
        convolution_words = rows * _CONVOLUTION_WORDS if shape.recurrent_index else 0
        chunks = min(rows, self._max_sequences)
        most_spans = [chunks, chunks, chunks + rows // DELTA_NET_BLOCK]
        span_words = [1 + spans * SPAN_WORDS if self._has_delta_net else 0 for spans in most_spans]
        sizes = [_HEADER_WORDS, rows, rows, rows, logit_rows, convolution_words, *span_words]
        starts = accumulate(_ceil_div(size, _SECTION_ALIGNMENT) * _SECTION_ALIGNMENT for size in sizes)
        tokens_at, positions_at, slots_at, logit_rows_at, convolution_at, *span_lists_at, lists_at = starts
        chunks_at, long_chunks_at, blocks_at = span_lists_at
        tiles = attention_tiles(self._card, rows * shape.group_size, shape.head_size)
        # Enough for a full grid of splits, or for one long chunk, beside the tiles of as many sequences as may decode.
        programs = max(self._full_grid(tiles), _ceil_div(rows * shape.group_size, tiles.queries))
        return Layout(
            rows,
            logit_rows,
            tokens_at,
            positions_at,
            slots_at,
            logit_rows_at,
            convolution_at,
            chunks_at,
            long_chunks_at,
            blocks_at,
            lists_at,
            tiles,
            programs,
        )

    def plan(self, batch: Batch, layout: Layout) -> bytes:
        words = array("i", repeat(0, _HEADER_WORDS))
        _add_section(words, layout.positions_at, batch.tokens, 0)
        _add_section(words, layout.slots_at, batch.positions, _PADDING)
        _add_section(words, layout.logit_rows_at, batch.slot_mapping, 0)
        _add_section(words, layout.convolution_at, batch.logit_rows, 0)
        if self._shape.recurrent_index:
            _add_section(words, layout.chunks_at, batch.convolution_records, _PADDING)
        if self._has_delta_net:
            _add_spans(words, batch, layout)

        segments = self._segments(batch)
        kv_splits = self._choose_kv_splits(segments, layout.tiles)
        writer = _AttentionWriter(words, batch, segments, kv_splits)
        tiles: list[tuple[int, ...]] = []
        for segment, splits in zip(segments, kv_splits, strict=True):
            tiles += writer.add_segment(segment, splits, self._shape.group_size, layout.tiles)
        tiles.sort(reverse=True)  # Those with the most keys start first, so that they do not hold up the end.
        merges = writer.merges()

        tiles_at = len(words)
        words.fromlist(list(chain.from_iterable(tiles)))
        words[:_HEADER_WORDS] = array("i", [len(tiles), tiles_at, len(merges) // MERGE_WORDS, len(words)])
        words.fromlist(merges)
        return words.tobytes()

    def _full_grid(self, tiles: AttentionTiles) -> int:
        """Returns how many tiles, for each KV head, keep the card busy."""
        return max(self._card.multiprocessors * tiles.programs_per_multiprocessor // self._shape.kv_heads, 1)

    def _segments(self, batch: Batch) -> list[Segment]:
        """Returns segments that together cover every key that each row can see. The shortest chunks share theirs."""
        if self._shape.spec.window:
            return within_windows(batch, self._shape.spec.window)
        lengths = [len(chunk.tokens) for chunk in batch.chunks]
        by_length = sorted(range(len(lengths)), key=lengths.__getitem__)
        sharers = bisect_right(list(accumulate(sorted(lengths))), _MAX_CASCADE_ROWS)
        alone = [whole_chunk(index, batch.chunks[index]) for index in by_length[sharers:]]
        return [*Cascade(batch, least_rows=2).segments(by_length[:sharers]), *alone]

    def _choose_kv_splits(self, segments: list[Segment], tiles: AttentionTiles) -> list[int]:
        """Splits each segment's keys so that the grid is about full, and its programs equally loaded."""
        group_size = self._shape.group_size
        total_keys = 0  # over all tiles
        for _, rows, first_key, end_key in segments:
            total_keys += _ceil_div(rows * group_size, tiles.queries) * (end_key - first_key)
        split_keys = max(_ceil_div(total_keys, self._full_grid(tiles)), self._min_split_keys)
        return [(segment.end_key - segment.first_key) // split_keys or 1 for segment in segments]


class _AttentionWriter:
    """Appends the segments' lists to a plan's words, and hands each row its KV splits."""

    def __init__(self, words: "array[int]", batch: Batch, segments: list[Segment], kv_splits: list[int]) -> None:
        self._words = words
        self._chunks = batch.chunks
        self._chunk_rows = batch.chunk_rows
        # All rows of a chunk have the same number of KV splits. Those of one row are consecutive.
        self._splits_per_row = [0] * len(batch.chunks)
        for segment, splits in zip(segments, kv_splits, strict=True):
            for index in segment.chunks:
                self._splits_per_row[index] += splits
        needed = [
            len(rows) * splits if splits > 1 else 0
            for rows, splits in zip(batch.chunk_rows, self._splits_per_row, strict=True)
        ]
        self._first_split = list(accumulate(needed, initial=0))  # of each chunk's first row
        self._next_split = self._first_split.copy()

    def add_segment(
        self, segment: Segment, splits: int, group_size: int, size: AttentionTiles
    ) -> list[tuple[int, ...]]:
        """Lists a segment's pages and rows, and returns its tiles."""
        indices, rows, first_key, end_key = segment
        chunk = self._chunks[indices[0]]
        page_table = len(self._words) - first_key // PAGE_SIZE
        pages = chunk.page_table[first_key // PAGE_SIZE : pages_for(end_key)]
        self._words.frombytes(array("I", pages).tobytes())
        row_list = self._add_rows(indices, splits)

        is_merged = self._splits_per_row[indices[0]] > 1
        key_blocks = _ceil_div(end_key - first_key, size.keys)
        queries = rows * group_size
        tiles: list[tuple[int, ...]] = []
        for first_query in range(0, queries, size.queries):
            count = min(queries - first_query, size.queries)
            # The rows of a shared segment all see all of it. Otherwise the last row of the tile sees the most.
            least_position = visible_end = end_key
            if len(indices) == 1:
                least_position = chunk.start + first_query // group_size
                visible_end = chunk.start + _ceil_div(first_query + count, group_size)
            start = first_key
            for split in range(splits):
                stop = first_key + key_blocks * (split + 1) // splits * size.keys
                keys = min(stop, visible_end) - start
                written = split if is_merged else _WHOLE
                tiles.append((keys, start, count, first_query, least_position, row_list, page_table, written))
                start = stop
        return tiles

    def merges(self) -> list[int]:
        """Returns the words of the rows that have several KV splits."""
        words: list[int] = []
        for rows, splits, first_split in zip(self._chunk_rows, self._splits_per_row, self._first_split, strict=False):
            if splits > 1:
                for row in rows:
                    words += (row, first_split + (row - rows.start) * splits, splits)
        return words

    def _add_rows(self, indices: Sequence[int], splits: int) -> int:
        """Lists these chunks' rows, each with the first of so many more KV splits. Returns where the list starts."""
        row_list: list[int] = []
        for index in indices:
            split = self._next_split[index]
            self._next_split[index] += splits
            splits_per_row = self._splits_per_row[index]
            for row in self._chunk_rows[index]:
                row_list += (row, split)
                split += splits_per_row
        self._words.fromlist(row_list)
        return len(self._words) - len(row_list)


def _add_spans(words: "array[int]", batch: Batch, layout: Layout) -> None:
    """Appends DeltaNet's lists. The longest chunks come first, so that they do not hold up the end."""
    chunks = [
        (rows.start, len(rows), chunk.state_index) for rows, chunk in zip(batch.chunk_rows, batch.chunks, strict=True)
    ]
    chunks.sort(key=itemgetter(1), reverse=True)
    long_chunks = [(first_row, rows, state_index) for first_row, rows, state_index in chunks if rows > MAX_SHORT_CHUNK]
    blocks = [
        (first_row + offset, min(rows - offset, DELTA_NET_BLOCK), state_index)
        for first_row, rows, state_index in long_chunks
        for offset in range(0, rows, DELTA_NET_BLOCK)
    ]
    for spans, end in [(chunks, layout.long_chunks_at), (long_chunks, layout.blocks_at), (blocks, layout.lists_at)]:
        _add_section(words, end, [len(spans), *chain.from_iterable(spans)], 0)


def _add_section(words: "array[int]", end: int, values: list[int], padding: int) -> None:
    """Appends values, and pads them up to the word `end`."""
    words.fromlist(values + [padding] * (end - len(words) - len(values)))


def _ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)
