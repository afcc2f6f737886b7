"""Linear layers on the GPU: how their weights are held, and which kernel suits a number of rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from preheat.devices.base import Activation, Norm, Weights
from preheat.devices.webgpu.context import WORD_BYTES, Buffer, Context
from preheat.devices.webgpu.native import Launch
from preheat.devices.webgpu.shaders import Constants
from preheat.devices.webgpu.tensors import TILE_ROWS, GpuTensor, Scratch, ceil_div, row_stride
from preheat.errors import DeviceError

_MAX_MATVEC_ROWS = 16  # Up to this many rows, passes of matvec.wgsl beat one tile of matmul.wgsl.
_ROWS_PER_MATVEC_PASS = 8
_MAX_SLAB_OUTPUTS = 65535 * 4  # A grid has at most 65535 workgroups a side, and one of matvec computes 4 outputs.
_WEIGHT_BYTES = 2

# A workgroup of matmul.wgsl computes TILE_ROWS rows of this many outputs, and takes this many inputs at a time.
_TILE_OUTPUTS = 64
_TILE_INPUTS = 16
_TILE_BYTES = TILE_ROWS * _TILE_OUTPUTS * WORD_BYTES
_FULL_GRID = 512  # So many workgroups of matmul keep a large GPU busy.
_MAX_SPLITS = 16
_MERGE_OUTPUTS = 256  # in a workgroup of matmul_merge.wgsl


@dataclass(frozen=True)
class Slab:
    """As many of a matrix's outputs as one buffer holds."""

    first_output: int
    outputs: int
    weights: Buffer
    bias: Buffer | None


@dataclass(frozen=True, eq=False)
class GpuMatrix:
    """A linear layer in 16 bits. A gated one has the outputs of its gate and its up projection in turns."""

    slabs: list[Slab]
    inputs: int
    result_width: int
    is_bfloat16: bool
    gated: bool


def load_matrix(context: Context, weights: Weights, bias: Weights | None, *, gated: bool) -> GpuMatrix:
    """Uploads [outputs, inputs] weights, in slabs whose outputs are padded to a multiple of 4."""
    outputs, inputs = weights.shape
    if inputs % _TILE_INPUTS:
        raise DeviceError(f"a layer is {inputs} wide, and the GPU kernels need a multiple of {_TILE_INPUTS}")
    if weights.dtype == np.float32:
        weights = _to_16_bits(weights)
    bits = weights.view(np.uint16)
    biases = np.zeros(outputs, np.float32) if bias is None else bias.astype(np.float32)
    if gated:
        # Interleaving brings each gate and its up projection to one lane, which can then multiply them.
        order = np.arange(outputs).reshape(2, -1).T.ravel()
        bits = bits[order]
        biases = biases[order]
    if padding := -outputs % 4:
        bits = np.pad(bits, ((0, padding), (0, 0)))
        biases = np.pad(biases, (0, padding))

    slab_outputs = min(context.binding_limit // (inputs * _WEIGHT_BYTES), _MAX_SLAB_OUTPUTS) // 4 * 4
    slabs = []
    for first in range(0, len(bits), slab_outputs):
        slab_bits = bits[first : first + slab_outputs]
        slab_bias = None if bias is None else context.constant(biases[first : first + slab_outputs])
        slabs.append(Slab(first, len(slab_bits), context.constant(slab_bits), slab_bias))
    result_width = outputs // 2 if gated else outputs
    return GpuMatrix(slabs, inputs, result_width, weights.dtype != np.float16, gated)


def _to_16_bits(weights: Weights) -> Weights:
    """Rounds to float16, or to the coarser bfloat16 if a weight is too large for that."""
    import ml_dtypes  # It takes half a second to load, and few models need it here.

    fits_float16 = np.abs(weights).max() <= np.finfo(np.float16).max
    return weights.astype(np.float16 if fits_float16 else ml_dtypes.bfloat16)


def _padded_rows(rows: int) -> int:
    """Rounds up to the rows that the kernels compute: a power of two for matvec, and whole tiles for matmul."""
    if rows <= _MAX_MATVEC_ROWS:
        return 1 << (rows - 1).bit_length()
    return rows + -rows % TILE_ROWS


class _Projection(NamedTuple):
    """One use of a linear layer. Its launches are made from this alone, so it is the key under which they are kept."""

    matrix: GpuMatrix
    rows: int
    """This is a count that `_padded_rows` gave."""
    x: Buffer
    result: Buffer
    norm: Norm[Buffer] | None
    normed: Buffer | None
    """matmul cannot fuse a norm, as matvec does. It reads its input from this buffer, which rms_norm fills first."""
    activation: Activation | None
    residual: Buffer | None


class Projector:
    """Launches linear layers. It binds the kernels of each `_Projection` once."""

    def __init__(self, context: Context, scratch: Scratch) -> None:
        self._context = context
        self._scratch = scratch
        self._partial_sums = context.allocate(min(_FULL_GRID * _TILE_BYTES, context.binding_limit))
        self._split_counts = [context.integer(splits) for splits in range(_MAX_SPLITS + 1)]
        self._launches: dict[tuple[object, ...], list[Launch]] = {}

    def launch(
        self,
        x: GpuTensor,
        matrix: GpuMatrix,
        norm: Norm[Buffer] | None,
        activation: Activation | None,
        residual: GpuTensor | None,
    ) -> GpuTensor:
        rows = x.rows
        x.require_shape(rows, matrix.inputs)
        if residual:
            residual.require_shape(rows, matrix.result_width)
        result = self._scratch.tensor(rows, matrix.result_width)
        if not rows:
            return result
        normed = None
        if norm and rows > _MAX_MATVEC_ROWS:
            normed = self._scratch.tensor(rows, x.width)
        # These are the fields of a `_Projection`. A plain tuple is faster to make, and this runs for every layer.
        key = (
            matrix,
            _padded_rows(rows),
            x.buffer,
            result.buffer,
            norm,
            normed.buffer if normed else None,
            activation,
            residual.buffer if residual else None,
        )
        launches = self._launches.get(key)
        if launches is None:
            launches = self._launches[key] = self._bind(_Projection(*key))
        self._context.enqueue(*launches)
        return result

    def _bind(self, projection: _Projection) -> list[Launch]:
        if projection.norm:
            require_gain(projection.norm, projection.matrix.inputs)
        if projection.rows <= _MAX_MATVEC_ROWS:
            return list(self._matvec(projection))
        return list(self._matmul(projection))

    def _matvec(self, projection: _Projection) -> Iterator[Launch]:
        matrix = projection.matrix
        norm = projection.norm
        rows_per_pass = min(projection.rows, _ROWS_PER_MATVEC_PASS)
        for slab in matrix.slabs:
            constants = {
                **_epilogue_constants(projection, slab),
                "BF16": matrix.is_bfloat16,
                "INPUTS": matrix.inputs,
                "ROWS": rows_per_pass,
                "LANES": _matvec_lanes(rows_per_pass, slab.outputs),
                "NORMED": norm is not None,
                "EPSILON": norm.epsilon if norm else 0.0,
            }
            buffers = (*_epilogue_buffers(projection, slab), projection.x, slab.weights, norm.gain if norm else None)
            kernel = self._context.kernel("matvec", constants, *buffers, checked=False)
            yield kernel.over(projection.rows // rows_per_pass, slab.outputs // 4)

    def _matmul(self, projection: _Projection) -> Iterator[Launch]:
        """Where there are too few tiles to fill the GPU, the inputs are split among workgroups too (split-K)."""
        matrix = projection.matrix
        x = projection.x
        if norm := projection.norm:
            norm_constants = {"WIDTH": matrix.inputs, "EPSILON": norm.epsilon}
            rms_norm = self._context.kernel("rms_norm", norm_constants, x, norm.gain, projection.normed)
            yield rms_norm.over(projection.rows)
            x = projection.normed
        row_tiles = projection.rows // TILE_ROWS
        for slab in matrix.slabs:
            output_tiles = ceil_div(slab.outputs, _TILE_OUTPUTS)
            splits_that_fit = self._partial_sums.size // (row_tiles * output_tiles * _TILE_BYTES)
            splits = max(min(splits_that_fit, matrix.inputs // (2 * _TILE_INPUTS), _MAX_SPLITS), 1)
            epilogue = _epilogue_constants(projection, slab)
            outputs = _epilogue_buffers(projection, slab)
            constants = {**epilogue, "BF16": matrix.is_bfloat16, "INPUTS": matrix.inputs}
            buffers = (*outputs, x, slab.weights, self._partial_sums)
            matmul = self._context.kernel("matmul", constants, *buffers, checked=False)
            yield matmul.over(row_tiles, output_tiles, splits)
            if splits > 1:
                buffers = (*outputs, self._partial_sums, self._split_counts[splits])
                merge = self._context.kernel("matmul_merge", epilogue, *buffers)
                yield merge.over(ceil_div(slab.outputs, _MERGE_OUTPUTS), projection.rows)


def require_gain(norm: Norm[Buffer], size: int) -> None:
    """Raises unless the norm's gain has so many elements."""
    if norm.gain.size != size * WORD_BYTES:
        raise ValueError(f"a norm's gain has {norm.gain.size // WORD_BYTES} elements, where {size} are needed")


def _matvec_lanes(rows: int, outputs: int) -> int:
    """Chooses the size of a workgroup. More lanes keep more reads in flight, but each row adds to their final sum."""
    if rows > 2:
        return 64
    return 128 if outputs > 4096 else 256


def _epilogue_constants(projection: _Projection, slab: Slab) -> Constants:
    """Returns the parameters of include/projection.wgsl, which turns a kernel's sums into the result."""
    return {
        "WIDTH": row_stride(projection.matrix.result_width),
        "OUTPUTS": slab.outputs,
        "FIRST_OUTPUT": slab.first_output,
        "BIASED": slab.bias is not None,
        **({projection.activation.upper(): True} if projection.activation else {}),
        "GATED": projection.matrix.gated,
        "RESIDUAL": projection.residual is not None,
    }


def _epilogue_buffers(projection: _Projection, slab: Slab) -> tuple[Buffer | None, ...]:
    """Returns the bindings of include/projection.wgsl."""
    return projection.result, slab.bias, projection.residual
