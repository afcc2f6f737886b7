// What attention_prefill and attention_decode share. Each workgroup covers one split-KV partition of the keys
// (grid z), and leaves a softmax that is not yet normalized, for attention_merge. Scores are in base 2, and `peak` is
// the highest score so far.
//
//   queries       [rows, HEADS, HEAD_SIZE] f32, rotated and scaled
//   keys, values  as include/pages.wgsl lays them out
//   partial       [KV splits, HEADS, HEAD_SIZE] f32: the sum of value * exp2(score - peak)
//   softmax       [KV splits, HEADS, 2] f32: the peak, and the sum of exp2(score - peak)

const WINDOW: u32 = 0u;  // A query sees this many keys, its own included, or all of them if this is 0.

// A hidden score lies far below even the first peak, so that it weighs zero when nothing is visible.
const FIRST_PEAK = -1e30f;
const HIDDEN = -2e30f;

const COLUMNS = vec4(0u, 1u, 2u, 3u);

// Each kernel binds `queries` (1) and `partial` (4) in the width that suits it.
@group(0) @binding(2) var<storage, read> keys: array<vec4<u32>>;
@group(0) @binding(3) var<storage, read> values: array<vec4<u32>>;
@group(0) @binding(5) var<storage, read_write> softmax: array<vec2<f32>>;

// Hides the scores of keys that come after their query, or lie outside its sliding window.
fn mask(scores: vec4<f32>, key: vec4<u32>, positions: vec4<u32>) -> vec4<f32> {
    var seen = select(vec4(HIDDEN), scores, key <= positions);
    if WINDOW > 0u {
        seen = select(vec4(HIDDEN), seen, key + WINDOW > positions);
    }
    return seen;
}

// Cuts the keys that a tile's queries can see into blocks of `size`, and returns the range of one KV split's blocks.
fn blocks_of_split(tile: Tile, size: u32, split: u32) -> vec2<u32> {
    let oldest = select(0u, max(tile.earliest_position + 1u, WINDOW) - WINDOW, WINDOW > 0u);
    let end = tile.last_key / size + 1u;
    let begin = min(max(tile.first_key, oldest) / size, end);
    return begin + (end - begin) * vec2(split, split + 1u) / tile.kv_splits;
}

// Returns where one head starts in the page at `index` of the tile's page table. A block can reach past the last key.
// The last page then stands in, so that no other sequence's page is ever read.
fn page_start(tile: Tile, index: u32, kv_head: u32) -> u32 {
    let entry = min(index, tile.last_key / PAGE_SIZE) - tile.first_key / PAGE_SIZE;
    return head_start(plan.words[tile.page_table + entry], kv_head);
}
