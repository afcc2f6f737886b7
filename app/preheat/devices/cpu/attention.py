"""Paged attention on the CPU, as a few large matrix products over runs of consecutive pages."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from preheat.devices.base import Floats
from preheat.devices.batch import SequenceChunk
from preheat.kv_layout import PAGE_SIZE, pages_for

_MIN_PAGES_IN_PLACE = 8  # Gathering a shorter run costs less than one more matrix product.
_MAX_QUERIES_AS_VECTORS = 4


class SlotRun(NamedTuple):
    """The slots that hold consecutive positions of a sequence: a slice to read in place, or indices to gather."""

    first_position: int
    slots: slice | NDArray[np.intp]


class KVRun(NamedTuple):
    """One layer's keys and values at consecutive positions, in the shape [2, kv_heads, positions, head_size]."""

    first_position: int
    kv: Floats


def slot_runs(chunk: SequenceChunk) -> list[SlotRun]:
    """Cuts a page table into long runs of consecutive pages, and the scattered stretches between them."""
    pages = np.array(chunk.page_table[: pages_for(chunk.end)])
    breaks = np.array([0, *np.flatnonzero(np.diff(pages) != 1) + 1, len(pages)])
    is_long = np.diff(breaks) >= _MIN_PAGES_IN_PLACE
    cuts = sorted({0, len(pages), *breaks[:-1][is_long], *breaks[1:][is_long]})
    runs = []
    for first_page, end_page in pairwise(cuts):
        run_pages = pages[first_page:end_page]
        start = first_page * PAGE_SIZE
        end = min(end_page * PAGE_SIZE, chunk.end)
        slots = (run_pages[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()[: end - start]
        is_consecutive = (np.diff(run_pages) == 1).all()
        runs.append(SlotRun(start, slice(slots[0], slots[-1] + 1) if is_consecutive else slots))
    return runs


def kv_runs(layer_kv: Floats, runs: Sequence[SlotRun]) -> list[KVRun]:
    """Takes a sequence's runs out of one layer's KV, which has the shape [2, kv_heads, slots, head_size]."""
    return [KVRun(run.first_position, layer_kv[:, :, run.slots]) for run in runs]


def apply_rope(heads: Floats, rotations: Floats, out: Floats) -> None:
    """Rotates [rows, heads, head_size] into `out`, pairing dimension i with i + head_size / 2."""
    cosine = rotations[:, None, 0]
    sine = rotations[:, None, 1]
    half = heads.shape[2] // 2
    low = heads[:, :, :half]
    high = heads[:, :, half:]
    np.subtract(low * cosine, high * sine, out=out[:, :, :half])
    np.add(high * cosine, low * sine, out=out[:, :, half:])


def causal_attention(queries: Floats, first_position: int, runs: Sequence[KVRun], window: int | None) -> Floats:
    """Returns the attention of one sequence's scaled queries, in their shape: [rows, kv_heads, group, head_size]."""
    rows, kv_heads, group_size, head_size = queries.shape
    first_key = max(first_position + 1 - window, 0) if window else 0
    end_key = first_position + rows
    visible = []  # for each run that a query can see: its columns among the scores, and its KV
    for start, kv in runs:
        low = max(start, first_key)
        high = min(start + kv.shape[2], end_key)
        if low < high:
            visible.append((slice(low - first_key, high - first_key), kv[:, :, low - start : high - start]))

    # All the queries that share a KV head go into one matrix product.
    stacked = queries.transpose(1, 0, 2, 3).reshape(kv_heads, rows * group_size, head_size)
    scores = np.empty((kv_heads, rows * group_size, end_key - first_key), np.float32)
    for columns, (keys, _) in visible:
        _matmul_by_head(stacked, keys.transpose(0, 2, 1), scores[:, :, columns])
    if rows > 1:
        # Only the last `rows` keys can follow a query, and only the first `rows` can lie outside its window.
        positions = np.arange(first_position, end_key)
        query_positions = positions.repeat(group_size)[:, None]
        np.copyto(scores[:, :, -rows:], -np.inf, where=positions > query_positions)
        if window:
            oldest_keys = np.arange(first_key, first_key + rows)
            np.copyto(scores[:, :, :rows], -np.inf, where=oldest_keys <= query_positions - window)
    scores -= scores.max(axis=2, keepdims=True)
    np.exp(scores, out=scores)

    result = np.zeros(stacked.shape, np.float32)
    for columns, (_, values) in visible:
        result += _matmul_by_head(scores[:, :, columns], values, np.empty_like(result))
    result /= scores.sum(axis=2, keepdims=True)
    return result.reshape(kv_heads, rows, group_size, head_size).transpose(1, 0, 2, 3)


def _matmul_by_head(left: Floats, right: Floats, out: Floats) -> Floats:
    """Computes `left @ right` for each head.

    BLAS packs `right` before a matrix product, which a few rows do not repay, so those are multiplied as vectors.
    """
    if left.shape[1] <= _MAX_QUERIES_AS_VECTORS:
        np.matmul(left[:, :, None], right[:, None], out=out[:, :, None])
    else:
        np.matmul(left, right, out=out)
    return out
