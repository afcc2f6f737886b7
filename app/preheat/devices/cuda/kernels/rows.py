"""Kernels that work on each row by itself."""

import triton
import triton.language as tl

from preheat.devices.cuda.kernels.common import store_rounded, wait_for_inputs


@triton.jit
def rms_norm(
    x: tl.tensor,  # [rows, WIDTH]
    gain: tl.tensor,  # [WIDTH]
    result: tl.tensor,  # [rows, WIDTH]
    epsilon: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Normalizes one row in each program."""
    wait_for_inputs(PDL)
    columns = tl.arange(0, PADDED_WIDTH)
    exists = columns < WIDTH
    offsets = tl.program_id(0) * WIDTH + columns
    values = tl.load(x + offsets, exists, 0.0).to(tl.float32)
    gains = tl.load(gain + columns, exists, 0.0)
    store_rounded(result + offsets, values * tl.rsqrt(tl.sum(values * values) / WIDTH + epsilon) * gains, exists)


@triton.jit(do_not_specialize=["source_rows"])
def gather_rows(
    source: tl.tensor,  # [source_rows, WIDTH]
    indices: tl.tensor,  # [rows]
    sampled_tokens: tl.tensor,  # [sequences], from the step before
    result: tl.tensor,  # [rows, WIDTH]
    source_rows: tl.tensor,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Copies the rows that `indices` name. A negative index is a `pending_token`. The grid is (rows, column blocks)."""
    wait_for_inputs(PDL)
    row = tl.program_id(0)
    index = tl.load(indices + row)
    if index < 0:
        index = tl.load(sampled_tokens - 1 - index)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    exists = columns < WIDTH
    # A step that sampled NO_TOKEN may have been followed by this one already. Its row is then zeros.
    is_in_source = (index >= 0) & (index < source_rows)
    values = tl.load(source + index.to(tl.int64) * WIDTH + columns, exists & is_in_source, 0.0)
    tl.store(result + row * WIDTH + columns, values.to(result.dtype.element_ty), exists)
