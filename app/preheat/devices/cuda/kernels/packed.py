"""Reads quantized weights, which stay packed on the card.

An output's inputs are cut into chunks of 16 words of 32 bits, and a chunk into planes of 32 inputs: four for 4-bit
codes, and two for 8-bit ones. Each half of a word has one code of every plane, with the first plane's lowest:

    word i of a 4-bit chunk, from bit 0    2i  2i+32  2i+64  2i+96 | 2i+1  2i+33  2i+65  2i+97

One mask thus picks out two neighbouring inputs, which is what a register holds for the tensor cores, and no code has to
move between threads. A chunk is stored as two runs of 8 words. The same run of all outputs lies together, so that a
tile is a few long stretches of memory:

    codes   [runs, outputs, RUN_WORDS] int32
    scales  [groups, outputs] float16
    zeros   [groups, outputs] float16, decoded as the codes are; or None

A weight is `(decoded code - zero) * scale`, times the one `scale_unit` of the matrix.

Triton unpacks in the tensor cores' own layout only if all that lies between the loads and the product is arithmetic on
single elements, and changes of shape. `tl.fma`, or zero points loaded as bytes, can make it take a detour through
shared memory. tests/devices/test_cuda_cards.py watches for that.
"""

import triton
import triton.language as tl

from preheat.devices.cuda.kernels.common import store_rounded, wait_for_inputs
from preheat.devices.cuda.kernels.rows import load_indices

RUN_WORDS = tl.constexpr(8)
PLANE_INPUTS = tl.constexpr(32)
_INTEGER_DIVISOR = tl.constexpr(512)
DIVISORS = {"int4": _INTEGER_DIVISOR.value, "int8": _INTEGER_DIVISOR.value, "fp8": 256}
"""Decoding leaves a code's value divided by this, for which `scale_unit` makes up."""


@triton.jit
def _as_float16(words: tl.tensor) -> tl.tensor:
    """Reads [outputs, chunks, 16] words as the [outputs, chunks, PLANE_INPUTS] numbers in their halves."""
    halves = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))
    return tl.reshape(halves, (words.shape[0], words.shape[1], PLANE_INPUTS)).to(tl.float16, bitcast=True)


@triton.jit
def _fp8_plane(words: tl.tensor) -> tl.tensor:
    """Decodes the high byte of each half. In float16 the exponent's bias is 8 more, so the result is a 256th."""
    return _as_float16((words & ~0x7FFF7FFF) | ((words >> 1) & 0x3F803F80))


@triton.jit
def _integer_plane(words: tl.tensor, MASK: tl.constexpr) -> tl.tensor:
    """Returns a 512th of the code that MASK picks out of each half.

    Conversions from integers are slow, and none is needed: read as a float16, an integer under 1024 is that many times
    2^-24. The factor also makes up for where in its byte the code lies, which saves a shift.
    """
    LOWEST_BIT: tl.constexpr = MASK & -MASK
    return _as_float16(words & (MASK * 0x10001)) * (2.0**24 / _INTEGER_DIVISOR / LOWEST_BIT)


@triton.jit
def _decode(words: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Returns the codes over the format's DIVISORS, exactly, as [outputs, chunks, planes, PLANE_INPUTS] float16."""
    if FORMAT == "fp8":
        planes = tl.join(_fp8_plane(words << 8), _fp8_plane(words))
    elif FORMAT == "int8":
        planes = tl.join(_integer_plane(words, 0xFF), _integer_plane(words >> 8, 0xFF))
    else:
        even = tl.join(_integer_plane(words, 0x0F), _integer_plane(words >> 8, 0x0F))
        odd = tl.join(_integer_plane(words, 0xF0), _integer_plane(words >> 8, 0xF0))
        planes = tl.reshape(tl.join(even, odd), (words.shape[0], words.shape[1], PLANE_INPUTS, 4))
    return tl.permute(planes, (0, 1, 3, 2))


@triton.jit
def load_packed(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    output: tl.tensor,
    output_exists: tl.tensor,
    block: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    INPUTS: tl.constexpr,
    dtype: tl.constexpr,
) -> tl.tensor:
    """Returns a block of INPUTS weights for each `output`, in multiples of `scale_unit`. Those beyond the end are 0."""
    OUTPUTS: tl.constexpr = output.shape[0]
    PLANES: tl.constexpr = 4 if FORMAT == "int4" else 2
    CHUNKS: tl.constexpr = INPUTS // (PLANES * PLANE_INPUTS)

    # Shared memory gets the shape of this load. With short runs, the threads of a warp then read from different banks.
    run = block * (2 * CHUNKS) + tl.arange(0, 2 * CHUNKS)[:, None, None]
    plane = block * (CHUNKS * PLANES) + tl.arange(0, CHUNKS * PLANES)[None, :]
    word_exists = output_exists[None, :, None]
    plane_exists = output_exists[:, None]
    if inputs % INPUTS:
        word_exists &= run // 2 * (PLANES * PLANE_INPUTS) < inputs
        plane_exists &= plane * PLANE_INPUTS < inputs

    word_at = (run * outputs + output[None, :, None]) * RUN_WORDS + tl.arange(0, RUN_WORDS)[None, None, :]
    words = tl.reshape(
        tl.permute(tl.load(codes + word_at, word_exists, 0), (1, 0, 2)), (OUTPUTS, CHUNKS, 2 * RUN_WORDS)
    )
    group_at = plane // (GROUP_SIZE // PLANE_INPUTS) * outputs + output[:, None]
    plane_scales = tl.reshape(tl.load(scales + group_at, plane_exists, 0.0), (OUTPUTS, CHUNKS, PLANES, 1))
    steps = _decode(words, FORMAT)
    if zeros is not None:
        steps -= tl.reshape(tl.load(zeros + group_at, plane_exists, 0.0), (OUTPUTS, CHUNKS, PLANES, 1))
    elif FORMAT != "fp8":
        steps -= (8 if FORMAT == "int4" else 128) / _INTEGER_DIVISOR
    weights = steps.to(dtype) * plane_scales.to(dtype)
    return tl.reshape(weights, (OUTPUTS, INPUTS))


@triton.jit(do_not_specialize=["rows"])
def unpack_rows(
    codes: tl.tensor,
    scales: tl.tensor,
    zeros: tl.tensor,
    scale_unit: tl.tensor,
    indices: tl.tensor,  # [rows], as `gather_rows` takes them, or None for every output in order
    sampled_tokens: tl.tensor,
    result: tl.tensor,  # [rows, inputs]
    rows: tl.tensor,
    outputs: tl.constexpr,
    inputs: tl.constexpr,
    FORMAT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    INPUTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Dequantizes INPUTS weights of ROWS outputs in each program. The grid is (blocks of inputs, blocks of rows)."""
    wait_for_inputs(PDL)
    block = tl.program_id(0)
    row = tl.program_id(1) * ROWS + tl.arange(0, ROWS)
    output = row if indices is None else load_indices(indices + row, row < rows, sampled_tokens)
    exists = (output >= 0) & (output < outputs)
    weights = load_packed(
        codes, scales, zeros, output, exists, block, outputs, inputs, FORMAT, GROUP_SIZE, INPUTS, tl.float32
    )
    column = block * INPUTS + tl.arange(0, INPUTS)[None, :]
    targets = result + row.to(tl.int64)[:, None] * inputs + column
    store_rounded(targets, weights * scale_unit, (row < rows)[:, None] & (column < inputs))
