"""Kernels that work on each row by itself."""

import triton
import triton.language as tl

from preheat.devices.cuda.kernels.common import store_rounded, wait_for_inputs


@triton.jit(do_not_specialize=["rows"])
def rms_norm(
    x: tl.tensor,  # [rows, WIDTH]
    gain: tl.tensor,  # [WIDTH]
    result: tl.tensor,  # [rows, WIDTH]
    epsilon: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Normalizes ROWS rows in each program."""
    wait_for_inputs(PDL)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, PADDED_WIDTH)[None, :]
    exists = (row < rows) & (column < WIDTH)
    values = tl.load(x + row * WIDTH + column, exists, 0.0).to(tl.float32)
    gains = tl.load(gain + column, column < WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + epsilon)[:, None]
    store_rounded(result + row * WIDTH + column, values * scale * gains, exists)


@triton.jit
def load_indices(pointers: tl.tensor, exists: tl.tensor, sampled_tokens: tl.tensor) -> tl.tensor:
    """Loads indices of rows. A negative one is a `pending_token`, and gives the token that the step before sampled."""
    index = tl.load(pointers, exists, 0)
    return tl.where(index < 0, tl.load(sampled_tokens - 1 - index, index < 0, 0), index)


@triton.jit(do_not_specialize=["source_rows", "rows"])
def gather_rows(
    source: tl.tensor,  # [source_rows, WIDTH]
    indices: tl.tensor,  # [rows]
    sampled_tokens: tl.tensor,  # [sequences], from the step before
    result: tl.tensor,  # [rows, WIDTH]
    source_rows: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Copies the rows that `indices` name, ROWS in each program."""
    wait_for_inputs(PDL)
    row = (tl.program_id(0) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, PADDED_WIDTH)[None, :]
    exists = (row < rows) & (column < WIDTH)
    index = load_indices(indices + row, row < rows, sampled_tokens)
    # A step that sampled NO_TOKEN may have been followed by this one already. Its row is then zeros.
    is_in_source = (index >= 0) & (index < source_rows)
    values = tl.load(source + index.to(tl.int64) * WIDTH + column, exists & is_in_source, 0.0)
    tl.store(result + row * WIDTH + column, values.to(result.dtype.element_ty), exists)
