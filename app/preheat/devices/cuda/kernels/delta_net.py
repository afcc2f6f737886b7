"""Gated DeltaNet. `Step.delta_net` has the formulas, and ../delta_net.py says which of these kernels a step takes.

The kernels have these arguments in common:

    inputs   [rows, convolved width + HEADS * VALUE_SIZE]: queries, keys, values and output gates
    gates    [rows, 2, HEADS]: `b` and `a`
    decay    [2, HEADS]: `rate` and `bias`
    mixed    [rows, convolved width], float16 for blocks: queries and keys of length 1, and values, all convolved
    states   float32, STATE_STRIDE apart: a rolling buffer [TAPS - 1, convolved width], and the memories
             [HEADS, KEY_SIZE, VALUE_SIZE]
    chunks   a list in the plan: its length, and then each chunk's first row, number of rows and state index
    blocks   such a list of the blocks of the long chunks, which have at most BLOCK rows each
    result   [rows, HEADS, VALUE_SIZE] float16

HEADS are the value heads. A kernel goes through a list in strides of its grid, so that one launch serves any batch.
Rows outside a chunk are never loaded, not even to be multiplied by zero, since they may hold what is no number.
"""

import triton
import triton.language as tl

from preheat.devices.cuda import plan as plan_layout
from preheat.devices.cuda.kernels.common import store_rounded, wait_for_inputs

_SPAN_WORDS = tl.constexpr(plan_layout.SPAN_WORDS)
_LENGTH_EPSILON = tl.constexpr(1e-6)
# This already leaves nothing of a memory. With any less, sums over a block would be too coarse to subtract.
_LEAST_LOG_DECAY = tl.constexpr(-30.0)


@triton.jit
def _span(spans: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Returns the first row, the number of rows and the state index of one entry in a list of chunks or blocks."""
    words = spans + 1 + index * _SPAN_WORDS
    return tl.load(words), tl.load(words + 1), tl.load(words + 2).to(tl.int64)


@triton.jit
def _strength_and_log_decay(
    gates: tl.tensor, decay: tl.tensor, row: tl.tensor, head: tl.tensor, exists: tl.tensor, HEADS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Returns how strongly rows write to a head's memory, and the logarithm of what they keep of it, or zeros."""
    b = tl.load(gates + row * (2 * HEADS) + head, exists, 0.0).to(tl.float32)
    a = tl.load(gates + row * (2 * HEADS) + HEADS + head, exists, 0.0).to(tl.float32) + tl.load(decay + HEADS + head)
    softplus = tl.maximum(a, 0.0) + tl.log(1.0 + tl.exp(-tl.abs(a)))
    log_decay = tl.maximum(-tl.load(decay + head) * softplus, _LEAST_LOG_DECAY, propagate_nan=tl.PropagateNan.ALL)
    return tl.where(exists, 1.0 / (1.0 + tl.exp(-b)), 0.0), tl.where(exists, log_decay, 0.0)


@triton.jit
def _norm_and_gate(
    recalled: tl.tensor, output_gates: tl.tensor, gains: tl.tensor, epsilon: tl.tensor, KEY_SIZE: tl.constexpr
) -> tl.tensor:
    """Returns the result for what queries of length 1 have recalled. The last axis is that of one head's values."""
    scaled = recalled * (KEY_SIZE**-0.5)
    mean_square = tl.sum(scaled * scaled, -1, keep_dims=True) / recalled.shape[-1]
    return scaled * tl.rsqrt(mean_square + epsilon) * gains * output_gates * tl.sigmoid(output_gates)


@triton.jit(do_not_specialize=["rows"])
def convolve_heads(
    inputs: tl.tensor,
    records: tl.tensor,  # [rows, 3], as in convolution.py
    states: tl.tensor,
    taps: tl.tensor,  # [TAPS, convolved width]
    mixed: tl.tensor,
    rows: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Fills `mixed`. Each program takes KEY_SIZE channels of ROWS rows, and the grid has the channels first."""
    wait_for_inputs(PDL)
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    INPUT_WIDTH: tl.constexpr = WIDTH + HEADS * VALUE_SIZE
    row = (tl.program_id(1) * ROWS + tl.arange(0, ROWS))[:, None]
    channel = (tl.program_id(0) * KEY_SIZE + tl.arange(0, KEY_SIZE))[None, :]
    state_index = tl.load(records + row * 3, row < rows, -1)
    rows_before = tl.load(records + row * 3 + 1, row < rows, 0)
    exists = (state_index >= 0) & (channel < WIDTH)
    buffers = states + state_index.to(tl.int64) * STATE_STRIDE + channel

    convolved = tl.zeros((ROWS, KEY_SIZE), tl.float32)
    for age in tl.static_range(TAPS):
        signal = tl.load(inputs + (row - age) * INPUT_WIDTH + channel, exists & (rows_before >= age), 0.0).to(
            tl.float32
        )
        if age > 0:
            signal += tl.load(buffers + (TAPS - 1 - age + rows_before) * WIDTH, exists & (rows_before < age), 0.0)
        # Loaded for every row, the taps are laid out like the signal, which then need not pass through shared memory.
        convolved += signal * tl.load(taps + (TAPS - 1 - age) * WIDTH + channel, exists, 0.0)
    activated = convolved * tl.sigmoid(convolved)
    if tl.program_id(0) < 2 * KEY_HEADS:
        activated *= tl.rsqrt(tl.sum(activated * activated, 1, keep_dims=True) + _LENGTH_EPSILON)
    store_rounded(mixed + row * WIDTH + channel, activated, exists)


@triton.jit
def _roll_buffer(
    chunk_inputs: tl.tensor,
    buffer: tl.tensor,
    count: tl.tensor,
    WIDTH: tl.constexpr,
    INPUT_WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """Moves this program's CHANNELS of a rolling buffer on by a chunk of `count` rows."""
    place = tl.arange(0, PADDED_TAPS)[:, None]
    channel = (tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS))[None, :]
    exists = (place < TAPS - 1) & (channel < WIDTH)
    token = place + count - (TAPS - 1)
    signal = tl.load(chunk_inputs + token * INPUT_WIDTH + channel, exists & (token >= 0), 0.0).to(tl.float32)
    signal += tl.load(buffer + (place + count) * WIDTH + channel, exists & (token < 0), 0.0)
    tl.debug_barrier()  # Every thread has read the old values by now.
    tl.store(buffer + place * WIDTH + channel, signal, exists)


@triton.jit
def scan_tokens(
    chunks: tl.tensor,  # all of the batch's
    inputs: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    decay: tl.tensor,
    gain: tl.tensor,  # [VALUE_SIZE]
    states: tl.tensor,
    result: tl.tensor,
    epsilon: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    PADDED_TAPS: tl.constexpr,
    ROLLED_CHANNELS: tl.constexpr,
    MAX_TOKENS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes chunks of up to MAX_TOKENS a token at a time, with a head's memory in registers, as decode needs.

    It also moves the rolling buffers of all chunks on, now that `convolve_heads` has read them. The grid is
    (HEADS, any number).
    """
    wait_for_inputs(PDL)
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_SIZE
    WIDTH: tl.constexpr = 2 * KEY_WIDTH + HEADS * VALUE_SIZE
    INPUT_WIDTH: tl.constexpr = WIDTH + HEADS * VALUE_SIZE
    head = tl.program_id(0)
    in_key, in_value = tl.arange(0, KEY_SIZE)[:, None], tl.arange(0, VALUE_SIZE)[None, :]
    head_queries = mixed + head // (HEADS // KEY_HEADS) * KEY_SIZE
    value_columns = head * VALUE_SIZE + in_value
    gains = tl.load(gain + in_value)
    for index in range(tl.program_id(1), tl.load(chunks), tl.num_programs(1)):
        first_row, count, state_index = _span(chunks, index)
        state = states + state_index * STATE_STRIDE
        if count <= MAX_TOKENS:
            head_memory = state + (TAPS - 1) * WIDTH + head * (KEY_SIZE * VALUE_SIZE)
            stored_memory = head_memory + in_key * VALUE_SIZE + in_value
            memory = tl.load(stored_memory)
            for row in range(first_row, first_row + count):
                query = tl.load(head_queries + row * WIDTH + in_key).to(tl.float32)
                key = tl.load(head_queries + row * WIDTH + KEY_WIDTH + in_key).to(tl.float32)
                value = tl.load(mixed + row * WIDTH + 2 * KEY_WIDTH + value_columns).to(tl.float32)
                output_gates = tl.load(inputs + row * INPUT_WIDTH + WIDTH + value_columns).to(tl.float32)
                strength, log_decay = _strength_and_log_decay(gates, decay, row, head, count > 0, HEADS)
                memory *= tl.exp(log_decay)
                memory += key * (strength * (value - tl.sum(key * memory, 0, keep_dims=True)))
                recalled = tl.sum(query * memory, 0, keep_dims=True)
                gated = _norm_and_gate(recalled, output_gates, gains, epsilon, KEY_SIZE)
                store_rounded(result + row * (HEADS * VALUE_SIZE) + value_columns, gated, None)
            tl.store(stored_memory, memory)
        chunk_inputs = inputs + first_row * INPUT_WIDTH
        _roll_buffer(chunk_inputs, state, count, WIDTH, INPUT_WIDTH, TAPS, PADDED_TAPS, ROLLED_CHANNELS)


@triton.jit
def _invert_unit_triangle(below_diagonal: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Returns the inverse of a lower triangular matrix with ones on its diagonal, by block forward substitution.

    Each round joins pairs of inverted blocks on the diagonal into blocks of twice the size:

        [A 0]^-1   [ A^-1          0   ]
        [C B]    = [-B^-1 C A^-1   B^-1]

    Every intermediate is part of the true inverse, whose elements are at most about 1 here. The powers of the matrix,
    of which the inverse is also a sum, grow to 10^17 where keys repeat.
    """
    row, column = tl.arange(0, SIZE)[:, None], tl.arange(0, SIZE)[None, :]
    differing_bits = row ^ column  # The highest of them tells in which round an element is in a corner C.
    inverse = tl.where(row == column, 1.0, tl.where(differing_bits == 1, -below_diagonal, 0.0)).to(tl.float16)
    negated = (-below_diagonal).to(tl.float16)
    for level in range(1, SIZE.bit_length() - 1):
        is_corner = differing_bits >> level == 1
        partial = tl.dot(tl.where(is_corner, negated, 0.0).to(tl.float16), inverse).to(tl.float16)
        inverse = tl.where(is_corner, tl.dot(inverse, partial).to(tl.float16), inverse)
    return inverse


@triton.jit(do_not_specialize=["rows"])
def solve_blocks(
    blocks: tl.tensor,
    mixed: tl.tensor,
    gates: tl.tensor,
    decay: tl.tensor,
    solutions: tl.tensor,  # [HEADS, rows, BLOCK] float16: how much of each token's error is in this row's update
    scores: tl.tensor,  # [HEADS, rows, BLOCK] float16: how much of each token's update this row's query recalls
    log_kept: tl.tensor,  # [HEADS, rows]: the logarithm of what is left at this row of the memory before its block
    rows: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Does the part of chunked prefill that needs no memory, for all blocks at once. The grid is (HEADS, any number).

    A token's error is its value, less what its key recalls from the memory before its block. Its update, which it adds
    to the memory, also depends on the block's earlier updates, through a triangular system of equations.
    """
    wait_for_inputs(PDL)
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_SIZE
    WIDTH: tl.constexpr = 2 * KEY_WIDTH + HEADS * VALUE_SIZE
    head = tl.program_id(0)
    token = tl.arange(0, BLOCK)
    query_columns = head // (HEADS // KEY_HEADS) * KEY_SIZE + tl.arange(0, KEY_SIZE)[None, :]
    for index in range(tl.program_id(1), tl.load(blocks), tl.num_programs(1)):
        first_row, count, _ = _span(blocks, index)
        row = first_row + token
        exists = token < count
        queries = tl.load(mixed + row[:, None] * WIDTH + query_columns, exists[:, None], 0.0)
        keys = tl.load(mixed + row[:, None] * WIDTH + KEY_WIDTH + query_columns, exists[:, None], 0.0)
        strengths, log_decays = _strength_and_log_decay(gates, decay, row, head, exists, HEADS)
        logarithms = tl.cumsum(log_decays, 0)
        tl.store(log_kept + head * rows + row, logarithms, exists)

        # This much of the update of a column's token is left at a row's.
        carried = tl.exp(tl.where(token[:, None] >= token, logarithms[:, None] - logarithms[None, :], float("-inf")))
        offsets = (head * rows + row[:, None]) * BLOCK + token[None, :]
        tl.store(scores + offsets, (tl.dot(queries, tl.trans(keys)) * carried).to(tl.float16), exists[:, None])
        overlaps = tl.dot(keys, tl.trans(keys)) * carried * strengths[:, None]
        inverse = _invert_unit_triangle(tl.where(token[:, None] > token, overlaps, 0.0), BLOCK)
        tl.store(solutions + offsets, (inverse * strengths[None, :]).to(tl.float16), exists[:, None])


@triton.jit(do_not_specialize=["rows"])
def scan_blocks(
    chunks: tl.tensor,  # the long ones
    mixed: tl.tensor,
    solutions: tl.tensor,  # These three are from `solve_blocks`.
    scores: tl.tensor,
    log_kept: tl.tensor,
    states: tl.tensor,
    recalled: tl.tensor,  # [rows, HEADS, VALUE_SIZE] float16: `query @ memory`
    rows: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    TAPS: tl.constexpr,
    STATE_STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
    VALUES: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Takes memories through the blocks of their chunks. The grid is (HEADS * VALUE_SIZE / VALUES, any number).

    A memory's columns are independent, so each program takes VALUES of them. It holds them transposed. The result of
    each product is then the left factor of the next, which tensor cores take straight from registers.
    """
    wait_for_inputs(PDL)
    KEY_WIDTH: tl.constexpr = KEY_HEADS * KEY_SIZE
    WIDTH: tl.constexpr = 2 * KEY_WIDTH + HEADS * VALUE_SIZE
    head = tl.program_id(0) // (VALUE_SIZE // VALUES)
    in_value = (tl.program_id(0) % (VALUE_SIZE // VALUES) * VALUES + tl.arange(0, VALUES))[:, None]
    in_key = tl.arange(0, KEY_SIZE)[None, :]
    token = tl.arange(0, BLOCK)
    query_columns = head // (HEADS // KEY_HEADS) * KEY_SIZE + in_key
    value_columns = head * VALUE_SIZE + in_value
    for index in range(tl.program_id(1), tl.load(chunks), tl.num_programs(1)):
        first_row, count, state_index = _span(chunks, index)
        end_row = first_row + count
        head_memory = states + state_index * STATE_STRIDE + (TAPS - 1) * WIDTH + head * (KEY_SIZE * VALUE_SIZE)
        memory = tl.load(head_memory + in_key * VALUE_SIZE + in_value)
        for block_start in range(first_row, end_row, BLOCK):
            row = block_start + token
            exists = row < end_row
            queries = tl.load(mixed + row[:, None] * WIDTH + query_columns, exists[:, None], 0.0)
            keys = tl.load(mixed + row[:, None] * WIDTH + KEY_WIDTH + query_columns, exists[:, None], 0.0)
            values = tl.load(mixed + row[None, :] * WIDTH + 2 * KEY_WIDTH + value_columns, exists[None, :], 0.0)
            offsets = (head * rows + row[:, None]) * BLOCK + token[None, :]
            solution = tl.load(solutions + offsets, exists[:, None], 0.0)
            block_scores = tl.load(scores + offsets, exists[:, None], 0.0)
            logarithms = tl.load(log_kept + head * rows + row, exists, 0.0)[None, :]
            last_logarithm = tl.load(log_kept + head * rows + tl.minimum(block_start + BLOCK, end_row) - 1)

            kept = tl.exp(logarithms)
            rounded_memory = memory.to(tl.float16)
            errors = values - kept * tl.dot(rounded_memory, tl.trans(keys))
            from_memory = kept * tl.dot(rounded_memory, tl.trans(queries))
            updates = tl.dot(errors.to(tl.float16), tl.trans(solution))
            block_recalled = tl.dot(updates.to(tl.float16), tl.trans(block_scores), from_memory)
            store_rounded(
                recalled + row[None, :] * (HEADS * VALUE_SIZE) + value_columns, block_recalled, exists[None, :]
            )
            surviving = updates * tl.exp(last_logarithm - logarithms)
            memory = tl.dot(surviving.to(tl.float16), keys, memory * tl.exp(last_logarithm))
        tl.store(head_memory + in_key * VALUE_SIZE + in_value, memory)


@triton.jit
def gate_blocks(
    blocks: tl.tensor,
    inputs: tl.tensor,
    recalled: tl.tensor,  # from `scan_blocks`
    gain: tl.tensor,  # [VALUE_SIZE]
    result: tl.tensor,
    epsilon: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Applies the norm and the output gate to the long chunks' rows. The grid is (HEADS, any number)."""
    wait_for_inputs(PDL)
    WIDTH: tl.constexpr = 2 * KEY_HEADS * KEY_SIZE + HEADS * VALUE_SIZE
    INPUT_WIDTH: tl.constexpr = WIDTH + HEADS * VALUE_SIZE
    token, in_value = tl.arange(0, BLOCK)[:, None], tl.arange(0, VALUE_SIZE)[None, :]
    value_columns = tl.program_id(0) * VALUE_SIZE + in_value
    gains = tl.load(gain + in_value)
    for index in range(tl.program_id(1), tl.load(blocks), tl.num_programs(1)):
        first_row, count, _ = _span(blocks, index)
        row = first_row + token
        exists = token < count
        offsets = row * (HEADS * VALUE_SIZE) + value_columns
        block_recalled = tl.load(recalled + offsets, exists, 0.0).to(tl.float32)
        output_gates = tl.load(inputs + row * INPUT_WIDTH + WIDTH + value_columns, exists, 0.0).to(tl.float32)
        store_rounded(result + offsets, _norm_and_gate(block_recalled, output_gates, gains, epsilon, KEY_SIZE), exists)
