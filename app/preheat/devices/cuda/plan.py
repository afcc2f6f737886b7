"""Cuts a batch's attention into tiles, and packs all that the kernels need to know of the batch into 32-bit words.

A CUDA graph launches the same grids with the same arguments each time, so whatever differs between two steps with the
same number of rows must be in their plans:

    [ header ][ tokens ][ positions ][ slots ][ logit rows ][ convolution records ][ tiles ][ lists ]

The header has the number of tiles, the number of rows to merge, and where those rows are listed. Sections up to the
tiles start at places that depend only on the number of rows. The lists are page tables, and the rows of each segment.

With split-KV, a long range of keys is shared out among several tiles. That, or a cascade, leaves a row with several
partial results, its KV splits, which a second kernel merges.
"""

from array import array
from collections.abc import Sequence
from itertools import accumulate, chain, repeat
from typing import NamedTuple

from preheat.devices.batch import Batch
from preheat.devices.cascade import Cascade, Segment
from preheat.devices.cuda.context import Card
from preheat.devices.cuda.tiling import AttentionTiles, attention_tiles
from preheat.devices.uniform import UniformSpec
from preheat.kv_layout import PAGE_SIZE, pages_for

_HEADER_WORDS = 4
_CONVOLUTION_WORDS = 3
_SECTION_ALIGNMENT = 4  # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
_MIN_SPLIT_KEYS = 256
_MAX_CASCADE_ROWS = 256  # More rows than this fill their tiles, and gain nothing by sharing them.
_PADDING = -1


class _Tile(NamedTuple):
    """Some queries of one segment, and a range of its keys. A query is one head of one row, for each KV head."""

    queries: int
    first_query: int
    row_list: int
    """The segment's rows are listed from this word on, each followed by its first KV split in this segment."""
    page_table: int
    """The page of the sequence's first token would be in this word. Only the segment's own pages are there."""
    first_key: int
    end_key: int
    least_position: int
    split: int
    """The tile writes this one of its rows' KV splits in the segment, or, if this is negative, their results."""


TILE_WORDS = len(_Tile._fields)
MERGE_WORDS = 3
"""A row to merge is listed with its first KV split and their number."""


class Layout(NamedTuple):
    """Says where each section starts, in the plan of a step with so many rows, padding included."""

    rows: int
    logit_rows: int
    tokens_at: int
    positions_at: int
    slots_at: int
    logit_rows_at: int
    convolution_at: int
    tiles_at: int
    tiles: AttentionTiles
    programs: int
    """The attention kernel has this many programs for each KV head."""


class Planner:
    """Makes the plan of each step of one store, and knows how large a plan can get."""

    def __init__(self, card: Card, shape: UniformSpec, max_rows: int, max_sequences: int, pages: int) -> None:
        self._card = card
        self._shape = shape
        row_counts = [1 << power for power in range(max_rows.bit_length())]
        layouts = [self.layout(rows, max_sequences) for rows in row_counts]
        # Splitting stops at a full grid. Beside that, a row has one KV split for each segment that it is in.
        most_split_tiles = max(self._full_grid(layout.tiles) for layout in layouts)
        rows_in_a_tile = max(_ceil_div(layout.tiles.queries, shape.group_size) for layout in layouts)
        cascade_rows = _MAX_CASCADE_ROWS * (Cascade.MAX_LEVELS + 1)
        self.max_splits = most_split_tiles * rows_in_a_tile + cascade_rows
        """The rows of one step have at most this many KV splits together."""
        segment_rows = max_rows + cascade_rows
        self.max_words = (
            self.layout(max_rows, max_sequences).tiles_at
            + (most_split_tiles + segment_rows * shape.group_size) * TILE_WORDS
            + segment_rows * 2
            + max_rows * MERGE_WORDS
            + max_sequences * max(pages, pages_for(max_rows))
        )

    def layout(self, rows: int, logit_rows: int) -> Layout:
        shape = self._shape
        convolution_words = rows * _CONVOLUTION_WORDS if shape.convolution_index else 0
        sizes = [_HEADER_WORDS, rows, rows, rows, logit_rows, convolution_words]
        starts = accumulate(_ceil_div(size, _SECTION_ALIGNMENT) * _SECTION_ALIGNMENT for size in sizes)
        tokens_at, positions_at, slots_at, logit_rows_at, convolution_at, tiles_at = starts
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
            tiles_at,
            tiles,
            programs,
        )

    def plan(self, batch: Batch, layout: Layout) -> bytes:
        segments = self._segments(batch, layout.tiles)
        kv_splits = self._choose_kv_splits(batch, segments, layout.tiles)
        group_size = self._shape.group_size
        tile_count = sum(
            _ceil_div(segment.count_rows(batch) * group_size, layout.tiles.queries) * splits
            for segment, splits in zip(segments, kv_splits, strict=True)
        )
        lists = _Lists(batch, segments, kv_splits, first_word=layout.tiles_at + tile_count * TILE_WORDS)
        tiles = []
        for segment, splits in zip(segments, kv_splits, strict=True):
            tiles += self._cut(batch, segment, splits, lists, layout.tiles)
        # The longest tiles start first, so that they do not hold up the end.
        tiles.sort(key=lambda tile: tile.first_key - tile.end_key)
        merges_at, merges = lists.add_merges()

        words = array("i", [len(tiles), merges, merges_at])
        _add_section(words, layout.tokens_at, batch.tokens, layout.rows, 0)
        _add_section(words, layout.positions_at, batch.positions, layout.rows, _PADDING)
        _add_section(words, layout.slots_at, batch.slot_mapping, layout.rows, 0)
        _add_section(words, layout.logit_rows_at, batch.logit_rows, layout.logit_rows, 0)
        if self._shape.convolution_index:
            records = batch.convolution_records
            _add_section(words, layout.convolution_at, records, layout.rows * _CONVOLUTION_WORDS, _PADDING)
        _add_section(words, layout.tiles_at, list(chain.from_iterable(tiles)), 0, 0)
        return words.tobytes() + lists.words.tobytes()

    def _full_grid(self, tiles: AttentionTiles) -> int:
        """Returns how many tiles, for each KV head, keep the card busy."""
        return max(self._card.multiprocessors * tiles.programs_per_multiprocessor // self._shape.kv_heads, 1)

    def _segments(self, batch: Batch, tiles: AttentionTiles) -> list[Segment]:
        """Returns segments that together cover every key that each row can see. The shortest chunks share theirs."""
        by_length = sorted(range(len(batch.chunks)), key=lambda index: len(batch.chunks[index].tokens))
        rows_so_far = accumulate(len(batch.chunks[index].tokens) for index in by_length)
        sharers = sum(rows <= _MAX_CASCADE_ROWS for rows in rows_so_far)
        alone = [Segment([index], 0, batch.chunks[index].end) for index in by_length[sharers:]]
        return [*Cascade(batch, least_rows=2).segments(by_length[:sharers]), *alone]

    def _choose_kv_splits(self, batch: Batch, segments: list[Segment], tiles: AttentionTiles) -> list[int]:
        """Splits each segment's keys so that the grid is about full, and its programs equally loaded."""
        total_keys = 0  # over all tiles
        for segment in segments:
            row_tiles = _ceil_div(segment.count_rows(batch) * self._shape.group_size, tiles.queries)
            total_keys += row_tiles * segment.keys
        split_keys = max(_ceil_div(total_keys, self._full_grid(tiles)), _MIN_SPLIT_KEYS)
        return [max(segment.keys // split_keys, 1) for segment in segments]

    def _cut(self, batch: Batch, segment: Segment, splits: int, lists: "_Lists", tiles: AttentionTiles) -> list[_Tile]:
        """Returns a segment's tiles."""
        group_size = self._shape.group_size
        row_list = lists.add_rows(segment, splits)
        page_table = lists.add_pages(segment)
        is_merged = lists.is_merged(segment)
        key_blocks = _ceil_div(segment.keys, tiles.keys)
        bounds = [segment.first_key + key_blocks * split // splits * tiles.keys for split in range(splits + 1)]
        queries = segment.count_rows(batch) * group_size
        start = min(batch.chunks[index].start for index in segment.chunks)

        cut = []
        for first_query in range(0, queries, tiles.queries):
            count = min(queries - first_query, tiles.queries)
            least_position, end_key = start, segment.end_key
            if len(segment.chunks) == 1:
                least_position = start + first_query // group_size
                end_key = start + _ceil_div(first_query + count, group_size)
            for split in range(splits):
                keys = (bounds[split], min(bounds[split + 1], end_key))
                written = split if is_merged else _PADDING
                cut.append(_Tile(count, first_query, row_list, page_table, *keys, least_position, written))
        return cut


class _Lists:
    """Writes the lists at a plan's end, and hands each row its KV splits."""

    def __init__(self, batch: Batch, segments: list[Segment], kv_splits: list[int], first_word: int) -> None:
        self.words = array("i")
        self._batch = batch
        self._first_word = first_word
        # All rows of a chunk have the same number of KV splits. Those of one row are consecutive.
        self._splits_per_row = [0] * len(batch.chunks)
        for segment, splits in zip(segments, kv_splits, strict=True):
            for index in segment.chunks:
                self._splits_per_row[index] += splits
        needed = [
            len(rows) * splits if splits > 1 else 0
            for rows, splits in zip(batch.chunk_rows, self._splits_per_row, strict=True)
        ]
        self._first_split = list(accumulate(needed, initial=0))
        self._splits_taken = [0] * len(batch.chunks)

    def is_merged(self, segment: Segment) -> bool:
        return self._splits_per_row[segment.chunks[0]] > 1

    def add_rows(self, segment: Segment, splits: int) -> int:
        """Lists a segment's rows, each with the first of so many more KV splits. Returns where the list starts."""
        start = self._end
        for index in segment.chunks:
            self._add_columns(self._batch.chunk_rows[index], self._splits_of(index, self._splits_taken[index]))
            self._splits_taken[index] += splits
        return start

    def add_pages(self, segment: Segment) -> int:
        """Lists a segment's pages, and returns where a list of all the sequence's pages would have started."""
        first_page = segment.first_key // PAGE_SIZE
        start = self._end - first_page
        pages = self._batch.chunks[segment.chunks[0]].page_table[first_page : pages_for(segment.end_key)]
        self.words.frombytes(array("I", pages).tobytes())
        return start

    def add_merges(self) -> tuple[int, int]:
        """Lists the rows that have several KV splits, and returns where they start, and their number."""
        start = self._end
        for index, splits in enumerate(self._splits_per_row):
            if splits > 1:
                rows = self._batch.chunk_rows[index]
                self._add_columns(rows, self._splits_of(index, 0), [splits] * len(rows))
        return start, (self._end - start) // MERGE_WORDS

    @property
    def _end(self) -> int:
        return self._first_word + len(self.words)

    def _splits_of(self, chunk_index: int, number: int) -> range:
        """Returns, for each of a chunk's rows, the index of its KV split of this number."""
        first = self._first_split[chunk_index] + number
        step = self._splits_per_row[chunk_index]
        return range(first, first + len(self._batch.chunk_rows[chunk_index]) * step, step)

    def _add_columns(self, *columns: Sequence[int]) -> None:
        self.words.extend(chain.from_iterable(zip(*columns, strict=True)))


def _add_section(words: "array[int]", start: int, values: list[int], length: int, padding: int) -> None:
    """Appends values from the word `start` on, and pads them to `length`."""
    words.extend(repeat(0, start - len(words)))
    words.fromlist(values)
    words.extend(repeat(padding, length - len(values)))


def _ceil_div(amount: int, unit: int) -> int:
    return -(-amount // unit)
