"""Cuts a batch into workgroups of attention, and packs it as shaders/include/plan.wgsl reads it."""

from dataclasses import dataclass
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from preheat.devices.base import MAX_SEQUENCES, PAGE_SIZE, AttentionShape, Batch

EXTRA_PARTS = 4096
"""Room for parts of attention, beyond one for each row."""

_DECODE_QUERIES, _DECODE_KEYS, _PREFILL_KEYS = 4, 128, 256  # the last two: the fewest keys worth a part
_FULL_GRID = 1024  # workgroups that keep a large GPU busy
_MAX_PARTS = 64
_TILE_WORDS = 5


@dataclass(frozen=True)
class Grid:
    tiles: int
    parts: int


@dataclass(frozen=True)
class Plan:
    words: NDArray[np.uint32]
    prefill: Grid
    decode: Grid


def plan_capacity(shape: AttentionShape, max_rows: int, pages: int) -> int:
    """The most words that a plan can take."""
    tiles = max_rows * shape.group
    return 4 + max_rows * (4 + shape.head_size) + tiles * _TILE_WORDS + MAX_SEQUENCES * (pages + 1)


def make_plan(batch: Batch, shape: AttentionShape, prefill_queries: int) -> Plan:
    """Few queries over many keys would leave the GPU idle, so their keys are shared out in parts."""
    counts = np.array([len(span.tokens) for span in batch.spans])
    starts = np.array([span.start for span in batch.spans])
    decoding = counts == 1
    queries = np.where(decoding, _DECODE_QUERIES, prefill_queries)
    tile_counts = -(-counts * shape.group // queries)

    # The two kernels run one after the other, so each should fill the GPU alone.
    rivals = np.where(decoding, tile_counts[decoding].sum(), tile_counts[~decoding].sum()) * shape.kv_heads
    worthwhile = -(-(starts + counts) // np.where(decoding, _DECODE_KEYS, _PREFILL_KEYS))
    room = 1 + EXTRA_PARTS // 2 // np.where(decoding, decoding.sum(), counts[~decoding].sum())
    parts = np.minimum.reduce([-(-_FULL_GRID // rivals), worthwhile, room]).clip(max=_MAX_PARTS)
    row_parts = parts.repeat(counts)
    rows = np.column_stack([batch.tokens, batch.slots, _offsets(row_parts), row_parts])

    table_sizes = -(-(starts + counts) // PAGE_SIZE)
    tables = [span.pages[:size] for span, size in zip(batch.spans, table_sizes, strict=True)]
    owner = np.arange(len(counts)).repeat(tile_counts)
    first_query = (np.arange(len(owner)) - _offsets(tile_counts)[owner]) * queries[owner]
    by_span = np.column_stack([_offsets(counts), counts, starts, rows.size + _offsets(table_sizes)])
    tiles = np.column_stack([by_span[owner], first_query])
    # Late queries see the most keys. Started first, they do not hold up the end.
    prefill, decode = tiles[~decoding[owner]][::-1], tiles[decoding[owner]]

    sections = [
        rows,
        np.fromiter(chain.from_iterable(tables), np.uint32, table_sizes.sum()),
        batch.rotations.view(np.uint32),
        prefill,
        decode,
        np.array(batch.picks),
    ]
    header = _offsets(np.array([section.size for section in sections]))[2:]
    return Plan(
        np.concatenate([header, *sections], axis=None, dtype=np.uint32, casting="unsafe"),
        Grid(len(prefill), int(parts[~decoding].max(initial=0))),
        Grid(len(decode), int(parts[decoding].max(initial=0))),
    )


def _offsets(sizes: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.cumsum(sizes) - sizes
