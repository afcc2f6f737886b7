// What the two attention kernels share. Each workgroup covers one share of the keys (grid z) and leaves a
// softmax that is not yet normalized, for attention_merge. Scores are in base 2.
//
//   queries  [rows, HEADS, HEAD_SIZE] f32, rotated and scaled
//   partial  [parts, HEADS, HEAD_SIZE] f32: the sum of value * exp2(score - peak)
//   softmax  [parts, HEADS] (peak, the sum of exp2(score - peak))

const WINDOW: u32 = 0u;  // how many keys a query sees, its own included; 0 for all

// A hidden score lies far below even the first peak, so that it weighs zero when nothing is visible.
const FIRST_PEAK = -1e30f;
const HIDDEN = -2e30f;

const COLUMNS = vec4(0u, 1u, 2u, 3u);

// Each kernel binds `queries` (1) and `partial` (4) in the width that suits it.
@group(0) @binding(2) var<storage, read> keys: array<vec4<u32>>;
@group(0) @binding(3) var<storage, read> values: array<vec4<u32>>;
@group(0) @binding(5) var<storage, read_write> softmax: array<vec2<f32>>;

fn mask(scores: vec4<f32>, key: vec4<u32>, positions: vec4<u32>) -> vec4<f32> {
    var seen = select(vec4(HIDDEN), scores, key <= positions);
    if WINDOW > 0u {
        seen = select(vec4(HIDDEN), seen, key + WINDOW > positions);
    }
    return seen;
}

// Of the tile's blocks of `size` keys that its queries can see, the range that is this part's.
fn share_of_blocks(tile: Tile, size: u32, part: u32) -> vec2<u32> {
    let oldest = select(0u, max(tile.earliest + 1u, WINDOW) - WINDOW, WINDOW > 0u);
    let end = tile.last_key / size + 1u;
    let begin = min(max(tile.first_key, oldest) / size, end);
    return begin + (end - begin) * vec2(part, part + 1u) / tile.parts;
}

// A block can reach past the last key. Its last page then stands in, so no foreign page is ever read.
fn page_start(tile: Tile, index: u32, kv_head: u32) -> u32 {
    return head_start(plan.words[tile.table + min(index, tile.last_key / PAGE_SIZE)], kv_head);
}
