"""Cuts a batch's attention into tiles, and packs the batch as shaders/include/plan.wgsl reads it.

Two techniques keep the GPU busy in decode. With cascade attention, sequences that share a prefix read its keys once, in
tiles of the prefill kernel. With split-KV, a long range of keys is shared out among several workgroups. Either leaves a
row with several partial results, its KV splits, which attention_merge.wgsl joins.
"""

import struct
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple, TypeAlias

from preheat.devices.base import MAX_BIASES
from preheat.devices.batch import Batch, SamplingStep
from preheat.devices.cascade import Cascade, within_windows
from preheat.devices.uniform import UniformSpec
from preheat.devices.webgpu.context import WORD_BYTES
from preheat.devices.webgpu.tensors import ceil_div
from preheat.kv_layout import PAGE_SIZE, pages_for

Words: TypeAlias = "array[int]"

_MAX_KV_SPLITS = 64  # of one segment
_LONG_SPLIT_KEYS = 1024
_KEY_ALIGNMENT = 128  # A segment begins at a multiple of this.

# These are the sizes of the plan's records, in words.
_HEADER_WORDS = 7
_ROW_WORDS = 5
_CHUNK_PLACE_WORDS = 3
_TILE = struct.Struct("9I")
_SAMPLING_STEP = struct.Struct("4I4f")


class Tiling(NamedTuple):
    """How one attention kernel wants its work cut up."""

    queries: int
    """One tile has this many queries, each of which is one head of one row."""
    min_split_keys: int
    """One split-KV partition has at least this many keys."""
    full_grid: int
    """So many workgroups keep a large GPU busy."""
    balanced_grid: int
    """Long ranges of keys are split for this larger grid, whose last wave leaves less of the GPU idle."""


_DECODE_TILING = Tiling(queries=4, min_split_keys=128, full_grid=1024, balanced_grid=1024)


class Grid(NamedTuple):
    """The size of one attention kernel's launch, for each KV head."""

    tiles: int
    kv_splits: int


class Plan(NamedTuple):
    """The words that a step's kernels read, and the sizes of their launches."""

    words: Words
    rows: int
    chunks: int
    samples: bool
    """The GPU samples if every sampling step is plain, since sample.wgsl has no sets of tokens and no logprobs."""
    prefill: Grid
    decode: Grid


@dataclass(slots=True)
class _Segment:
    """Some rows' attention over a range of keys, which they all read through one chunk's page table."""

    rows: Sequence[int]
    chunk_index: int
    first_key: int
    end_key: int
    kv_splits: int = 1
    page_table: int = 0
    """This is where the plan's words list the pages of these keys."""


class Planner:
    """Makes the plan of each step of one store, and knows how large a plan can get."""

    def __init__(
        self, shape: UniformSpec, prefill_tiling: Tiling, max_batch_tokens: int, max_sequences: int, pages: int
    ) -> None:
        self._shape = shape
        self._prefill_tiling = prefill_tiling
        # Every row is in one segment, and a decoding row in one more for each level of the cascade.
        max_segment_rows = max_batch_tokens + max_sequences * Cascade.MAX_LEVELS
        queries_in_grids = sum(tiling.balanced_grid * tiling.queries for tiling in (prefill_tiling, _DECODE_TILING))
        self.max_splits = max_segment_rows + ceil_div(queries_in_grids, shape.heads)
        """The rows of one step have at most this many KV splits together."""
        words_per_row = _ROW_WORDS + _CHUNK_PLACE_WORDS + shape.head_size
        words_per_segment_row = 1 + shape.group_size * _TILE.size // WORD_BYTES
        if shape.spec.window:
            # A table covers a chunk and its window. It may name the null page often, and so outgrow a small store.
            pages = pages_for(shape.spec.window + _KEY_ALIGNMENT + max_batch_tokens)
        words_per_sequence = pages + 3 + _SAMPLING_STEP.size // WORD_BYTES + 2 * MAX_BIASES
        self.max_words = (
            _HEADER_WORDS
            + max_batch_tokens * words_per_row
            + max_segment_rows * words_per_segment_row
            + max_sequences * words_per_sequence
        )

    def plan(self, batch: Batch) -> Plan:
        rows = len(batch.tokens)
        segments = self._segments(batch)
        prefill = [segment for segment in segments if len(segment.rows) > 1]
        decode = [segment for segment in segments if len(segment.rows) == 1]
        self._choose_kv_splits(prefill, self._prefill_tiling)
        self._choose_kv_splits(decode, _DECODE_TILING)

        writer = _PlanWriter(batch, segments, self._shape.group_size)
        prefill_tiles = writer.pack_tiles(prefill, self._prefill_tiling)
        decode_tiles = writer.pack_tiles(decode, _DECODE_TILING)
        samples = bool(batch.sampling_steps) and all(step.is_plain for step in batch.sampling_steps)
        sampling_steps = [writer.pack_sampling_step(step) for step in batch.sampling_steps if samples]
        # The sections come in the order of the header's fields.
        writer.add_section(self._shape.rotations(batch.positions).tobytes())
        # Late queries see the most keys. Started first, they do not hold up the end.
        writer.add_section(b"".join(reversed(prefill_tiles)))
        writer.add_section(b"".join(decode_tiles))
        writer.add_section(array("I", batch.logit_rows).tobytes())
        writer.add_section(b"".join(sampling_steps))
        if self._shape.recurrent:
            writer.add_section(array("I", batch.convolution_records).tobytes())
            writer.add_section(array("I", [chunk_rows.start for chunk_rows in batch.chunk_rows]).tobytes())
        else:
            writer.add_section(b"")
            writer.add_section(b"")
        grids = _grid(prefill_tiles, prefill), _grid(decode_tiles, decode)
        return Plan(writer.finish(), rows, len(batch.chunks), samples, *grids)

    def _segments(self, batch: Batch) -> list[_Segment]:
        """Returns segments that together cover every key that each row can see. Only decoding chunks share any."""
        if self._shape.spec.window:
            return [
                _Segment(batch.chunk_rows[index], index, first_key, end_key)
                for (index,), _, first_key, end_key in within_windows(batch, self._shape.spec.window)
            ]
        decodes = []
        prefills = []
        for index, rows in enumerate(batch.chunk_rows):
            if len(rows) == 1:
                decodes.append(index)
            else:
                prefills.append(_Segment(rows, index, 0, batch.chunks[index].end))
        # A shared segment runs on the prefill kernel, which computes a whole tile however few queries it holds.
        least_rows = self._prefill_tiling.queries // 2 // self._shape.group_size + 1
        cascade = [
            _Segment([batch.chunk_rows[index].start for index in chunks], chunks[0], first_key, end_key)
            for chunks, _, first_key, end_key in Cascade(batch, least_rows).segments(decodes)
        ]
        return [*cascade, *prefills]

    def _choose_kv_splits(self, segments: list[_Segment], tiling: Tiling) -> None:
        """Splits each segment's keys so that the kernel's grid is about full, and its workgroups equally loaded."""
        total_work = 0  # in keys, over all tiles and KV heads
        for segment in segments:
            tiles = ceil_div(len(segment.rows) * self._shape.group_size, tiling.queries)
            total_work += tiles * (segment.end_key - segment.first_key) * self._shape.kv_heads
        for segment in segments:
            keys = segment.end_key - segment.first_key
            to_fill_the_gpu = min(keys * tiling.full_grid // total_work, keys // tiling.min_split_keys)
            to_balance_it = min(keys * tiling.balanced_grid // total_work, keys // _LONG_SPLIT_KEYS)
            segment.kv_splits = max(min(max(to_fill_the_gpu, to_balance_it), _MAX_KV_SPLITS), 1)


class _PlanWriter:
    """Lays out one plan's words: the rows, the page tables, the lists that records point to, and then the sections."""

    def __init__(self, batch: Batch, segments: list[_Segment], group_size: int) -> None:
        self._batch = batch
        self._group_size = group_size
        self._header = array("I")
        self._kv_splits = [0] * len(batch.tokens)  # of each row so far
        # The rows' records depend on the tiles, so `finish` fills them in.
        self._words = array("I", bytes(len(batch.tokens) * _ROW_WORDS * WORD_BYTES))
        for segment in segments:
            segment.page_table = len(self._words)
            page_table = batch.chunks[segment.chunk_index].page_table
            self._words.extend(page_table[segment.first_key // PAGE_SIZE : pages_for(segment.end_key)])

    def pack_tiles(self, segments: list[_Segment], tiling: Tiling) -> list[bytes]:
        """Returns the segments' `Tile` records. It writes the lists of their rows, and counts the rows' KV splits."""
        words = self._words
        group_size = self._group_size
        positions = self._batch.positions
        kv_splits = self._kv_splits
        tiles = []
        for segment in segments:
            rows = segment.rows
            for first_query in range(0, len(rows) * group_size, tiling.queries):
                last_query = first_query + tiling.queries - 1
                tile_rows = rows[first_query // group_size : last_query // group_size + 1]
                tile_positions = [positions[row] for row in tile_rows]
                tile = _TILE.pack(
                    len(words),
                    len(rows),
                    first_query,
                    segment.page_table,
                    segment.first_key,
                    min(max(tile_positions), segment.end_key - 1),
                    min(tile_positions),
                    kv_splits[rows[0]],
                    segment.kv_splits,
                )
                tiles.append(tile)
            words.extend(rows)
            for row in rows:
                kv_splits[row] += segment.kv_splits
        return tiles

    def pack_sampling_step(self, step: SamplingStep) -> bytes:
        """Returns the record that sample.wgsl reads. It writes the biased tokens, followed by their biases."""
        biases_start = len(self._words)
        self._words.extend(step.bias)
        self._words.frombytes(array("f", step.bias.values()).tobytes())
        integers = (step.vocabulary, step.top_k, len(step.bias), biases_start)
        return _SAMPLING_STEP.pack(*integers, step.temperature, step.top_p, step.min_p, step.uniform)

    def add_section(self, data: bytes) -> None:
        """Appends a section, and notes its start in the header's next field."""
        self._header.append(len(self._words))
        self._words.frombytes(data)

    def finish(self) -> Words:
        """Fills in the `Row` records, and returns the whole plan."""
        batch = self._batch
        first_splits = accumulate(self._kv_splits, initial=0)
        rows = zip(batch.tokens, batch.slot_mapping, batch.positions, first_splits, self._kv_splits, strict=False)
        self._words[: len(batch.tokens) * _ROW_WORDS] = array("I", chain.from_iterable(rows))
        return self._header + self._words


def _grid(tiles: list[bytes], segments: list[_Segment]) -> Grid:
    return Grid(len(tiles), max((segment.kv_splits for segment in segments), default=0))
