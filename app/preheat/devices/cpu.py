"""The CPU device: NumPy and its BLAS, in float32."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from preheat.devices.base import (
    PAGE_SIZE,
    Attention,
    AttentionShape,
    Batch,
    Device,
    Floats,
    Norm,
    Span,
    Step,
    Store,
    Weights,
)
from preheat.errors import OutOfDeviceMemory
from preheat.memory import available_memory

_QUERY_BLOCK = 64  # keeps a block's scores in the CPU's cache, and skips most of the masked triangle
_SHORT_RUN = 8  # in pages; below it, gathering costs less than one more matrix product
_FLOAT16_MAX = 65504.0


@dataclass(frozen=True)
class CpuMatrix:
    weights: Floats
    bias: Floats | None
    gated: bool = False

    def __call__(self, x: Floats) -> Floats:
        y = x @ self.weights.T
        if self.bias is not None:
            y += self.bias
        if not self.gated:
            return y
        gate, up = np.split(y, 2, axis=1)
        result: Floats = np.negative(gate)
        with np.errstate(over="ignore"):  # silu's limit, 0, is what dividing by infinity gives
            np.exp(result, out=result)
        result += 1
        np.divide(gate, result, out=result)
        result *= up
        return result


class CpuDevice(Device[Floats, CpuMatrix, Floats]):
    name = "cpu"
    max_rows = 512
    kv_element_bytes = 4  # widening float16 at every step would cost more than the whole model

    def room_for_pages(self, parameters: int) -> int:
        return (available_memory() - parameters * 4) // 2

    def matrix(self, weights: Weights, bias: Weights | None = None) -> CpuMatrix:
        return CpuMatrix(self.vector(weights), None if bias is None else self.vector(bias))

    def gated_matrix(self, weights: Weights, bias: Weights | None = None) -> CpuMatrix:
        plain = self.matrix(weights, bias)
        return CpuMatrix(plain.weights, plain.bias, gated=True)

    def vector(self, weights: Weights) -> Floats:
        return weights.astype(np.float32)

    def store(self, shape: AttentionShape, pages: int) -> "CpuStore":
        try:
            return CpuStore(shape, pages)
        except MemoryError as error:
            raise OutOfDeviceMemory(str(error)) from error

    def linear(self, x: Floats, matrix: CpuMatrix, norm: Norm[Floats]) -> Floats:
        return matrix(_rms_norm(x, norm.gain, norm.epsilon))

    def add_linear(self, residual: Floats, x: Floats, matrix: CpuMatrix) -> None:
        residual += matrix(x)

    def upload(self, rows: Floats) -> Floats:
        return rows

    def download(self, *tensors: Floats) -> list[Floats]:
        return list(tensors)


class CpuStore(Store[Floats, CpuMatrix, Floats]):
    def __init__(self, shape: AttentionShape, pages: int) -> None:
        self.shape = shape
        self.pages = pages
        # Slots come second to last, so that consecutive pages are one matrix that BLAS reads in place.
        self.kv = np.zeros((shape.layers, 2, shape.kv_heads, pages * PAGE_SIZE, shape.head_size), np.float32)

    def step(self, batch: Batch) -> "CpuStep":
        return CpuStep(self, batch)

    def copy_page(self, source: int, target: int) -> None:
        by_page = self.kv.reshape(-1, self.pages, PAGE_SIZE * self.shape.head_size)
        by_page[:, target] = by_page[:, source]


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
        shape = self._store.shape
        heads = qkv.reshape(len(qkv), -1, shape.head_size)
        rotated = heads[:, : -shape.kv_heads]
        if norm := attention.head_norm:
            gain = np.repeat(norm.gain, (shape.heads, shape.kv_heads), axis=0)
            rotated[:] = _rms_norm(rotated, gain, norm.epsilon)
        _rotate(rotated, self._batch.rotations)

        kv = self._store.kv[attention.layer]
        new = heads[:, shape.heads :].clip(-_FLOAT16_MAX, _FLOAT16_MAX).astype(np.float16)
        kv[:, :, self._slots] = new.reshape(len(qkv), 2, shape.kv_heads, -1).transpose(1, 2, 0, 3)

        queries = heads[:, : shape.heads] * np.float32(shape.head_size**-0.5)
        queries = queries.reshape(len(qkv), shape.kv_heads, shape.group, -1)
        result = np.empty_like(queries)
        row = 0
        for span, runs in zip(self._batch.spans, self._runs, strict=True):
            pieces = [(run.start, kv[:, :, run.slots]) for run in runs]
            for position in range(span.start, span.end, _QUERY_BLOCK):
                rows = slice(row, row + min(_QUERY_BLOCK, span.end - position))
                result[rows] = _attend(queries[rows], position, pieces, attention.window)
                row = rows.stop
        return result.reshape(len(qkv), -1)

    def pick(self, x: Floats) -> Floats:
        return x[self._batch.picks]


def _runs(span: Span) -> list[_Run]:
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


def _attend(queries: Floats, position: int, pieces: Sequence[tuple[int, Floats]], window: int | None) -> Floats:
    """Attention of [rows, kv_heads, group, head_size], from `position` on, over (first position, KV)."""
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
        np.matmul(stacked, keys.transpose(0, 2, 1), out=scores[:, :, columns])
    if rows > 1:
        own = np.arange(position, end).repeat(group)[:, None]
        np.copyto(scores[:, :, -rows:], -np.inf, where=np.arange(position, end) > own)
        if window:
            np.copyto(scores[:, :, :rows], -np.inf, where=np.arange(begin, begin + rows) <= own - window)
    scores -= scores.max(axis=2, keepdims=True)
    np.exp(scores, out=scores)

    result = np.zeros_like(stacked)
    for columns, (_, values) in seen:
        result += scores[:, :, columns] @ values
    result /= scores.sum(axis=2, keepdims=True)
    return result.reshape(kv_heads, rows, group, size).transpose(1, 0, 2, 3)


def _rms_norm(x: Floats, gain: Floats, epsilon: float) -> Floats:
    result: Floats = x / np.sqrt(np.vecdot(x, x)[..., None] / x.shape[-1] + epsilon)
    result *= gain
    return result


def _rotate(heads: Floats, rotations: Floats) -> None:
    cosine, sine = rotations[:, None, 0], rotations[:, None, 1]
    half = heads.shape[2] // 2
    low, high = heads[:, :, :half], heads[:, :, half:]
    low[:], high[:] = low * cosine - high * sine, high * cosine + low * sine
