"""Flash attention that reads the paged store in place. plan.py cuts a batch into the tiles that it computes."""

import triton
import triton.language as tl

from preheat.devices.cuda import plan as plan_layout
from preheat.devices.cuda.kernels.common import PAGE_SIZE, wait_for_inputs

_TILE_WORDS = tl.constexpr(plan_layout.TILE_WORDS)
_MERGE_WORDS = tl.constexpr(plan_layout.MERGE_WORDS)
_FEW_QUERIES = tl.constexpr(16)  # Tensor cores take no fewer rows.
_LOWEST = tl.constexpr(-1e30)  # Unlike minus infinity, it can be subtracted from itself.


@triton.jit
def _attend_to_keys(
    weighted: tl.tensor,
    total: tl.tensor,
    peak: tl.tensor,
    queries: tl.tensor,
    positions: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    page_table: tl.tensor,
    first_key: tl.tensor,
    end_key: tl.tensor,
    scale: tl.tensor,
    MASKED: tl.constexpr,
    WINDOW: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    KEYS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Adds a range of keys, which starts with a page, to an online softmax in base 2.

    `peak` is each query's highest score so far, `total` the sum of its weights, and `weighted` that of its values.
    Unless MASKED, the range is a multiple of KEYS long, and every query sees all of it.
    """
    in_block = tl.arange(0, KEYS)
    dimension = tl.arange(0, queries.shape[1])[None, :]
    pages = page_table + in_block // PAGE_SIZE
    next_page = tl.load(pages + first_key // PAGE_SIZE, first_key + in_block < end_key, 0)
    for block_start in range(first_key, end_key, KEYS):
        key = block_start + in_block
        # With the page numbers read a block ahead, Triton can start the loads of the keys early too.
        page = next_page
        next_page = tl.load(pages + (block_start + KEYS) // PAGE_SIZE, key + KEYS < end_key, 0)
        exists = dimension < HEAD_SIZE
        if MASKED:
            # A page's unused slots hold whatever its last owner left, which may not even be numbers.
            exists = exists & (key < end_key)[:, None]
        offsets = ((page * (KV_HEADS * PAGE_SIZE) + in_block % PAGE_SIZE) * HEAD_SIZE)[:, None] + dimension

        scores = tl.dot(queries, tl.trans(tl.load(keys + offsets, exists, 0.0)))
        if MASKED:
            is_visible = key[None, :] <= tl.minimum(positions, end_key - 1)[:, None]
            if WINDOW is not None:
                is_visible &= key[None, :] > positions[:, None] - WINDOW
            scores = tl.where(is_visible, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1) * scale)
        weights = tl.exp2(scores * scale - new_peak[:, None])
        decay = tl.exp2(peak - new_peak)
        peak = new_peak
        total = total * decay + tl.sum(weights, 1)
        weighted = tl.dot(weights.to(tl.float16), tl.load(values + offsets, exists, 0.0), weighted * decay[:, None])
    return weighted, total, peak


@triton.jit
def _attend_in_tile(
    tile: tl.tensor,
    plan: tl.tensor,
    row_positions: tl.tensor,
    all_queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    result: tl.tensor,
    splits: tl.tensor,
    split_weights: tl.tensor,
    scale: tl.tensor,
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """Computes one tile for this program's KV head. `tile` points to its words, which plan.py describes."""
    GROUP: tl.constexpr = HEADS // KV_HEADS
    first_key = tl.load(tile + 1)
    end_key = first_key + tl.load(tile)
    count = tl.load(tile + 2)
    query = tl.load(tile + 3) + tl.arange(0, QUERIES)
    least_position = tl.load(tile + 4)
    row_list = plan + tl.load(tile + 5)
    page_table = plan + tl.load(tile + 6)
    split = tl.load(tile + 7)

    kv_head = tl.program_id(0)
    is_query = tl.arange(0, QUERIES) < count
    row = tl.load(row_list + query // GROUP * 2, is_query, 0)
    head = kv_head * GROUP + query % GROUP
    dimension = tl.arange(0, PADDED_HEAD_SIZE)[None, :]
    exists = is_query[:, None] & (dimension < HEAD_SIZE)
    offsets = ((row * HEADS + head) * HEAD_SIZE)[:, None] + dimension
    queries = tl.load(all_queries + offsets, exists, 0.0)
    positions = tl.load(row_positions + row)
    keys += kv_head * (PAGE_SIZE * HEAD_SIZE)
    values += kv_head * (PAGE_SIZE * HEAD_SIZE)

    weighted = tl.zeros((QUERIES, PADDED_HEAD_SIZE), tl.float32)
    total = tl.zeros((QUERIES,), tl.float32)
    peak = tl.full((QUERIES,), _LOWEST, tl.float32)
    if WINDOW is None:
        seen_by_all = tl.maximum(tl.minimum(end_key, least_position + 1) - first_key, 0)
        masked_from = first_key + seen_by_all // KEYS * KEYS
        weighted, total, peak = _attend_to_keys(
            weighted, total, peak, queries, positions, keys, values, page_table, first_key, masked_from, scale,
            False, WINDOW, KV_HEADS, HEAD_SIZE, KEYS,
        )  # fmt: skip
    else:
        masked_from = tl.maximum(first_key, least_position + 1 - WINDOW) // PAGE_SIZE * PAGE_SIZE
    weighted, total, peak = _attend_to_keys(
        weighted, total, peak, queries, positions, keys, values, page_table, masked_from, end_key, scale,
        True, WINDOW, KV_HEADS, HEAD_SIZE, KEYS,
    )  # fmt: skip

    total = tl.where(total == 0, 1.0, total)  # A query may see none of a split's keys.
    attended = weighted / total[:, None]
    if split < 0:
        tl.store(result + offsets, attended.to(tl.float16), exists)
    else:
        split_head = (tl.load(row_list + query // GROUP * 2 + 1, is_query, 0) + split) * HEADS + head
        tl.store(splits + (split_head * HEAD_SIZE)[:, None] + dimension, attended, exists)
        tl.store(split_weights + split_head, peak + tl.log2(total), is_query)


@triton.jit
def attend(
    plan: tl.tensor,
    positions: tl.tensor,  # [rows]
    queries: tl.tensor,  # [rows, HEADS, HEAD_SIZE] float16
    keys: tl.tensor,  # [pages, KV_HEADS, PAGE_SIZE, HEAD_SIZE] float16
    values: tl.tensor,
    result: tl.tensor,  # like the queries
    splits: tl.tensor,  # [KV splits, HEADS, HEAD_SIZE] float32: attention over a part of a row's keys
    split_weights: tl.tensor,  # [KV splits, HEADS]: the logarithm of that part's summed weights
    scale: tl.tensor,  # of the scores, for a softmax in base 2
    WINDOW: tl.constexpr,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    QUERIES: tl.constexpr,
    KEYS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Computes all of the plan's tiles, of at most QUERIES each, on a grid of (KV_HEADS, any number).

    So one launch, captured in a graph, serves any batch.
    """
    wait_for_inputs(PDL)
    tiles = plan + tl.load(plan + 1)
    for index in range(tl.program_id(1), tl.load(plan), tl.num_programs(1)):
        tile = tiles + index * _TILE_WORDS
        if QUERIES == _FEW_QUERIES or tl.load(tile + 2) > _FEW_QUERIES:
            _attend_in_tile(
                tile, plan, positions, queries, keys, values, result, splits, split_weights, scale,
                WINDOW, HEADS, KV_HEADS, HEAD_SIZE, PADDED_HEAD_SIZE, QUERIES, KEYS,
            )  # fmt: skip
        else:
            _attend_in_tile(
                tile, plan, positions, queries, keys, values, result, splits, split_weights, scale,
                WINDOW, HEADS, KV_HEADS, HEAD_SIZE, PADDED_HEAD_SIZE, _FEW_QUERIES, KEYS,
            )  # fmt: skip


@triton.jit
def merge_splits(
    plan: tl.tensor,
    splits: tl.tensor,
    split_weights: tl.tensor,
    result: tl.tensor,
    HEADS: tl.constexpr,
    HEAD_SIZE: tl.constexpr,
    PADDED_HEAD_SIZE: tl.constexpr,
    SPLITS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Joins the KV splits of each row that has several, SPLITS at a time. The grid is (HEADS, any number)."""
    wait_for_inputs(PDL)
    head = tl.program_id(0)
    dimension = tl.arange(0, PADDED_HEAD_SIZE)
    merges = plan + tl.load(plan + 3)
    for index in range(tl.program_id(1), tl.load(plan + 2), tl.num_programs(1)):
        merge = merges + index * _MERGE_WORDS
        row, first_split, count = tl.load(merge), tl.load(merge + 1), tl.load(merge + 2)
        weighted = tl.zeros((PADDED_HEAD_SIZE,), tl.float32)
        total = tl.zeros((), tl.float32)
        peak = tl.full((), _LOWEST, tl.float32)
        for start in range(0, count, SPLITS):
            split = start + tl.arange(0, SPLITS)
            split_head = (first_split + split) * HEADS + head
            exists = (split < count)[:, None] & (dimension < HEAD_SIZE)[None, :]
            logarithms = tl.load(split_weights + split_head, split < count, _LOWEST)
            attended = tl.load(splits + (split_head * HEAD_SIZE)[:, None] + dimension[None, :], exists, 0.0)
            new_peak = tl.maximum(peak, tl.max(logarithms))
            weights = tl.exp2(logarithms - new_peak)
            decay = tl.exp2(peak - new_peak)
            peak = new_peak
            total = total * decay + tl.sum(weights)
            weighted = weighted * decay + tl.sum(attended * weights[:, None], 0)
        target = result + (row * HEADS + head) * HEAD_SIZE + dimension
        tl.store(target, (weighted / total).to(tl.float16), dimension < HEAD_SIZE)
