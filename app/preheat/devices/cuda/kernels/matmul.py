"""The matrix product of a linear layer, on tensor cores, with its bias, activation, gate and residual fused in."""

import math

import triton
import triton.language as tl

from preheat.devices.cuda.kernels.common import store_rounded, wait_for_inputs
from preheat.devices.cuda.kernels.packed import load_packed

_ROW_TILES_PER_GROUP = tl.constexpr(8)
_GELU_SCALE = tl.constexpr(math.sqrt(2 / math.pi))


@triton.jit
def _tile_position(tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Orders the tiles so that those which run at the same time share their inputs in the L2 cache."""
    tiles_per_group = _ROW_TILES_PER_GROUP * column_tiles
    first_row_tile = tile // tiles_per_group * _ROW_TILES_PER_GROUP
    group_height = tl.minimum(row_tiles - first_row_tile, _ROW_TILES_PER_GROUP)
    within_group = tile % tiles_per_group
    return first_row_tile + within_group % group_height, within_group // group_height


@triton.jit
def _halves(tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns a tile's left and right columns."""
    left, right = tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, tile.shape[1] // 2)), (0, 2, 1)))
    return left, right


@triton.jit
def activate(x: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid((x + 0.044715 * x * x * x) * _GELU_SCALE * 2)  # (1 + tanh(x)) / 2 = sigmoid(2 * x)
    elif ACTIVATION == "sigmoid":
        x = tl.sigmoid(x)
    return x


@triton.jit
def finish(
    sums: tl.tensor,
    first_row: tl.tensor,
    first_output: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    outputs: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """Turns one tile's sums into the layer's results, and stores those."""
    ROWS: tl.constexpr = sums.shape[0]
    OUTPUTS: tl.constexpr = sums.shape[1]
    if bias is not None:
        output = first_output + tl.arange(0, OUTPUTS)
        sums += tl.load(bias + output, output < outputs, 0.0)[None, :]
    if GATED:
        values, up = tl.split(tl.reshape(sums, (ROWS, OUTPUTS // 2, 2)))
        column = tl.multiple_of(first_output // 2, OUTPUTS // 2) + tl.arange(0, OUTPUTS // 2)
        width = outputs // 2
    else:
        values = sums
        column = first_output + tl.arange(0, OUTPUTS)
        width = outputs
    values = activate(values, ACTIVATION)
    if GATED:
        values *= up

    row = first_row + tl.arange(0, ROWS)
    offsets = row[:, None] * width + column[None, :]
    exists = (row < rows)[:, None] & (column < width)[None, :]
    if residual is not None:
        values += tl.load(residual + offsets, exists, 0.0)
    store_rounded(result + offsets, values, exists)


@triton.jit
def _first_split(
    partial_sums: tl.tensor, tile: tl.tensor, ROWS: tl.constexpr, OUTPUTS: tl.constexpr, SPLITS: tl.constexpr
) -> tl.tensor:
    """Returns where a tile's first split has its sums. Those of the other splits follow."""
    within_tile = tl.arange(0, ROWS)[:, None] * OUTPUTS + tl.arange(0, OUTPUTS)[None, :]
    return partial_sums + tile * (SPLITS * ROWS * OUTPUTS) + within_tile


@triton.jit
def is_last_split(
    sums: tl.tensor,
    row_exists: tl.tensor,
    partial_sums: tl.tensor,
    arrivals: tl.tensor,
    tile: tl.tensor,
    split: tl.tensor,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Stores one split's sums of a tile, and says whether all the other splits have stored theirs."""
    ROWS: tl.constexpr = sums.shape[0]
    OUTPUTS: tl.constexpr = sums.shape[1]
    tile_sums = _first_split(partial_sums, tile, ROWS, OUTPUTS, SPLITS)
    tl.store(tile_sums + split * (ROWS * OUTPUTS), sums, row_exists[:, None])
    tl.debug_barrier()
    return tl.atomic_add(arrivals + tile, 1) >= SPLITS - 1


@triton.jit
def add_splits(
    row_exists: tl.tensor,
    partial_sums: tl.tensor,
    arrivals: tl.tensor,
    tile: tl.tensor,
    OUTPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Resets a tile's counter, and returns the total of its splits, which is always added up in the same order."""
    tl.store(arrivals + tile, 0)
    ROWS: tl.constexpr = row_exists.shape[0]
    tile_sums = _first_split(partial_sums, tile, ROWS, OUTPUTS, SPLITS)
    sums = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for split in tl.static_range(SPLITS):
        sums += tl.load(tile_sums + split * (ROWS * OUTPUTS), row_exists[:, None], 0.0, cache_modifier=".cg")
    return sums


@triton.jit
def sum_products(
    x: tl.tensor,
    row: tl.tensor,
    row_exists: tl.tensor,
    weights: tl.tensor,  # [outputs, inputs] float16 if FORMAT is None, and else the codes of packed.py
    scales: tl.tensor,
    zeros: tl.tensor,
    scale_unit: tl.tensor,
    output: tl.tensor,
    output_exists: tl.tensor,
    split: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    INPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
) -> tl.tensor:
    """Returns the product of each `row` of `x` with each `output` of the weights, over one split of the inputs.

    The weights are the left operand. Tensor cores take that one from registers, where it was unpacked, and need only 8
    columns in the right one.
    """
    BLOCKS: tl.constexpr = (inputs + INPUTS - 1) // INPUTS
    sums = tl.zeros((output.shape[0], row.shape[0]), tl.float32)
    first_block = split * BLOCKS // SPLITS
    end_block = (split + 1) * BLOCKS // SPLITS
    if SPLITS > 1 and SPLITS <= BLOCKS:
        tl.assume(first_block < end_block)  # If the loop might be skipped, ptxas has Hopper wait for each product.
    for block in range(first_block, end_block):
        index = block * INPUTS + tl.arange(0, INPUTS)[None, :]
        is_in_x = row_exists[:, None]
        if inputs % INPUTS:
            is_in_x &= index < inputs
        x_block = tl.load(x + row[:, None] * inputs + index, is_in_x, 0.0)
        if FORMAT is None:
            weight_rows = weights + output.to(tl.int64)[:, None] * inputs
            weight_block = tl.load(weight_rows + index, output_exists[:, None] & (index < inputs), 0.0)
        else:
            weight_block = load_packed(
                *(weights, scales, zeros, output, output_exists, block),
                *(outputs, inputs, FORMAT, GROUP_SIZE, INPUTS, tl.float16),
            )
        sums = tl.dot(weight_block, tl.trans(x_block), sums)
    if FORMAT is not None:
        sums *= scale_unit
    return tl.trans(sums)


@triton.jit(do_not_specialize=["rows"])
def matmul(
    x: tl.tensor,  # [rows, inputs] float16
    weights: tl.tensor,  # [outputs, inputs] float16; if GATED, each gate's row is followed by its up projection's
    bias: tl.tensor,  # [outputs], or None
    residual: tl.tensor,  # like the result, or None
    result: tl.tensor,  # [rows, outputs], or half as wide if GATED
    partial_sums: tl.tensor,  # [tiles, SPLITS, ROWS, OUTPUTS] float32
    arrivals: tl.tensor,  # [tiles], which are zero before and after
    rows: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes a tile of ROWS x OUTPUTS in each program, INPUTS at a time. The grid is (tiles, SPLITS).

    Few rows make too few tiles to keep the memory busy, so SPLITS programs share each tile's inputs (split-K). The
    last of them to finish adds up their sums, always in the same order.
    """
    wait_for_inputs(PDL)
    tile = tl.program_id(0)
    row_tile, column_tile = _tile_position(tile, tl.cdiv(rows, ROWS), tl.cdiv(outputs, OUTPUTS))
    row = row_tile * ROWS + tl.arange(0, ROWS)
    output = column_tile * OUTPUTS + tl.arange(0, OUTPUTS)
    blocks_per_split = tl.cdiv(inputs, INPUTS * SPLITS)
    index = tl.program_id(1) * blocks_per_split * INPUTS + tl.arange(0, INPUTS)
    x_rows = x + row[:, None] * inputs
    weight_rows = weights + output.to(tl.int64)[:, None] * inputs

    sums = tl.zeros((ROWS, OUTPUTS), tl.float32)
    for block in range(blocks_per_split):
        block_index = (index + block * INPUTS)[None, :]
        x_block = tl.load(x_rows + block_index, (row < rows)[:, None] & (block_index < inputs), 0.0)
        weight_block = tl.load(weight_rows + block_index, (output < outputs)[:, None] & (block_index < inputs), 0.0)
        sums = tl.dot(x_block, tl.trans(weight_block), sums)

    if SPLITS > 1:
        if not is_last_split(sums, row < rows, partial_sums, arrivals, tile, tl.program_id(1), SPLITS):
            return
        sums = add_splits(row < rows, partial_sums, arrivals, tile, OUTPUTS, SPLITS)
    finish(sums, row_tile * ROWS, column_tile * OUTPUTS, bias, residual, result, rows, outputs, GATED, ACTIVATION)


@triton.jit(do_not_specialize=["rows"])
def packed_matmul(
    x: tl.tensor,
    codes: tl.tensor,  # These four are described in packed.py.
    scales: tl.tensor,
    zeros: tl.tensor,
    scale_unit: tl.tensor,
    bias: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    partial_sums: tl.tensor,
    arrivals: tl.tensor,
    rows: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes what `matmul` does, with quantized weights that it unpacks in registers."""
    wait_for_inputs(PDL)
    tile = tl.program_id(0)
    split = tl.program_id(1)
    row_tile, column_tile = _tile_position(tile, tl.cdiv(rows, ROWS), tl.cdiv(outputs, OUTPUTS))
    row = row_tile * ROWS + tl.arange(0, ROWS)
    output = column_tile * OUTPUTS + tl.arange(0, OUTPUTS)
    sums = sum_products(
        *(x, row, row < rows, codes, scales, zeros, scale_unit, output, output < outputs, split),
        *(outputs, inputs, FORMAT, GROUP_SIZE, INPUTS, SPLITS),
    )
    if SPLITS > 1:
        if not is_last_split(sums, row < rows, partial_sums, arrivals, tile, split, SPLITS):
            return
        sums = add_splits(row < rows, partial_sums, arrivals, tile, OUTPUTS, SPLITS)
    finish(sums, row_tile * ROWS, column_tile * OUTPUTS, bias, residual, result, rows, outputs, GATED, ACTIVATION)


@triton.jit(do_not_specialize=["rows"])
def matmul_with_tma(
    x: tl.tensor,  # a tensor descriptor with blocks of [ROWS, INPUTS]
    weights: tl.tensor,  # a tensor descriptor with blocks of [OUTPUTS, INPUTS]
    bias: tl.tensor,
    residual: tl.tensor,
    result: tl.tensor,
    rows: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes what `matmul` does, for many rows, on a card with a tensor memory accelerator (TMA).

    Each program takes one tile after another, and loads the next tile's inputs while it stores a tile's results.
    """
    wait_for_inputs(PDL)
    row_tiles = tl.cdiv(rows, ROWS)
    column_tiles = tl.cdiv(outputs, OUTPUTS)
    for tile in tl.range(tl.program_id(0), row_tiles * column_tiles, tl.num_programs(0), flatten=True):
        row_tile, column_tile = _tile_position(tile, row_tiles, column_tiles)
        sums = tl.zeros((ROWS, OUTPUTS), tl.float32)
        for block in range(tl.cdiv(inputs, INPUTS)):
            x_block = x.load([row_tile * ROWS, block * INPUTS])
            weight_block = weights.load([column_tile * OUTPUTS, block * INPUTS])
            sums = tl.dot(x_block, tl.trans(weight_block), sums)
        first_row, first_output = row_tile * ROWS, column_tile * OUTPUTS
        if OUTPUTS < 256:
            finish(sums, first_row, first_output, bias, residual, result, rows, outputs, GATED, ACTIVATION)
        else:
            # There are no registers for a whole tile of the residual beside the sums.
            left, right = _halves(sums)
            quarters = _halves(left) + _halves(right)
            for part in tl.static_range(4):
                part_output = first_output + part * (OUTPUTS // 4)
                finish(quarters[part], first_row, part_output, bias, residual, result, rows, outputs, GATED, ACTIVATION)
