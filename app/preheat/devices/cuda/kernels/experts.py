"""A mixture of experts: the routing, the experts' products, and their weighted sum.

A *choice* is one of a row's TOP_K experts, and has the index `row * TOP_K + rank`. Every sum is in a fixed order.
"""

import triton
import triton.language as tl

from preheat.devices.cuda.kernels.common import store_rounded, wait_for_inputs
from preheat.devices.cuda.kernels.matmul import activate, add_splits, finish, is_last_split, sum_products

_LEAST_LOGIT = tl.constexpr(-3e38)
_CONVERTED_COLUMNS = tl.constexpr(2048)


@triton.jit(do_not_specialize=["rows"])
def route(
    logits: tl.tensor,  # [rows, EXPERTS]
    x: tl.tensor,  # [rows, WIDTH]
    chosen: tl.tensor,  # [rows, TOP_K] int32: each choice's expert
    shares: tl.tensor,  # [rows, TOP_K] float32: each choice's weight in the sum
    rounded_x: tl.tensor,  # [rows, WIDTH] float16
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZES: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Chooses the experts of ROWS rows in each program. It also rounds the rows to float16, which saves a launch."""
    wait_for_inputs(PDL)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    expert = tl.arange(0, PADDED_EXPERTS)[None, :]
    exists = (row < rows) & (expert < EXPERTS)
    values = tl.load(logits + row * EXPERTS + expert, exists, float("-inf")).to(tl.float32)
    for start in tl.static_range(0, WIDTH, _CONVERTED_COLUMNS):
        column = start + tl.arange(0, _CONVERTED_COLUMNS)[None, :]
        is_in_x = (row < rows) & (column < WIDTH)
        x_block = tl.load(x + row * WIDTH + column, is_in_x, 0.0).to(tl.float32)
        store_rounded(rounded_x + row * WIDTH + column, x_block, is_in_x)

    # Only padding and the experts already taken are at -inf, so a row gets TOP_K real ones even if it holds NaN.
    remaining = tl.where(exists, tl.where(values > _LEAST_LOGIT, values, _LEAST_LOGIT), float("-inf"))
    exponentials = tl.exp(values - tl.max(remaining, 1)[:, None])
    ranks = tl.full((ROWS, PADDED_EXPERTS), -1, tl.int32)
    for rank in range(TOP_K):
        is_best = expert == tl.argmax(remaining, 1, tie_break_left=True)[:, None]
        ranks = tl.where(is_best, rank, ranks)
        remaining = tl.where(is_best, float("-inf"), remaining)
    if RENORMALIZES:
        exponentials = tl.where(ranks >= 0, exponentials, 0.0)
    is_chosen = exists & (ranks >= 0)
    tl.store(chosen + row * TOP_K + ranks, expert, is_chosen)
    tl.store(shares + row * TOP_K + ranks, exponentials / tl.sum(exponentials, 1)[:, None], is_chosen)


@triton.jit(do_not_specialize=["rows"])
def group_by_expert(
    chosen: tl.tensor,  # [rows, TOP_K]
    groups: tl.tensor,  # [experts, rows] int32: each expert's choices, in order, followed by anything
    group_sizes: tl.tensor,  # [experts] int32
    rows: tl.tensor,
    TOP_K: tl.constexpr,
    CHOICES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Lists one expert's choices in each program, which looks through CHOICES at a time."""
    wait_for_inputs(PDL)
    expert = tl.program_id(0)
    size = 0
    for start in range(0, rows * TOP_K, CHOICES):
        choice = start + tl.arange(0, CHOICES)
        is_member = tl.load(chosen + choice, choice < rows * TOP_K, -1) == expert
        tl.store(groups + expert * rows + size + tl.cumsum(is_member.to(tl.int32), 0) - 1, choice, is_member)
        size += tl.sum(is_member.to(tl.int32), 0)
    tl.store(group_sizes + expert, size)


@triton.jit
def _store_choices(
    sums: tl.tensor,
    choice: tl.tensor,
    choice_exists: tl.tensor,
    result: tl.tensor,
    outputs: tl.constexpr,
    GATED: tl.constexpr,
) -> None:
    """Stores a tile of [choices, outputs] sums, or half as many SwiGLU results if GATED."""
    if GATED:
        gate, up = tl.split(tl.reshape(sums, (sums.shape[0], sums.shape[1] // 2, 2)))
        values = activate(gate, "silu") * up
    else:
        values = sums
    WIDTH: tl.constexpr = outputs // 2 if GATED else outputs
    column = tl.program_id(0) * values.shape[1] + tl.arange(0, values.shape[1])[None, :]
    store_rounded(result + choice[:, None] * WIDTH + column, values, choice_exists[:, None] & (column < WIDTH))


@triton.jit(do_not_specialize=["rows"])
def grouped_matmul(
    x: tl.tensor,  # float16: [rows, inputs] if GATED, and else [choices, inputs]
    weights: tl.tensor,  # of EXPERTS * outputs outputs, as `sum_products` takes them
    scales: tl.tensor,
    zeros: tl.tensor,
    scale_unit: tl.tensor,
    groups: tl.tensor,  # [EXPERTS, rows]
    group_sizes: tl.tensor,  # [EXPERTS]
    result: tl.tensor,  # [choices, outputs] float16, or half as wide if GATED
    rows: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    EXPERTS: tl.constexpr,
    PADDED_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes OUTPUTS outputs for ROWS choices of one expert in each program: of gate and up if GATED, else of down.

    The grid is (tiles of outputs, tiles of choices). It has as many of the latter as any routing could need, and those
    that this one does not need end at once. An expert's tiles run together, and so share its weights in the L2 cache.
    """
    wait_for_inputs(PDL)
    every_expert = tl.arange(0, PADDED_EXPERTS)
    tile_counts = tl.cdiv(tl.load(group_sizes + every_expert, every_expert < EXPERTS, 0), ROWS)
    is_earlier = tl.cumsum(tile_counts, 0) <= tl.program_id(1)
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert >= EXPERTS:
        return
    member = (tl.program_id(1) - tl.sum(tl.where(is_earlier, tile_counts, 0), 0)) * ROWS + tl.arange(0, ROWS)
    exists = member < tl.load(group_sizes + expert)
    choice = tl.load(groups + expert * rows + member, exists, 0)
    x_row = choice // TOP_K if GATED else choice
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    sums = sum_products(
        *(x, x_row, exists, weights, scales, zeros, scale_unit, expert * outputs + output, output < outputs, 0),
        *(EXPERTS * outputs, inputs, FORMAT, GROUP_SIZE, INPUTS, 1),
    )
    _store_choices(sums, choice, exists, result, outputs, GATED)


@triton.jit(do_not_specialize=["rows"])
def add_choices(
    expert_results: tl.tensor,  # [choices, WIDTH]
    shares: tl.tensor,  # [choices]
    residual: tl.tensor,  # [rows, WIDTH]
    result: tl.tensor,  # [rows, WIDTH] float32
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    TOP_K: tl.constexpr,
    ELEMENTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Adds the weighted results of each row's experts to the residual, for ELEMENTS of it in each program."""
    wait_for_inputs(PDL)
    index = tl.program_id(0) * ELEMENTS + tl.arange(0, ELEMENTS)
    exists = index < rows * WIDTH
    sums = tl.load(residual + index, exists, 0.0).to(tl.float32)
    for rank in tl.static_range(TOP_K):
        choice = index // WIDTH * TOP_K + rank
        values = tl.load(expert_results + choice * WIDTH + index % WIDTH, exists, 0.0)
        sums += tl.load(shares + choice, exists, 0.0) * values
    tl.store(result + index, sums, exists)


@triton.jit
def choice_matmul(
    x: tl.tensor,  # float16: [rows, inputs] if GATED, and else [choices, inputs]
    weights: tl.tensor,  # of EXPERTS * outputs outputs, as `sum_products` takes them
    scales: tl.tensor,
    zeros: tl.tensor,
    scale_unit: tl.tensor,
    chosen: tl.tensor,  # [choices]
    shares: tl.tensor,  # [choices]
    residual: tl.tensor,  # [rows, outputs], or None if GATED
    result: tl.tensor,  # [choices, outputs / 2] float16 if GATED, and else [rows, outputs]
    partial_sums: tl.tensor,  # [rows * tiles, TOP_K, 1, OUTPUTS] float32, or None if GATED
    arrivals: tl.tensor,  # [rows * tiles], which are zero before and after
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    GATED: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    INPUTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes OUTPUTS outputs of one choice in each program, for rows that are too few to have experts in common.

    The grid is (tiles of outputs, choices). Only the first of a tile's ROWS is used. In the down projection, a row's
    choices are added up as the parts of split-K are, by the last of them to finish.
    """
    wait_for_inputs(PDL)
    choice = tl.program_id(1)
    row = choice // TOP_K
    is_first = tl.arange(0, ROWS) == 0
    x_row = tl.full((ROWS,), row if GATED else choice, tl.int32)
    output = tl.program_id(0) * OUTPUTS + tl.arange(0, OUTPUTS)
    stacked_output = tl.load(chosen + choice) * outputs + output
    sums = sum_products(
        *(x, x_row, is_first, weights, scales, zeros, scale_unit, stacked_output, output < outputs, 0),
        *(EXPERTS * outputs, inputs, FORMAT, GROUP_SIZE, INPUTS, 1),
    )
    sums = tl.sum(tl.where(is_first[:, None], sums, 0.0), 0)[None, :]
    exists = tl.full((1,), True, tl.int1)
    if GATED:
        _store_choices(sums, tl.full((1,), choice, tl.int32), exists, result, outputs, GATED)
    else:
        tile = row * tl.num_programs(0) + tl.program_id(0)
        if is_last_split(sums * tl.load(shares + choice), exists, partial_sums, arrivals, tile, choice % TOP_K, TOP_K):
            total = add_splits(exists, partial_sums, arrivals, tile, OUTPUTS, TOP_K)
            finish(total, row, tl.program_id(0) * OUTPUTS, None, residual, result, row + 1, outputs, False, None)
