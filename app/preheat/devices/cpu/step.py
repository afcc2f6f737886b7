"""The CPU's operations that depend on the batch."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from preheat.devices.base import Bytes, DeltaNetWeights, Floats, Norm, Step
from preheat.devices.batch import Batch
from preheat.devices.cpu.attention import apply_rope, causal_attention, kv_runs, slot_runs
from preheat.devices.cpu.cores import Cores
from preheat.devices.cpu.linear import CpuMatrix, rms_norm
from preheat.devices.cpu.recurrent import causal_convolution, delta_net
from preheat.devices.uniform import UniformSpec
from preheat.kv_spec import DeltaNetSpec

_MAX_QUERY_BLOCK = 64  # Such a block's scores stay in the CPU's cache, and most of the masked triangle is skipped.
_FLOAT16_MAX = 65504.0


class _QueryBlock(NamedTuple):
    """Consecutive rows of one sequence, whose attention one thread computes."""

    rows: slice
    first_position: int
    chunk_index: int


class CpuStep(Step[Floats, CpuMatrix, Floats]):
    """Computes one batch on the arrays of a `CpuStore`."""

    def __init__(
        self, batch: Batch, shape: UniformSpec, kv: Floats, states: Bytes, in_windows: "CpuStep | None", cores: Cores
    ) -> None:
        self._batch = batch
        self._shape = shape
        self._kv = kv
        self._states = states
        self._in_windows = in_windows
        self._cores = cores
        self._slot_mapping = np.array(batch.slot_mapping)
        self._slot_runs = [slot_runs(chunk) for chunk in batch.chunks]
        self._query_blocks = _query_blocks(batch, cores)
        self._rotations = shape.rotations(batch.positions)

    def embed(self, table: CpuMatrix) -> Floats:
        return table.weights[self._batch.tokens]

    def attention(
        self, qkv: Floats, layer: int, head_norm: Norm[Floats] | None = None, *, queries_only: bool = False
    ) -> Floats:
        shape = self._shape
        if self._in_windows and layer not in shape.attention_index:
            return self._in_windows.attention(qkv, layer, head_norm, queries_only=queries_only)
        rows = len(qkv)
        new_kv_heads = 0 if queries_only else shape.kv_heads
        heads = qkv.reshape(rows, shape.heads + 2 * new_kv_heads, shape.head_size)
        rotated = np.empty((rows, shape.heads + new_kv_heads, shape.head_size), np.float32)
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
        new_kv_heads = rotated.shape[1] - shape.heads
        queries_and_keys, values = np.split(heads[rows], [shape.heads + new_kv_heads], axis=1)
        if head_norm:
            gain = np.repeat(head_norm.gain[:2], (shape.heads, new_kv_heads)[: len(head_norm.gain)], axis=0)
            queries_and_keys = rms_norm(queries_and_keys, gain, head_norm.epsilon)
            if len(head_norm.gain) == 3:
                values = rms_norm(values, head_norm.gain[2], head_norm.epsilon)
        apply_rope(queries_and_keys, self._rotations[rows], out=rotated[rows])
        rotated[rows, : shape.heads] *= shape.spec.attention_layers[layer].score_scale
        if not new_kv_heads:
            return

        new_kv = np.concatenate([rotated[rows, shape.heads :], values], axis=1)
        rounded = new_kv.clip(-_FLOAT16_MAX, _FLOAT16_MAX, out=new_kv).astype(np.float16)
        by_head = rounded.reshape(len(rounded), 2, shape.kv_heads, shape.head_size).transpose(1, 2, 0, 3)
        self._kv[shape.attention_index[layer]][:, :, self._slot_mapping[rows]] = by_head

    def short_conv(self, inputs: Floats, layer: int, taps: Floats) -> Floats:
        before, after, signal = np.split(inputs, 3, axis=1)
        gated = before * signal
        convolved = np.empty_like(signal)
        for rows, [rolling_buffer] in self._states_by_rows(layer):
            convolved[rows] = causal_convolution(gated[rows], taps[:-1], rolling_buffer) + taps[-1]
        return convolved * after

    def delta_net(self, inputs: Floats, gates: Floats, layer: int, weights: DeltaNetWeights[Floats]) -> Floats:
        spec = self._shape.recurrent
        assert isinstance(spec, DeltaNetSpec)
        result = np.empty((len(inputs), spec.value_width), np.float32)
        for rows, [rolling_buffer, memory] in self._states_by_rows(layer):
            result[rows] = delta_net(spec, inputs[rows], gates[rows], weights, rolling_buffer, memory)
        return result

    def _states_by_rows(self, layer: int) -> Iterator[tuple[slice, list[Floats]]]:
        """Yields each chunk's rows, with views of the tensors that this recurrent layer keeps for its sequence."""
        shapes = self._shape.spec.state_layers[layer].tensors
        ends = np.cumsum([math.prod(shape) for shape in shapes])
        for chunk, rows in zip(self._batch.chunks, self._batch.chunk_rows, strict=True):
            state = self._states[chunk.state_index, self._shape.recurrent_index[layer]].view(np.float32)
            tensors = [flat.reshape(shape) for flat, shape in zip(np.split(state, ends[:-1]), shapes, strict=True)]
            yield slice(rows.start, rows.stop), tensors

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
