"""Kernels that fill the paged store, and move its pages.

A layer's keys have the shape [pages, KV_HEADS, PAGE_SIZE, HEAD_SIZE], in float16, and so have its values.
"""

import triton
import triton.language as tl

from preheat.devices.cuda.kernels.common import PAGE_SIZE, store_rounded, wait_for_inputs


@triton.jit(do_not_specialize=["rows"])
def rotate_and_cache(
    qkv: tl.tensor,  # [rows, HEADS + 2 * KV_HEADS, HEAD_SIZE]
    positions: tl.tensor,  # [rows], negative for padding
    slots: tl.tensor,  # [rows]: page * PAGE_SIZE + the offset in that page
    frequencies: tl.tensor,  # [HEAD_SIZE / 2]
    head_gains: tl.tensor,  # [up to 3, HEAD_SIZE] for queries, keys and values, or None
    queries: tl.tensor,  # [rows, HEADS, HEAD_SIZE] float16
    keys: tl.tensor,
    values: tl.tensor,
    epsilon: tl.tensor,
    rows: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,  # 0 if the rows have only queries
    NORMS_VALUES: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    HEADS_PER_PROGRAM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Applies the head norms and RoPE, and stores keys and values in their pages."""
    wait_for_inputs(PDL)
    HALF: tl.constexpr = HEAD_SIZE // 2
    row_head = (tl.program_id(0) * HEADS_PER_PROGRAM + tl.arange(0, HEADS_PER_PROGRAM))[:, None]
    row, head = row_head // (HEADS + 2 * KV_HEADS), row_head % (HEADS + 2 * KV_HEADS)
    position = tl.load(positions + row, row < rows, 0)
    slot = tl.load(slots + row, row < rows, 0)
    pair = tl.arange(0, PADDED_HEAD_SIZE // 2)[None, :]
    exists = (row < rows) & (pair < HALF)
    is_query = head < HEADS
    is_value = head >= HEADS + KV_HEADS

    source = qkv + row_head * HEAD_SIZE + pair
    first = tl.load(source, exists, 0.0).to(tl.float32)
    second = tl.load(source + HALF, exists, 0.0).to(tl.float32)
    if head_gains is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1) / HEAD_SIZE + epsilon)[:, None]
        gains = head_gains + tl.where(is_query, 0, tl.where(is_value, 2, 1)) * HEAD_SIZE + pair
        is_normed = exists if NORMS_VALUES else exists & ~is_value
        first = tl.where(is_normed, first * scale * tl.load(gains, is_normed, 0.0), first)
        second = tl.where(is_normed, second * scale * tl.load(gains + HALF, is_normed, 0.0), second)

    angle = position.to(tl.float32) * tl.load(frequencies + pair, pair < HALF, 0.0)
    cosine = tl.where(is_value, 1.0, tl.cos(angle))
    sine = tl.where(is_value, 0.0, tl.sin(angle))

    page, offset = slot // PAGE_SIZE, slot % PAGE_SIZE
    kv_head = head - tl.where(is_value, HEADS + KV_HEADS, HEADS)
    in_layer = ((page * KV_HEADS + kv_head) * PAGE_SIZE + offset) * HEAD_SIZE
    in_store = tl.where(is_value, values + in_layer, keys + in_layer)
    target = tl.where(is_query, queries + (row * HEADS + head) * HEAD_SIZE, in_store) + pair
    is_stored = exists & (position >= 0)
    store_rounded(target, first * cosine - second * sine, is_stored)
    store_rounded(target + HALF, second * cosine + first * sine, is_stored)


@triton.jit
def move_pages(
    kv: tl.tensor,  # [layers * 2, pages, KV_HEADS, PAGE_SIZE, HEAD_SIZE]
    rows: tl.tensor,  # [pages moved, PAGE_SIZE, layers * 2, KV_HEADS, HEAD_SIZE], as the lower tiers hold them
    page_numbers: tl.tensor,  # [pages moved]
    pages: tl.tensor,
    TO_ROWS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Copies pages out of the store, or into it. The grid is (KV heads, layers * 2, pages moved)."""
    wait_for_inputs(PDL)
    head, kv_heads = tl.program_id(0), tl.num_programs(0)
    plane, planes = tl.program_id(1).to(tl.int64), tl.num_programs(1)
    moved = tl.program_id(2)
    token = tl.arange(0, PAGE_SIZE)[:, None]
    dimension = tl.arange(0, PADDED_HEAD_SIZE)[None, :]
    page = tl.load(page_numbers + moved)
    in_store = kv + (((plane * pages + page) * kv_heads + head) * PAGE_SIZE + token) * HEAD_SIZE + dimension
    in_rows = rows + (((moved * PAGE_SIZE + token) * planes + plane) * kv_heads + head) * HEAD_SIZE + dimension
    exists = dimension < HEAD_SIZE
    if TO_ROWS:
        tl.store(in_rows, tl.load(in_store, exists), exists)
    else:
        tl.store(in_store, tl.load(in_rows, exists), exists)
