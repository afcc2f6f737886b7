"""The CPU's paged store, and attention over it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from preheat.devices.base import (
    MAX_SEQUENCES,
    PAGE_SIZE,
    Attention,
    AttentionShape,
    Batch,
    Bytes,
    Convolution,
    Floats,
    KVStore,
    ModelOutput,
    SequenceChunk,
    Step,
)
from preheat.devices.cpu.cores import Cores
from preheat.devices.cpu.linear import CpuMatrix, rms_norm

_QUERY_BLOCK = 64  # keeps a block's scores in the CPU's cache, and skips most of the masked triangle
_SHORT_RUN = 8  # in pages; below it, gathering costs less than one more matrix product
_FEW_QUERIES = 4
_FLOAT16_MAX = 65504.0

_Pieces = Sequence[tuple[int, Floats]]
"""A sequence's KV in one layer: first positions, each with [2, kv_heads, positions, head_size] from there on."""


class CpuStore(KVStore[Floats, CpuMatrix, Floats]):
    def __init__(self, shape: AttentionShape, pages: int, cores: Cores) -> None:
        self.cores = cores
        self.shape = shape
        self.pages = pages
        # Slots come second to last, so that consecutive pages are one matrix that BLAS reads in place.
        self.kv = np.zeros((shape.layers, 2, shape.kv_heads, pages * PAGE_SIZE, shape.head_size), np.float32)
        own = shape.convolutions
        self.buffers = np.zeros((MAX_SEQUENCES, own.layers, own.taps - 1, own.width) if own else 0, np.float32)

    def step(self, batch: Batch) -> "CpuStep":
        batch.meanwhile()
        self.cores.expect(len(batch.tokens))
        return CpuStep(self, batch)

    def copy_page(self, source: int, target: int) -> None:
        by_page = self.kv.reshape(-1, self.pages, PAGE_SIZE * self.shape.head_size)
        by_page[:, target] = by_page[:, source]

    def read_pages(self, pages: Sequence[int], widths: Sequence[int]) -> Callable[[], list[Bytes]]:
        copies = [self._by_token(page, width).copy() for page, width in zip(pages, widths, strict=True)]
        return lambda: [_narrow(copy.reshape(len(copy), -1)) for copy in copies]

    def write_pages(self, pages: Sequence[int], rows: Sequence[Bytes]) -> None:
        for page, own in zip(pages, rows, strict=True):
            held = self._by_token(page, len(own))
            held[:] = own.view("<f2").reshape(held.shape)

    def read_state(self, slot: int) -> bytes:
        return bytes(self.buffers[slot].data)

    def write_state(self, slot: int, state: bytes) -> None:
        self.buffers[slot].flat = np.frombuffer(state, np.float32)

    def _by_token(self, page: int, width: int) -> Floats:
        return np.moveaxis(self.kv[:, :, :, page * PAGE_SIZE : page * PAGE_SIZE + width], 3, 0)


def _narrow(values: Floats) -> Bytes:
    rows = np.empty((len(values), values.shape[1] * 2), np.uint8)
    rows.view("<f2")[:] = values
    return rows


@dataclass(frozen=True)
class _Run:
    """Consecutive positions of a sequence, and the slots that hold them."""

    start: int
    end: int
    slots: slice | NDArray[np.intp]


class CpuStep(Step[Floats, CpuMatrix, Floats]):
    def __init__(self, store: CpuStore, batch: Batch) -> None:
        self._store = store
        self._batch = batch
        self._slots = np.array(batch.slots)
        self._runs = [_runs(span) for span in batch.spans]

    def embed(self, table: CpuMatrix) -> Floats:
        return table.weights[self._batch.tokens]

    def attend(self, qkv: Floats, attention: Attention[Floats]) -> Floats:
        shape, cores = self._store.shape, self._store.cores
        heads = qkv.reshape(len(qkv), -1, shape.head_size)
        cores.run(partial(self._reshape_and_cache, heads, attention), cores.split(len(qkv)))

        kv = self._store.kv[attention.layer]
        queries = heads[:, : shape.heads].reshape(len(qkv), shape.kv_heads, shape.group, -1)
        result = np.empty(queries.shape, np.float32)
        blocks, row = [], 0
        for span, runs in zip(self._batch.spans, self._runs, strict=True):
            pieces = [(run.start, kv[:, :, run.slots]) for run in runs]
            size = min(_QUERY_BLOCK, max(part.stop - part.start for part in cores.split(len(span.tokens))))
            for position in range(span.start, span.end, size):
                rows = slice(row, row + min(size, span.end - position))
                blocks.append((rows, position, pieces))
                row = rows.stop

        def attend_block(block: tuple[slice, int, _Pieces]) -> None:
            rows, position, pieces = block
            result[rows] = _attend(queries[rows], position, pieces, attention.window)

        cores.run(attend_block, blocks[::-1])  # the longest first
        return result.reshape(len(qkv), -1)

    def _reshape_and_cache(self, all_heads: Floats, attention: Attention[Floats], rows: slice) -> None:
        shape, heads = self._store.shape, all_heads[rows]
        rotated = heads[:, : -shape.kv_heads]
        if norm := attention.head_norm:
            gain = np.repeat(norm.gain, (shape.heads, shape.kv_heads), axis=0)
            rotated[:] = rms_norm(rotated, gain, norm.epsilon)
        _rotate(rotated, self._batch.rotations[rows])
        heads[:, : shape.heads] *= shape.head_size**-0.5
        new = heads[:, shape.heads :].clip(-_FLOAT16_MAX, _FLOAT16_MAX).astype(np.float16)
        by_head = new.reshape(len(heads), 2, shape.kv_heads, -1).transpose(1, 2, 0, 3)
        self._store.kv[attention.layer][:, :, self._slots[rows]] = by_head

    def convolve(self, inputs: Floats, convolution: Convolution[Floats]) -> Floats:
        before, after, signal = np.split(inputs, 3, axis=1)
        *taps, bias = convolution.taps
        gated, result, row = before * signal, np.empty_like(signal), 0
        for span in self._batch.spans:
            count, buffer = len(span.tokens), self._store.buffers[span.slot, convolution.layer]
            history = np.concatenate([buffer, gated[row : row + count]])
            result[row : row + count] = sum((tap * history[at : at + count] for at, tap in enumerate(taps)), bias)
            buffer[:], row = history[count:], row + count
        return result * after

    def pick(self, x: Floats) -> Floats:
        return x[self._batch.picks]

    def finish(self, picked: tuple[Floats, Floats] | None) -> ModelOutput:
        return ModelOutput(*map(list, picked or ()))


def _runs(span: SequenceChunk) -> list[_Run]:
    """Cut a page table into long runs of consecutive pages, and the scattered stretches between them."""
    pages = np.array(span.pages[: -(-span.end // PAGE_SIZE)])
    edges = np.array([0, *np.flatnonzero(np.diff(pages) != 1) + 1, len(pages)])
    long = np.diff(edges) >= _SHORT_RUN
    runs = []
    for first, last in pairwise(sorted({0, len(pages), *edges[:-1][long], *edges[1:][long]})):
        start, end = first * PAGE_SIZE, min(last * PAGE_SIZE, span.end)
        slots = (pages[first:last, None] * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel()[: end - start]
        in_place = (np.diff(pages[first:last]) == 1).all()
        runs.append(_Run(start, end, slice(slots[0], slots[-1] + 1) if in_place else slots))
    return runs


def _attend(queries: Floats, position: int, pieces: _Pieces, window: int | None) -> Floats:
    """Attention of [rows, kv_heads, group, head_size], from `position` on."""
    rows, kv_heads, group, size = queries.shape
    begin, end = max(position + 1 - window, 0) if window else 0, position + rows
    seen = []
    for start, kv in pieces:
        low, high = max(start, begin), min(start + kv.shape[2], end)
        if low < high:
            seen.append((slice(low - begin, high - begin), kv[:, :, low - start : high - start]))

    stacked = queries.transpose(1, 0, 2, 3).reshape(kv_heads, rows * group, size)
    scores = np.empty((kv_heads, rows * group, end - begin), np.float32)
    for columns, (keys, _) in seen:
        _multiply(stacked, keys.transpose(0, 2, 1), scores[:, :, columns])
    if rows > 1:
        own = np.arange(position, end).repeat(group)[:, None]
        np.copyto(scores[:, :, -rows:], -np.inf, where=np.arange(position, end) > own)
        if window:
            np.copyto(scores[:, :, :rows], -np.inf, where=np.arange(begin, begin + rows) <= own - window)
    scores -= scores.max(axis=2, keepdims=True)
    np.exp(scores, out=scores)

    result = np.zeros(stacked.shape, np.float32)
    for columns, (_, values) in seen:
        result += _multiply(scores[:, :, columns], values, np.empty_like(result))
    result /= scores.sum(axis=2, keepdims=True)
    return result.reshape(kv_heads, rows, group, size).transpose(1, 0, 2, 3)


def _multiply(a: Floats, b: Floats, out: Floats) -> Floats:
    """`a @ b` for each head. BLAS packs `b` before a matrix product, which a few rows do not repay."""
    if a.shape[1] <= _FEW_QUERIES:
        np.matmul(a[:, :, None], b[:, None], out=out[:, :, None])
    else:
        np.matmul(a, b, out=out)
    return out


def _rotate(heads: Floats, rotations: Floats) -> None:
    cosine, sine = rotations[:, None, 0], rotations[:, None, 1]
    half = heads.shape[2] // 2
    low, high = heads[:, :, :half], heads[:, :, half:]
    low[:], high[:] = low * cosine - high * sine, high * cosine + low * sine
