"""How the GPU holds a matrix: in slabs that each fit a binding, laid out as shaders/include/weights.wgsl reads them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from preheat.devices.base import MatrixWeights, Weights
from preheat.devices.quantized import QuantizedWeights
from preheat.devices.webgpu.arena import Arena
from preheat.devices.webgpu.context import WORD_BYTES, Binding, Buffer, BufferSlice
from preheat.devices.webgpu.shaders import Constants
from preheat.errors import DeviceError
from preheat.utils.units import MIB

INPUT_ALIGNMENT = 16
"""matmul.wgsl takes this many inputs at a time."""
_MAX_SLAB_OUTPUTS = 65535 * 4  # A grid has at most 65535 workgroups a side, and one of matvec may compute only 4.
_UPLOAD_BYTES = 4 * MIB  # Weights are rearranged and uploaded in pieces that fit the processor's cache.

_Outputs = NDArray[np.intp]
"""These are the indices of some outputs, in the order in which the GPU holds them. Their number is a multiple of 4."""
_Packer = Callable[[_Outputs], NDArray[Any]]
"""It returns what one binding holds for those outputs."""


@dataclass(frozen=True)
class Slab:
    """As many of a matrix's outputs as one binding holds. Their number is a multiple of 4."""

    first_output: int
    outputs: int
    bias: Buffer | None
    weights: BufferSlice
    scales: BufferSlice | None = None
    zeros: BufferSlice | None = None

    @property
    def bindings(self) -> tuple[Binding, ...]:
        """These are the bindings of include/weights.wgsl."""
        return self.weights, self.scales, self.zeros


@dataclass(frozen=True, eq=False)
class GpuMatrix:
    """A linear layer, or one for each expert. A gated one has the outputs of its gate and up projection in turns."""

    slabs: list[Slab]
    inputs: int
    outputs: int
    """In a stack of experts, each has this many."""
    gated: bool
    constants: Constants
    """These are the parameters of include/weights.wgsl."""

    @property
    def result_width(self) -> int:
        return self.outputs // 2 if self.gated else self.outputs

    @property
    def is_quantized(self) -> bool:
        return self.slabs[0].scales is not None


def load_matrix(
    arena: Arena, weights: MatrixWeights, bias: Weights | None = None, *, gated: bool, experts: int | None = None
) -> GpuMatrix:
    """Uploads weights of the shape [outputs, inputs]. If they are a stack of `experts`, a slab holds whole experts."""
    context = arena.context
    all_outputs, inputs = weights.shape
    if inputs % INPUT_ALIGNMENT:
        raise DeviceError(f"a layer is {inputs} wide, and the GPU kernels need a multiple of {INPUT_ALIGNMENT}")
    outputs = all_outputs // (experts or 1)
    order = np.arange(all_outputs)
    if gated:
        # Interleaving brings each gate and its up projection to one lane, which can then multiply them.
        order = order.reshape(-1, 2, outputs // 2).transpose(0, 2, 1).ravel()
    order = np.pad(order, (0, -all_outputs % 4), mode="edge")

    constants, packers = _quantized_layout(weights) if isinstance(weights, QuantizedWeights) else _dense_layout(weights)
    # The weights take the largest of a slab's bindings.
    outputs_that_fit = context.binding_limit // _bytes_per_output(packers[0])
    if experts:
        slab_outputs = max(outputs_that_fit // outputs, 1) * outputs
    else:
        slab_outputs = min(outputs_that_fit, _MAX_SLAB_OUTPUTS) // 4 * 4
    slabs = []
    for first in range(0, len(order), slab_outputs):
        slab_order = order[first : first + slab_outputs]
        slab_bias = None if bias is None else context.constant(bias[slab_order].astype(np.float32))
        slices = [_upload(arena, packer, slab_order) for packer in packers]
        slabs.append(Slab(first, len(slab_order), slab_bias, *slices))
    return GpuMatrix(slabs, inputs, outputs, gated, {"INPUTS": inputs, **constants})


def _dense_layout(weights: Weights) -> tuple[Constants, list[_Packer]]:
    """Weights keep their 16 bits. Wider ones are rounded to float16, or to bfloat16 if one is too large for that."""
    dtype = weights.dtype
    if dtype == np.float32:
        import ml_dtypes  # It takes half a second to load, and few models need it here.

        fits_float16 = max(weights.max(), -weights.min()) <= np.finfo(np.float16).max
        dtype = np.dtype(np.float16 if fits_float16 else ml_dtypes.bfloat16)
    return {"BF16": dtype != np.float16}, [lambda outputs: weights[outputs].astype(dtype, copy=False)]


def _quantized_layout(weights: QuantizedWeights) -> tuple[Constants, list[_Packer]]:
    """Codes, scales and zero points all keep their size. One load brings those of four outputs."""
    constants = {
        "QUANTIZED": True,
        weights.format.upper(): True,
        "GROUP_SIZE": weights.group_size,
        "BF16": weights.scales.dtype.name == "bfloat16",
        "F32_SCALES": weights.scales.dtype == np.float32,
        "ZERO_POINTS": weights.zeros is not None,
    }
    arrays = [np.ascontiguousarray(weights.codes).view(np.uint32), weights.scales, weights.zeros]
    return constants, [partial(_interleave_quads, array) for array in arrays if array is not None]


def _interleave_quads(array: NDArray[Any], outputs: _Outputs) -> NDArray[Any]:
    """Returns these rows of an array in the shape [outputs / 4, columns, 4]."""
    return np.ascontiguousarray(array[outputs].reshape(len(outputs) // 4, 4, -1).transpose(0, 2, 1))


def _bytes_per_output(packer: _Packer) -> int:
    return packer(np.zeros(4, np.intp)).nbytes // 4


def _upload(arena: Arena, packer: _Packer, outputs: _Outputs) -> BufferSlice:
    """Fills a new slice piece by piece, so that neither the host nor the GPU ever holds a second copy of it all."""
    output_bytes = _bytes_per_output(packer)
    target = arena.allocate(len(outputs) * output_bytes)
    piece_outputs = max(_UPLOAD_BYTES // output_bytes // 4, 1) * 4
    for first in range(0, len(outputs), piece_outputs):
        piece = packer(outputs[first : first + piece_outputs])
        arena.context.write(target.buffer, piece, target.offset + first * output_bytes)
        # wgpu frees its staging copy only once the write has been submitted and waited for.
        arena.context.read([target.part(0, WORD_BYTES)])
    return target
