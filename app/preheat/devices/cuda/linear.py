"""Loads linear layers onto the card in float16, and launches their products."""

from dataclasses import dataclass

import numpy as np
import torch
from triton.tools.tensor_descriptor import TensorDescriptor

from preheat.devices.base import Activation, Weights
from preheat.devices.cuda.context import Context, Tensor
from preheat.devices.cuda.kernels.matmul import matmul, matmul_with_tma
from preheat.devices.cuda.tiling import matmul_tiles
from preheat.errors import DeviceError

_TMA_ALIGNMENT = 8  # TMA needs rows that start every 16 bytes.


@dataclass(frozen=True, eq=False)
class CudaMatrix:
    """A linear layer. A gated one has the outputs of its gate and its up projection in turns."""

    weights: Tensor
    bias: Tensor | None
    gated: bool

    @property
    def result_width(self) -> int:
        return len(self.weights) // 2 if self.gated else len(self.weights)


def load_weights(context: Context, weights: Weights) -> Tensor:
    """Copies weights to the card, in the type that they have."""
    weights = np.require(weights, requirements=["C_CONTIGUOUS", "WRITEABLE"])
    if weights.dtype.name == "bfloat16":
        return torch.from_numpy(weights.view(np.int16)).view(torch.bfloat16).to(context.location, copy=True)
    return torch.from_numpy(weights).to(context.location, copy=True)


def load_matrix(context: Context, weights: Weights, bias: Weights | None, *, gated: bool) -> CudaMatrix:
    """Uploads [outputs, inputs] weights.

    Tensor cores need activations of the weights' type. In bfloat16 they would be eight times as coarse as in float16,
    which in turn holds every bfloat16 weight from 2^-17 to 65,504 exactly.
    """
    if weights.shape[1] % _TMA_ALIGNMENT:
        raise DeviceError(f"a layer is {weights.shape[1]} wide, and the kernels need a multiple of {_TMA_ALIGNMENT}")
    stored = load_weights(context, weights)
    least, greatest = (float(extreme) for extreme in torch.aminmax(stored))
    if torch.finfo(torch.float16).max < max(-least, greatest) < float("inf"):
        raise DeviceError(f"a layer has weights from {least:g} to {greatest:g}, which float16 cannot hold")
    halves = context.empty(*stored.shape, dtype=torch.float16)
    biases = None if bias is None else load_weights(context, bias).float()
    if gated:
        # Interleaving brings each gate and its up projection to one thread, which can then multiply them.
        halves.unflatten(0, (-1, 2)).copy_(stored.unflatten(0, (2, -1)).transpose(0, 1))
        biases = None if biases is None else biases.view(2, -1).T.flatten()
    else:
        halves.copy_(stored)
    return CudaMatrix(halves, biases, gated)


class Projector:
    """Launches matrix products, and owns the counters with which split-K programs find the last of their tile."""

    def __init__(self, context: Context) -> None:
        self._context = context
        # Only a product with fewer tiles than this is split.
        self._arrivals = context.zeros(4 * context.card.multiprocessors, dtype=torch.int32)

    def launch(
        self,
        x: Tensor,
        matrix: CudaMatrix,
        activation: Activation | None,
        residual: Tensor | None,
    ) -> Tensor:
        """Returns the layer's result for float16 rows: in float16 if only another product can follow, else float32."""
        context = self._context
        rows = len(x)
        outputs, inputs = matrix.weights.shape
        is_inner = activation is not None and residual is None
        result = context.empty(rows, matrix.result_width, dtype=torch.float16 if is_inner else torch.float32)
        if not rows:
            return result
        tiles = matmul_tiles(context.card, rows, outputs, inputs)
        count = tiles.count_for(rows, outputs)
        constants = {
            "GATED": matrix.gated,
            "ACTIVATION": activation,
            "ROWS": tiles.rows,
            "OUTPUTS": tiles.outputs,
            "INPUTS": tiles.inputs,
            "num_warps": tiles.warps,
            "num_stages": tiles.stages,
        }
        epilogue = (matrix.bias, residual, result)
        if tiles.uses_tma:
            x_blocks = TensorDescriptor.from_tensor(x, [tiles.rows, tiles.inputs])
            weight_blocks = TensorDescriptor.from_tensor(matrix.weights, [tiles.outputs, tiles.inputs])
            grid = (min(count, context.card.multiprocessors),)
            arguments: tuple[object, ...] = (x_blocks, weight_blocks, *epilogue, rows, outputs, inputs)
            context.launch(matmul_with_tma, grid, *arguments, **constants)
        else:
            partial_sums = context.empty(count, tiles.splits, tiles.rows, tiles.outputs) if tiles.splits > 1 else None
            arguments = (x, matrix.weights, *epilogue, partial_sums, self._arrivals, rows, outputs, inputs)
            context.launch(matmul, (count, tiles.splits), *arguments, SPLITS=tiles.splits, **constants)
        return result


def require_shape(tensor: Tensor, *shape: int) -> None:
    """A kernel does not know where its tensors end, so a model's mistake has to be caught before the launch."""
    if tensor.shape != shape:
        raise ValueError(f"a tensor has the shape {tuple(tensor.shape)}, where {shape} is needed")
