"""Launches the products of linear layers."""

from functools import cached_property

import torch
from triton import cdiv
from triton.tools.tensor_descriptor import TensorDescriptor

from preheat.devices.base import Activation
from preheat.devices.cuda.context import Context, Tensor
from preheat.devices.cuda.kernels.matmul import matmul, matmul_with_tma, packed_matmul
from preheat.devices.cuda.kernels.packed import unpack_rows
from preheat.devices.cuda.tiling import (
    MAX_SPLIT_TILES_PER_MULTIPROCESSOR,
    is_worth_unpacking,
    matmul_tiles,
    packed_tiles,
    unpacking_bytes,
)
from preheat.devices.cuda.weights import CudaMatrix

_UNPACKED_ROWS = 32
_UNPACKED_INPUTS = 256


class Projector:
    """Launches matrix products, and owns the counters with which split-K programs find the last of their tile."""

    def __init__(self, context: Context) -> None:
        self._context = context
        most_split_tiles = MAX_SPLIT_TILES_PER_MULTIPROCESSOR * context.card.multiprocessors
        self._arrivals = context.zeros(most_split_tiles, dtype=torch.int32)

    @cached_property
    def _unpacked(self) -> Tensor:
        """Every product that unpacks its matrix does so here. Tensors of their own would fragment a graph's memory."""
        return self._context.empty(unpacking_bytes(self._context.card) // 2, dtype=torch.float16)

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
        outputs, inputs = matrix.shape
        is_inner = activation is not None and residual is None
        result = context.empty(rows, matrix.result_width, dtype=torch.float16 if is_inner else torch.float32)
        if not rows:
            return result
        if matrix.packing and is_worth_unpacking(context.card, rows, outputs, inputs):
            weights = self._unpacked[: outputs * inputs].view(outputs, inputs)
            unpack(context, matrix, weights)
            matrix = CudaMatrix(weights, matrix.bias, matrix.gated)

        if matrix.packing:
            tiles = packed_tiles(context.card, rows, outputs, inputs, matrix.weight_bits)
        else:
            tiles = matmul_tiles(context.card, rows, outputs, inputs)
        count = tiles.count_for(rows, outputs)
        constants = {"GATED": matrix.gated, "ACTIVATION": activation, **tiles.constants}
        epilogue = (matrix.bias, residual, result)
        if tiles.uses_tma:
            x_blocks = TensorDescriptor.from_tensor(x, [tiles.rows, tiles.inputs])
            weight_blocks = TensorDescriptor.from_tensor(matrix.weights, [tiles.outputs, tiles.inputs])
            grid = (min(count, context.card.multiprocessors),)
            arguments: tuple[object, ...] = (x_blocks, weight_blocks, *epilogue, rows, outputs, inputs)
            context.launch(matmul_with_tma, grid, *arguments, **constants)
            return result

        partial_sums = context.empty(count, tiles.splits, tiles.rows, tiles.outputs) if tiles.splits > 1 else None
        arguments = (*epilogue, partial_sums, self._arrivals, rows, outputs, inputs)
        constants["SPLITS"] = tiles.splits
        if matrix.packing:
            constants |= matrix.kernel_constants
            context.launch(packed_matmul, (count, tiles.splits), x, *matrix.kernel_arguments, *arguments, **constants)
        else:
            context.launch(matmul, (count, tiles.splits), x, matrix.weights, *arguments, **constants)
        return result


def unpack(
    context: Context, matrix: CudaMatrix, result: Tensor, indices: Tensor = None, sampled_tokens: Tensor = None
) -> None:
    """Fills `result` with a quantized matrix's weights: all its rows, or those that a section of the plan names."""
    rows, inputs = result.shape
    if rows:
        context.launch(
            unpack_rows,
            (cdiv(inputs, _UNPACKED_INPUTS), cdiv(rows, _UNPACKED_ROWS)),
            *(*matrix.kernel_arguments, indices, sampled_tokens, result, rows, *matrix.shape),
            **matrix.kernel_constants,
            ROWS=_UNPACKED_ROWS,
            INPUTS=_UNPACKED_INPUTS,
        )


def require_shape(tensor: Tensor, *shape: int) -> None:
    """A kernel does not know where its tensors end, so a model's mistake has to be caught before the launch."""
    if tensor.shape != shape:
        raise ValueError(f"a tensor has the shape {tuple(tensor.shape)}, where {shape} is needed")
