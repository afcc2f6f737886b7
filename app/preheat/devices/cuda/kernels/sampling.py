"""Chooses a token from each row of logits, as frontend/sampling.py does.

Nothing is sorted: top-k, top-p and min-p are each a floor on the weights, which is found by narrowing down its bits.
"""

import struct

import triton
import triton.language as tl

from preheat.devices.cuda.kernels.common import wait_for_inputs

RECORD = struct.Struct("6i5f")
"""This is one row's `SamplingStep`: its vocabulary, its top-k, its number of biases, and where in the words its biases,
its allowed tokens and its seen tokens are, or 0; then temperature, top-p, min-p, uniform and repetition penalty.

The biased tokens are followed by their biases. A set of tokens has a bit for each.
"""

_RECORD_WORDS = tl.constexpr(RECORD.size // 4)
_BITS_OF_ONE = tl.constexpr(0x3F800000)
_NO_TOKEN = tl.constexpr(-1)  # These are the bits of base.py's NO_TOKEN.
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _load_float(pointers: tl.tensor) -> tl.tensor:
    return tl.load(pointers).to(tl.float32, bitcast=True)


@triton.jit
def _is_in_set(bits: tl.tensor, token: tl.tensor, exists: tl.tensor) -> tl.tensor:
    return (tl.load(bits + token // 32, exists, 0) >> (token % 32)) & 1 != 0


@triton.jit
def _write_scores(
    logits: tl.tensor, scores: tl.tensor, words: tl.tensor, record: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    """Applies the repetition penalty, the mask and the biases. A logit that is not a number becomes infinite."""
    vocabulary, biases = tl.load(record), tl.load(record + 2)
    biases_at, allowed_at, seen_at = tl.load(record + 3), tl.load(record + 4), tl.load(record + 5)
    penalty = _load_float(record + 10)
    for start in range(0, WIDTH, BLOCK):
        token = start + tl.arange(0, BLOCK)
        score = tl.load(logits + token, token < WIDTH, 0.0)
        score = tl.where(score == score, score, _INFINITY)
        is_allowed = token < vocabulary
        if seen_at > 0:
            penalized = tl.where(score > 0, score / penalty, score * penalty)
            score = tl.where(_is_in_set(words + seen_at, token, is_allowed), penalized, score)
        if allowed_at > 0:
            is_allowed = _is_in_set(words + allowed_at, token, is_allowed)
        tl.store(scores + token, tl.where(is_allowed, score, -_INFINITY))
    tl.debug_barrier()
    for start in range(0, biases, 1024):
        index = start + tl.arange(0, 1024)
        biased = scores + tl.load(words + biases_at + index, index < biases, 0)
        bias = tl.load(words + biases_at + biases + index, index < biases, 0).to(tl.float32, bitcast=True)
        tl.atomic_add(biased, bias, index < biases)
    tl.debug_barrier()


@triton.jit
def _highest_score(scores: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns the highest score, and the lowest token that has it."""
    highest = tl.full((BLOCK,), -_INFINITY, tl.float32)
    highest_token = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, WIDTH, BLOCK):
        token = start + tl.arange(0, BLOCK)
        score = tl.load(scores + token, cache_modifier=".cg")
        highest_token = tl.where(score > highest, token, highest_token)
        highest = tl.maximum(highest, score)
    peak = tl.max(highest)
    return peak, tl.min(tl.where(highest == peak, highest_token, WIDTH))


@triton.jit
def _sum_from(weights: tl.tensor, floor: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Returns the sum of the weights that reach the floor."""
    sums = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, WIDTH, BLOCK):
        weight = tl.load(weights + start + tl.arange(0, BLOCK))
        sums += tl.where(weight >= floor, weight, 0.0)
    return tl.sum(sums)


@triton.jit
def _highest_floor(
    weights: tl.tensor, wanted: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Returns the highest floor that the wanted number of weights reaches, or without COUNT the wanted sum of them.

    Floats from 0 to 1 are in the order of their 30 bits. Each round tries three floors, and so settles two bits.
    """
    bits = tl.zeros((), tl.int32)
    for search_round in range(15):
        step = tl.full((), 1 << 28, tl.int32) >> (2 * search_round)
        low = tl.zeros((BLOCK,), tl.float32)
        middle = tl.zeros((BLOCK,), tl.float32)
        high = tl.zeros((BLOCK,), tl.float32)
        for start in range(0, WIDTH, BLOCK):
            weight = tl.load(weights + start + tl.arange(0, BLOCK))
            weight_bits = weight.to(tl.int32, bitcast=True)
            amount = 1.0 if COUNT else weight
            low += tl.where(weight_bits >= bits + step, amount, 0.0)
            middle += tl.where(weight_bits >= bits + 2 * step, amount, 0.0)
            high += tl.where(weight_bits >= bits + 3 * step, amount, 0.0)
        floors_reached = (tl.sum(low) >= wanted).to(tl.int32) + (tl.sum(middle) >= wanted) + (tl.sum(high) >= wanted)
        bits += step * floors_reached
    return tl.minimum(bits, _BITS_OF_ONE).to(tl.float32, bitcast=True)


@triton.jit
def _draw(
    weights: tl.tensor, floor: tl.tensor, fraction: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """Returns the token at this fraction of the way through the weights that reach the floor."""
    remaining = fraction * _sum_from(weights, floor, WIDTH, BLOCK)
    chosen = tl.zeros((), tl.int32)
    # This finds the last token whose weight starts within reach, which is right even if rounding leaves some over.
    for start in range(0, WIDTH, BLOCK):
        if remaining >= 0:
            token = start + tl.arange(0, BLOCK)
            weight = tl.load(weights + token)
            weight = tl.where(weight >= floor, weight, 0.0)
            is_reached = (weight > 0) & (tl.cumsum(weight, 0) - weight <= remaining)
            first_kept = tl.min(tl.where(weight > 0, token, WIDTH))
            if first_kept < WIDTH:
                chosen = tl.max(tl.where(is_reached, token, first_kept))
            remaining -= tl.sum(weight)
    return chosen


@triton.jit
def sample(
    all_logits: tl.tensor,  # [rows, WIDTH] float32
    words: tl.tensor,  # a RECORD for each row, and then what those point to
    scratch: tl.tensor,  # [rows, WIDTH rounded up to whole BLOCKs] float32
    tokens: tl.tensor,  # [rows]: the token, or NO_TOKEN if the highest score is not finite
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Samples one row's token in each program."""
    wait_for_inputs(PDL)
    row = tl.program_id(0)
    record = words + row * _RECORD_WORDS
    scores = scratch + row * (tl.cdiv(WIDTH, BLOCK) * BLOCK)
    _write_scores(all_logits + row * WIDTH, scores, words, record, WIDTH, BLOCK)
    peak, token = _highest_score(scores, WIDTH, BLOCK)

    temperature = _load_float(record + 6)
    if tl.abs(peak) == _INFINITY:
        token = tl.full((), _NO_TOKEN, tl.int32)
    elif temperature > 0:
        # The scores become weights: the probabilities, scaled so that the largest is 1.
        for start in range(0, WIDTH, BLOCK):
            block = scores + start + tl.arange(0, BLOCK)
            tl.store(block, tl.exp((tl.load(block, cache_modifier=".cg") - peak) / temperature))
        tl.debug_barrier()
        top_k, top_p = tl.load(record + 1), _load_float(record + 7)
        floor = tl.zeros((), tl.float32)
        if top_k > 0:
            floor = _highest_floor(scores, top_k.to(tl.float32), True, WIDTH, BLOCK)
        if top_p < 1:
            kept = top_p * _sum_from(scores, floor, WIDTH, BLOCK)
            floor = tl.maximum(floor, _highest_floor(scores, kept, False, WIDTH, BLOCK))
        token = _draw(scores, tl.maximum(floor, _load_float(record + 8)), _load_float(record + 9), WIDTH, BLOCK)
    tl.store(tokens + row, token)
