// Attention of one new token over the paged store, read in place, with a running softmax.
//
// A workgroup takes up to 4 query heads of one KV head, as the components of a vector, through blocks of 128
// keys. A lane scores one key, and then sums one dimension in every 64 over half of each page.
//
//   grid  (tiles, KV_HEADS, parts); include/attention.wgsl has the bindings

// include plan, half, product, pages, attention

const LANES = 128u;
const SLABS = (HEAD_SIZE + 63u) / 64u;

@group(0) @binding(1) var<storage, read> queries: array<f32>;
@group(0) @binding(4) var<storage, read_write> partial: array<f32>;

var<workgroup> q_tile: array<vec4<f32>, HEAD_SIZE>;
var<workgroup> by_lane: array<vec4<f32>, LANES>;
var<workgroup> p_tile: array<vec4<f32>, LANES>;
var<workgroup> peaks: array<vec4<f32>, 8>;
var<workgroup> starts: array<u32, LANES / PAGE_SIZE>;

fn four_dimensions(at: u32) -> mat4x4<f32> {
    return mat4x4(q_tile[at], q_tile[at + 1u], q_tile[at + 2u], q_tile[at + 3u]);
}

fn four_keys(at: u32) -> mat4x4<f32> {
    return mat4x4(p_tile[at], p_tile[at + 1u], p_tile[at + 2u], p_tile[at + 3u]);
}

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let tile = tile_at(plan.narrow_tiles, group.x);
    let own = plan.words[tile.members];
    let row = row_at(own);
    if group.z >= tile.parts {
        return;
    }

    // A group that is no multiple of 4 is padded with copies of its last head.
    let heads = (FIRST_KV_HEAD + group.y) * GROUP + min(tile.first_query + COLUMNS, vec4(GROUP - 1u));
    for (var d = lane; d < HEAD_SIZE; d += LANES) {
        let at = (own * HEADS + heads) * HEAD_SIZE + d;
        q_tile[d] = vec4(queries[at.x], queries[at.y], queries[at.z], queries[at.w]);
    }
    workgroupBarrier();

    var peak = vec4(FIRST_PEAK);
    var total = vec4<f32>();  // over this lane's half of each page, like the sums
    var sums: array<vec4<f32>, SLABS>;
    let half = lane % 2u;

    let blocks = share_of_blocks(tile, LANES, group.z);
    for (var block = blocks.x; block < blocks.y; block++) {
        let key = block * LANES + lane;
        let start = page_start(tile, key / PAGE_SIZE, group.y);
        var score = vec4<f32>();
        for (var d = 0u; d < HEAD_SIZE; d += 8u) {
            let packed = keys[start + d * 2u + lane % PAGE_SIZE];
            score = add_column(score, four_dimensions(d), widen(packed.xy));
            score = add_column(score, four_dimensions(d + 4u), widen(packed.zw));
        }
        score = mask(score, vec4(key), vec4(row.position));
        by_lane[lane] = score;
        workgroupBarrier();

        if lane < 8u {
            var highest = peak;
            for (var i = 0u; i < LANES; i += 8u) {
                highest = max(highest, by_lane[i + lane]);
            }
            peaks[lane] = highest;
        }
        workgroupBarrier();

        let before = peak;
        for (var i = 0u; i < 8u; i++) {
            peak = max(peak, peaks[i]);
        }
        let fade = exp2(before - peak);
        p_tile[lane] = exp2(score - peak);
        if lane % PAGE_SIZE == 0u {
            starts[lane / PAGE_SIZE] = start;
        }
        workgroupBarrier();

        total *= fade;
        for (var slab = 0u; slab < SLABS; slab++) {
            let dimension = min(slab * 64u + lane / 2u, HEAD_SIZE - 1u);
            var sum = sums[slab] * fade;
            for (var page = 0u; page < LANES / PAGE_SIZE; page++) {
                let packed = values[starts[page] + dimension * 2u + half];
                let low = four_keys(page * PAGE_SIZE + half * 8u);
                let high = four_keys(page * PAGE_SIZE + half * 8u + 4u);
                sum = add_column(add_column(sum, low, widen(packed.xy)), high, widen(packed.zw));
                if slab == 0u {
                    total += (low + high) * vec4(1.0);
                }
            }
            sums[slab] = sum;
        }
    }

    // Neighbouring lanes hold the two halves of each sum.
    let live = min(GROUP - tile.first_query, 4u);
    let at = (row.first_part + tile.part + group.z) * HEADS + heads;
    for (var slab = 0u; slab < SLABS; slab++) {
        workgroupBarrier();
        by_lane[lane] = sums[slab];
        p_tile[lane] = total;
        workgroupBarrier();
        let dimension = slab * 64u + lane / 2u;
        if half == 0u && dimension < HEAD_SIZE {
            let sum = by_lane[lane] + by_lane[lane + 1u];
            for (var i = 0u; i < live; i++) {
                partial[at[i] * HEAD_SIZE + dimension] = sum[i];
            }
        }
    }
    if lane < live {
        softmax[at[lane]] = vec2(peak[lane], (p_tile[0] + p_tile[1])[lane]);
    }
}
