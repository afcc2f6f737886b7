"""Linear layers on the GPU: how their weights are held, and which kernel suits a number of rows."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from preheat.devices.base import Norm, Weights
from preheat.devices.webgpu.context import Buffer, Context
from preheat.devices.webgpu.native import Launch
from preheat.devices.webgpu.shaders import Constants
from preheat.devices.webgpu.tensors import TILE_ROWS, GpuTensor, Scratch
from preheat.errors import DeviceError

_TILE_OUTPUTS, _TILE_INPUTS = 64, 16  # matmul.wgsl's
_MATVEC_ROWS = 16  # up to here, passes of matvec beat one tile
_FULL_GRID = 512  # workgroups of matmul that keep a large GPU busy
_MAX_SPLITS = 16
_MAX_SLAB_OUTPUTS = 65535 * 4  # matvec's grid


@dataclass(frozen=True)
class Slab:
    """As many of a matrix's outputs as one binding holds."""

    first: int
    outputs: int
    weights: Buffer
    bias: Buffer


@dataclass(frozen=True, eq=False)
class GpuMatrix:
    slabs: list[Slab]
    inputs: int
    width: int
    """Of the result."""
    bf16: bool
    biased: bool
    gated: bool


def load_matrix(context: Context, weights: Weights, bias: Weights | None, *, gated: bool) -> GpuMatrix:
    outputs, inputs = weights.shape
    if inputs % _TILE_INPUTS:
        raise DeviceError(f"a layer is {inputs} wide, and the GPU kernels need a multiple of {_TILE_INPUTS}")
    if weights.dtype == np.float32:
        import ml_dtypes  # it takes half a second to load, and few models need it here

        fits = np.abs(weights).max() <= np.finfo(np.float16).max
        weights = weights.astype(np.float16 if fits else ml_dtypes.bfloat16)
    bits = weights.view(np.uint16)
    offsets = np.zeros(outputs, np.float32) if bias is None else bias.astype(np.float32)
    if gated:
        order = np.arange(outputs).reshape(2, -1).T.ravel()
        bits, offsets = bits[order], offsets[order]
    if extra := -outputs % 4:
        bits, offsets = np.pad(bits, ((0, extra), (0, 0))), np.pad(offsets, (0, extra))

    most = min(context.binding_limit // (inputs * 2), _MAX_SLAB_OUTPUTS) // 4 * 4
    slabs = []
    for first in range(0, len(bits), most):
        own = slice(first, first + most)
        slabs.append(Slab(first, len(bits[own]), context.constant(bits[own]), context.constant(offsets[own])))
    width = outputs // 2 if gated else outputs
    return GpuMatrix(slabs, inputs, width, weights.dtype != np.float16, bias is not None, gated)


class Projector:
    """Runs linear layers. It works each layer's launches out once for each class of row counts."""

    def __init__(self, context: Context, scratch: Scratch) -> None:
        self._context = context
        self._scratch = scratch
        self._shares = context.allocate(min(_FULL_GRID * TILE_ROWS * _TILE_OUTPUTS * 4, context.binding_limit))
        # A buffer for each count, as a constant would cost a compilation for each.
        self._split_counts = [context.constant(np.array([n], np.uint32)) for n in range(_MAX_SPLITS + 1)]
        self._launches: dict[tuple[GpuMatrix, Buffer, Buffer, int], list[Launch]] = {}

    def project(self, result: GpuTensor, x: GpuTensor, matrix: GpuMatrix, norm: Norm[Buffer] | None) -> None:
        """With a norm, `result = matrix(norm(x))`. Without, `result += matrix(x)`."""
        few = x.rows <= _MATVEC_ROWS
        rows = 1 << (x.rows - 1).bit_length() if few else -(-x.rows // TILE_ROWS) * TILE_ROWS
        key = (matrix, x.buffer, result.buffer, rows)
        if key not in self._launches:
            plan = self._matvec if few else self._matmul
            self._launches[key] = list(plan(result, GpuTensor(x.buffer, rows, x.width), matrix, norm))
        self._context.enqueue(*self._launches[key])

    def _matvec(
        self, result: GpuTensor, x: GpuTensor, matrix: GpuMatrix, norm: Norm[Buffer] | None
    ) -> Iterator[Launch]:
        rows = min(x.rows, 8)
        for slab in matrix.slabs:
            constants = {
                **_projection(result, matrix, slab, norm),
                "BF16": matrix.bf16,
                "INPUTS": matrix.inputs,
                "ROWS": rows,
                # More lanes keep more reads in flight, but each row adds to their final sum.
                "LANES": 64 if rows > 2 else 128 if slab.outputs > 4096 else 256,
                "NORMED": norm is not None,
                "EPSILON": norm.epsilon if norm else 0.0,
            }
            buffers = (result.buffer, slab.bias, x.buffer, slab.weights, norm.gain if norm else slab.bias)
            kernel = self._context.kernel("matvec", constants, *buffers, checked=False)
            yield kernel.over(x.rows // rows, slab.outputs // 4)

    def _matmul(
        self, result: GpuTensor, x: GpuTensor, matrix: GpuMatrix, norm: Norm[Buffer] | None
    ) -> Iterator[Launch]:
        kernel = self._context.kernel
        if norm:
            normed = self._scratch.tensor("normed", x.rows, x.width)
            constants: Constants = {"WIDTH": x.width, "EPSILON": norm.epsilon}
            yield kernel("rms_norm", constants, x.buffer, norm.gain, normed.buffer).over(x.rows)
            x = normed
        for slab in matrix.slabs:
            down, across = x.rows // TILE_ROWS, -(-slab.outputs // _TILE_OUTPUTS)
            room = self._shares.size // (down * across * TILE_ROWS * _TILE_OUTPUTS * 4)
            splits = max(min(room, matrix.inputs // (2 * _TILE_INPUTS), _MAX_SPLITS), 1)
            projection = _projection(result, matrix, slab, norm)
            constants = {**projection, "BF16": matrix.bf16, "INPUTS": matrix.inputs}
            buffers = (result.buffer, slab.bias, x.buffer, slab.weights, self._shares)
            yield kernel("matmul", constants, *buffers, checked=False).over(down, across, splits)
            if splits > 1:
                count = self._split_counts[splits]
                merge = kernel("matmul_merge", projection, result.buffer, slab.bias, self._shares, count)
                yield merge.over(-(-slab.outputs // 256), x.rows)


def _projection(result: GpuTensor, matrix: GpuMatrix, slab: Slab, norm: Norm[Buffer] | None) -> Constants:
    return {
        "WIDTH": result.stride,
        "OUTPUTS": slab.outputs,
        "FIRST_OUTPUT": slab.first,
        "BIASED": matrix.biased,
        "GATED": matrix.gated,
        "RESIDUAL": norm is None,
    }
