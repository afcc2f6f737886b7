"""The CPU's operations that depend on the batch."""

from functools import partial
from typing import NamedTuple

import numpy as np

from preheat.devices.base import Floats, Norm, Step
from preheat.devices.batch import Batch
from preheat.devices.cpu.attention import apply_rope, causal_attention, kv_runs, slot_runs
from preheat.devices.cpu.cores import Cores
from preheat.devices.cpu.linear import CpuMatrix, rms_norm
from preheat.devices.uniform import UniformSpec

_MAX_QUERY_BLOCK = 64  # Such a block's scores stay in the CPU's cache, and most of the masked triangle is skipped.
_FLOAT16_MAX = 65504.0


class _QueryBlock(NamedTuple):
    """Consecutive rows of one sequence, whose attention one thread computes."""

    rows: slice
    first_position: int
    chunk_index: int


class CpuStep(Step[Floats, CpuMatrix, Floats]):
    """Computes one batch on the arrays of a `CpuStore`."""

    def __init__(self, batch: Batch, shape: UniformSpec, kv: Floats, rolling_buffers: Floats, cores: Cores) -> None:
        self._batch = batch
        self._shape = shape
        self._kv = kv
        self._rolling_buffers = rolling_buffers
        self._cores = cores
        self._slot_mapping = np.array(batch.slot_mapping)
        self._slot_runs = [slot_runs(chunk) for chunk in batch.chunks]
        self._query_blocks = _query_blocks(batch, cores)
        self._rotations = shape.rotations(batch.positions)

    def embed(self, table: CpuMatrix) -> Floats:
        return table.weights[self._batch.tokens]

    def attention(self, qkv: Floats, layer: int, head_norm: Norm[Floats] | None = None) -> Floats:
        shape = self._shape
        rows = len(qkv)
        heads = qkv.reshape(rows, shape.heads + 2 * shape.kv_heads, shape.head_size)
        rotated = np.empty((rows, shape.heads + shape.kv_heads, shape.head_size), np.float32)
        self._cores.run(partial(self._rotate_and_cache, heads, rotated, layer, head_norm), self._cores.split(rows))

        queries = rotated[:, : shape.heads].reshape(rows, shape.kv_heads, shape.group_size, shape.head_size)
        window = shape.spec.attention_layers[layer].window
        layer_kv = self._kv[shape.attention_index[layer]]
        kv_by_chunk = [kv_runs(layer_kv, runs) for runs in self._slot_runs]
        result = np.empty(queries.shape, np.float32)

        def attend(block: _QueryBlock) -> None:
            runs = kv_by_chunk[block.chunk_index]
            result[block.rows] = causal_attention(queries[block.rows], block.first_position, runs, window)

        self._cores.run(attend, self._query_blocks)
        return result.reshape(rows, -1)

    def _rotate_and_cache(
        self, heads: Floats, rotated: Floats, layer: int, head_norm: Norm[Floats] | None, rows: slice
    ) -> None:
        """For some rows, fills `rotated` with the scaled queries and the keys, and stores the keys and values."""
        shape = self._shape
        queries_and_keys = heads[rows, : -shape.kv_heads]
        if head_norm:
            gain = np.repeat(head_norm.gain, (shape.heads, shape.kv_heads), axis=0)
            queries_and_keys = rms_norm(queries_and_keys, gain, head_norm.epsilon)
        apply_rope(queries_and_keys, self._rotations[rows], out=rotated[rows])
        rotated[rows, : shape.heads] *= shape.spec.attention_layers[layer].score_scale

        new_kv = np.concatenate([rotated[rows, shape.heads :], heads[rows, -shape.kv_heads :]], axis=1)
        rounded = new_kv.clip(-_FLOAT16_MAX, _FLOAT16_MAX, out=new_kv).astype(np.float16)
        by_head = rounded.reshape(len(rounded), 2, shape.kv_heads, shape.head_size).transpose(1, 2, 0, 3)
        self._kv[shape.attention_index[layer]][:, :, self._slot_mapping[rows]] = by_head

    def short_conv(self, inputs: Floats, layer: int, taps: Floats) -> Floats:
        before, after, signal = np.split(inputs, 3, axis=1)
        *weights, bias = taps
        gated = before * signal
        convolved = np.empty_like(signal)
        for chunk, rows in zip(self._batch.chunks, self._batch.chunk_rows, strict=True):
            buffer = self._rolling_buffers[chunk.state_index, self._shape.convolution_index[layer]]
            history = np.concatenate([buffer, gated[rows.start : rows.stop]])
            products = (weight * history[tap : tap + len(rows)] for tap, weight in enumerate(weights))
            convolved[rows.start : rows.stop] = sum(products, bias)
            buffer[:] = history[len(rows) :]
        return convolved * after

    def select_rows(self, x: Floats) -> Floats:
        return x[self._batch.logit_rows]


def _query_blocks(batch: Batch, cores: Cores) -> list[_QueryBlock]:
    """Cuts each chunk's rows into blocks, small enough that every thread gets one."""
    blocks = []
    for index, (chunk, rows) in enumerate(zip(batch.chunks, batch.chunk_rows, strict=True)):
        rows_per_thread = max(part.stop - part.start for part in cores.split(len(rows)))
        block_size = min(rows_per_thread, _MAX_QUERY_BLOCK)
        for first_row in rows[::block_size]:
            block_rows = slice(first_row, min(first_row + block_size, rows.stop))
            blocks.append(_QueryBlock(block_rows, chunk.start + first_row - rows.start, index))
    # Late queries see the most keys. Started first, they do not hold up the end.
    return blocks[::-1]
