"""Gated short convolutions, and the rolling buffers that are their recurrent state.

Both kernels have the grid (rows, channel blocks), and these arguments:

    inputs   [rows, 3, WIDTH]: `before`, `after` and `signal`
    records  [rows, 3]: the sequence's state index (negative for padding), and its chunk's rows before and after this
    buffers  [TAPS - 1, WIDTH] float32 in each state, STATE_STRIDE apart: the latest products, oldest first
"""

import triton
import triton.language as tl

from preheat.devices.cuda.kernels.common import store_rounded, wait_for_inputs


@triton.jit
def _past_product(
    row_inputs: tl.tensor,
    buffer: tl.tensor,
    rows_before: tl.tensor,
    exists: tl.tensor,
    AGE: tl.constexpr,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tensor:
    """Returns `before * signal` of the token AGE positions back: from this chunk, or else from the rolling buffer."""
    if rows_before >= AGE:
        before = tl.load(row_inputs - AGE * 3 * WIDTH, exists, 0.0).to(tl.float32)
        product = before * tl.load(row_inputs - AGE * 3 * WIDTH + 2 * WIDTH, exists, 0.0)
    else:
        product = tl.load(buffer + (TAPS - 1 - AGE + rows_before) * WIDTH, exists, 0.0)
    return product


@triton.jit(do_not_specialize_on_alignment=["buffers"])
def convolve(
    inputs: tl.tensor,
    records: tl.tensor,
    buffers: tl.tensor,
    taps: tl.tensor,  # [TAPS + 1, WIDTH]: the oldest token's weights first, and the bias last
    result: tl.tensor,  # [rows, WIDTH]
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes `after * conv(before * signal)`."""
    wait_for_inputs(PDL)
    row = tl.program_id(0)
    state_index, rows_before = tl.load(records + row * 3), tl.load(records + row * 3 + 1)
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    exists = (channel < WIDTH) & (state_index >= 0)
    row_inputs = inputs + row * 3 * WIDTH + channel
    buffer = buffers + state_index.to(tl.int64) * STATE_STRIDE + channel

    convolved = tl.load(taps + TAPS * WIDTH + channel, exists, 0.0)
    for tap in tl.static_range(TAPS):
        product = _past_product(row_inputs, buffer, rows_before, exists, TAPS - 1 - tap, WIDTH, TAPS)
        convolved += product * tl.load(taps + tap * WIDTH + channel, exists, 0.0)
    store_rounded(result + row * WIDTH + channel, convolved * tl.load(row_inputs + WIDTH, exists, 0.0), exists)


@triton.jit(do_not_specialize_on_alignment=["buffers"])
def roll_buffers(
    inputs: tl.tensor,
    records: tl.tensor,
    buffers: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    CHANNELS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Moves each sequence's rolling buffer on to the end of its chunk. Only the chunk's last row has work."""
    wait_for_inputs(PDL)
    row = tl.program_id(0)
    state_index, rows_before = tl.load(records + row * 3), tl.load(records + row * 3 + 1)
    if tl.load(records + row * 3 + 2) != 0:
        return
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    exists = channel < WIDTH
    row_inputs = inputs + row * 3 * WIDTH + channel
    buffer = buffers + state_index.to(tl.int64) * STATE_STRIDE + channel
    for place in tl.static_range(TAPS - 1):
        product = _past_product(row_inputs, buffer, rows_before, exists, TAPS - 2 - place, WIDTH, TAPS)
        tl.debug_barrier()  # Every thread has read this place's old value by now.
        tl.store(buffer + place * WIDTH, product, exists)
