"""Reads quantized weights, which stay packed on the card.

An output's inputs are cut into chunks of 16 words of 32 bits, and a chunk into planes of 32 inputs: four for 4-bit
codes, and two for 8-bit ones. Each half of a word has one code of every plane, with the first plane's lowest:

    word i of a 4-bit chunk, from bit 0    2i  2i+32  2i+64  2i+96 | 2i+1  2i+33  2i+65  2i+97

One mask thus picks out two neighbouring inputs, which is what a register holds for the tensor cores, and no code has to
move between threads. The same chunk of all outputs lies together, so that a tile is a few long runs of memory:

    codes   [chunks, outputs, 16] int32
    scales  [groups, outputs] float16, in multiples of the matrix's `scale_unit`
    zeros   [groups, outputs] uint8, or None
"""

import triton
import triton.language as tl

from preheat.devices.cuda.kernels.common import store_rounded, wait_for_inputs
from preheat.devices.cuda.kernels.rows import load_indices

CHUNK_WORDS = tl.constexpr(16)
PLANE_INPUTS = tl.constexpr(32)


@triton.jit
def _as_float16(words: tl.tensor) -> tl.tensor:
    """Reads [outputs, chunks, CHUNK_WORDS] words as the [outputs, chunks, PLANE_INPUTS] numbers in their halves."""
    halves = tl.join(words.to(tl.int16), (words >> 16).to(tl.int16))
    return tl.reshape(halves, (words.shape[0], words.shape[1], PLANE_INPUTS)).to(tl.float16, bitcast=True)


@triton.jit
def _fp8_plane(words: tl.tensor) -> tl.tensor:
    """Decodes the high byte of each half. In float16 the exponent's bias is 8 more, so the result is a 256th."""
    return _as_float16((words & ~0x7FFF7FFF) | ((words >> 1) & 0x3F803F80))


@triton.jit
def _decode(words: tl.tensor, zeros: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Returns `code - zero` in float16, exactly, in the shape [outputs, chunks, planes, PLANE_INPUTS].

    Conversions from integers are slow. So a code is put into the mantissa of 1024 (0x6400), whose bit 0 counts 1, or of
    64 (0x5400), whose bit 4 does. That number is then subtracted together with the zero point.
    """
    if FORMAT == "fp8":
        return tl.permute(tl.join(_fp8_plane(words << 8), _fp8_plane(words)), (0, 1, 3, 2))
    elif FORMAT == "int8":
        low = _as_float16(words & 0x00FF00FF | 0x64006400)
        high = _as_float16((words >> 8) & 0x00FF00FF | 0x64006400)
        return tl.permute(tl.join(low, high), (0, 1, 3, 2)) - (zeros + 1024)
    else:
        first = _as_float16(words & 0x000F000F | 0x64006400)
        second = _as_float16(words & 0x00F000F0 | 0x54005400)
        third = _as_float16((words >> 8) & 0x000F000F | 0x64006400)
        fourth = _as_float16((words >> 8) & 0x00F000F0 | 0x54005400)
        planes = tl.join(tl.join(first, third), tl.join(second, fourth))
        planes = tl.permute(tl.reshape(planes, (words.shape[0], words.shape[1], PLANE_INPUTS, 4)), (0, 1, 3, 2))
        offsets = tl.where(tl.arange(0, 4) % 2 == 0, 1024, 64).to(tl.float16)
        return planes - (zeros + offsets[None, None, :, None])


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

    word = tl.arange(0, CHUNKS * CHUNK_WORDS)[None, :]
    within_block = (word // CHUNK_WORDS * outputs + output[:, None]) * CHUNK_WORDS + word % CHUNK_WORDS
    plane = block * (CHUNKS * PLANES) + tl.arange(0, CHUNKS * PLANES)[None, :]
    group_at = plane // (GROUP_SIZE // PLANE_INPUTS) * outputs + output[:, None]
    word_exists = output_exists[:, None]
    plane_exists = output_exists[:, None]
    if inputs % INPUTS:
        word_exists &= (block * CHUNKS + word // CHUNK_WORDS) * (PLANES * PLANE_INPUTS) < inputs
        plane_exists &= plane * PLANE_INPUTS < inputs

    block_codes = codes + tl.cast(block, tl.int64) * (CHUNKS * outputs * CHUNK_WORDS)
    words = tl.reshape(tl.load(block_codes + within_block, word_exists, 0), (OUTPUTS, CHUNKS, CHUNK_WORDS))
    plane_scales = tl.reshape(tl.load(scales + group_at, plane_exists, 0.0), (OUTPUTS, CHUNKS, PLANES, 1))
    if zeros is None:
        plane_zeros = tl.full((1, 1, 1, 1), 8 if FORMAT == "int4" else 128, tl.float16)
    else:
        plane_zeros = tl.reshape(tl.load(zeros + group_at, plane_exists, 0), (OUTPUTS, CHUNKS, PLANES, 1))
        plane_zeros = plane_zeros.to(tl.float16)
    weights = _decode(words, plane_zeros, FORMAT).to(dtype) * plane_scales.to(dtype)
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
