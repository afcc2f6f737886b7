"""Loads matrices onto the card: in float16, or packed as kernels/packed.py describes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch

from preheat.devices.base import MatrixWeights, Weights
from preheat.devices.cuda.context import Context, Tensor
from preheat.devices.cuda.kernels.packed import DIVISORS, PLANE_INPUTS, RUN_WORDS
from preheat.devices.quantized import CodeFormat, QuantizedWeights
from preheat.errors import DeviceError

_TMA_ALIGNMENT = 8  # TMA needs rows that start every 16 bytes.
_SLAB_WEIGHTS = 1 << 25  # So many weights are uploaded and rearranged at a time.
_SCALE_BITS = 15  # Stored scales are at most 2^15, so that float16 holds their product with any decoded code.


@dataclass(frozen=True, eq=False)
class Packing:
    """What turns a quantized matrix's codes into weights."""

    format: CodeFormat
    inputs: int
    scales: Tensor
    zeros: Tensor | None
    scale_unit: float
    """This power of two is taken out of the scales, which keeps small ones clear of float16's subnormal numbers."""


@dataclass(frozen=True, eq=False)
class CudaMatrix:
    """A linear layer. A gated one has the outputs of its gate and its up projection in turns."""

    weights: Tensor
    """These are [outputs, inputs] in float16, or else the codes that `packing` describes."""
    bias: Tensor | None
    gated: bool
    packing: Packing | None = None

    @property
    def shape(self) -> tuple[int, int]:
        if self.packing:
            return self.weights.shape[1], self.packing.inputs
        return self.weights.shape[0], self.weights.shape[1]

    @property
    def result_width(self) -> int:
        return self.shape[0] // 2 if self.gated else self.shape[0]

    @property
    def weight_bits(self) -> int:
        if self.packing:
            return 4 if self.packing.format == "int4" else 8
        return 16

    @property
    def kernel_arguments(self) -> tuple[object, ...]:
        """A kernel that reads packed weights takes these as its `weights`, `scales`, `zeros` and `scale_unit`."""
        if self.packing:
            return self.weights, self.packing.scales, self.packing.zeros, self.packing.scale_unit
        return self.weights, None, None, None

    @property
    def kernel_constants(self) -> dict[str, object]:
        if self.packing:
            return {"FORMAT": self.packing.format, "GROUP_SIZE": self.packing.inputs // len(self.packing.scales)}
        return {"FORMAT": None, "GROUP_SIZE": None}


def load_weights(context: Context, weights: Weights) -> Tensor:
    """Copies weights to the card, in the type that they have."""
    weights = np.require(weights, requirements=["C_CONTIGUOUS", "WRITEABLE"])
    if weights.dtype.name == "bfloat16":
        return torch.from_numpy(weights.view(np.int16)).view(torch.bfloat16).to(context.location, copy=True)
    return torch.from_numpy(weights).to(context.location, copy=True)


def load_matrix(
    context: Context, weights: MatrixWeights, bias: Weights | None, *, gated: bool, experts: int = 1
) -> CudaMatrix:
    """Uploads [outputs, inputs] weights, which may be those of several experts in turn."""
    places = torch.arange(weights.shape[0], device=context.location)  # of each output on the card
    if gated:
        # Interleaving brings each gate and its up projection into one tile, which can then multiply them.
        places = places.view(experts, -1, 2).transpose(1, 2).flatten()
    biases = None if bias is None else _moved(load_weights(context, bias).float(), places)
    if isinstance(weights, QuantizedWeights):
        return CudaMatrix(_load_codes(context, weights, places), biases, gated, _load_packing(context, weights, places))
    return CudaMatrix(_load_float16(context, weights, places), biases, gated)


def _load_float16(context: Context, weights: Weights, places: Tensor) -> Tensor:
    """Uploads weights that are not quantized.

    Tensor cores need activations of the weights' type. In bfloat16 they would be eight times as coarse as in float16,
    which in turn holds every bfloat16 weight from 2^-17 to 65,504 exactly.
    """
    if weights.shape[1] % _TMA_ALIGNMENT:
        raise DeviceError(f"a layer is {weights.shape[1]} wide, and the kernels need a multiple of {_TMA_ALIGNMENT}")
    halves = context.empty(*weights.shape, dtype=torch.float16)
    for slab in _slabs(*weights.shape):
        stored = load_weights(context, weights[slab])
        least, greatest = (float(extreme) for extreme in torch.aminmax(stored))
        if torch.finfo(torch.float16).max < max(-least, greatest) < float("inf"):
            raise DeviceError(f"a layer has weights from {least:g} to {greatest:g}, which float16 cannot hold")
        halves[places[slab]] = stored.half()
    return halves


def _load_codes(context: Context, weights: QuantizedWeights, places: Tensor) -> Tensor:
    """Uploads the codes, and rearranges them into chunks. The last chunk of each output may end in padding."""
    outputs, inputs = weights.shape
    codes_per_byte = 2 if weights.format == "int4" else 1
    chunk_inputs = 2 * codes_per_byte * PLANE_INPUTS.value
    chunks = math.ceil(inputs / chunk_inputs)
    words = context.empty(2 * chunks, outputs, RUN_WORDS.value, dtype=torch.int32)
    for slab in _slabs(outputs, inputs):
        codes = load_weights(context, weights.codes[slab])
        if weights.format == "int4":
            codes = torch.stack([codes & 15, codes >> 4], dim=2).flatten(1)
        codes = torch.nn.functional.pad(codes, (0, chunks * chunk_inputs - inputs))
        planes = codes.view(-1, chunks, 2, codes_per_byte, PLANE_INPUTS.value)
        # These are the low bytes of a chunk's half words, and then the high ones.
        packed = planes[:, :, :, 0] | planes[:, :, :, 1] << 4 if weights.format == "int4" else planes[:, :, :, 0]
        runs = packed.transpose(2, 3).contiguous().view(len(codes), 2 * chunks, -1).view(torch.int32)
        words[:, places[slab]] = runs.transpose(0, 1)
    return words


def _load_packing(context: Context, weights: QuantizedWeights, places: Tensor) -> Packing:
    scales = load_weights(context, weights.scales)
    largest = float(scales.abs().max())
    if not math.isfinite(largest):
        raise DeviceError(f"a quantized layer has a scale of {largest}, so its checkpoint is damaged")
    unit = 2.0 ** (math.frexp(largest)[1] - _SCALE_BITS)
    scales = _moved(scales.float().div_(unit).half(), places).T.contiguous()
    divisor = DIVISORS[weights.format]
    zeros = None
    if weights.zeros is not None:
        zeros = _moved(load_weights(context, weights.zeros), places).T.contiguous().half().div_(divisor)
    return Packing(weights.format, weights.shape[1], scales, zeros, unit * divisor)


def _slabs(outputs: int, inputs: int) -> Iterator[slice]:
    height = max(_SLAB_WEIGHTS // inputs, 1)
    return (slice(start, start + height) for start in range(0, outputs, height))


def _moved(rows: Tensor, places: Tensor) -> Tensor:
    """Returns a tensor that has row i at `places[i]`."""
    moved = torch.empty_like(rows)
    moved[places] = rows
    return moved
