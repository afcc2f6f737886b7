// Computes the attention of one new token over the paged store, read in place, with an online softmax.
//
// A workgroup takes up to 4 query heads of one KV head, as the components of a vector, through blocks of 128
// keys. A lane scores one key, and then sums one dimension in every 64 over half of each page.
//
//   grid  (tiles, KV_HEADS, KV splits); include/attention.wgsl has the bindings

// include plan, half, product, pages, attention

const LANES = 128u;
const STRIPES = (HEAD_SIZE + 63u) / 64u;  // of 64 dimensions

@group(0) @binding(1) var<storage, read> queries: array<f32>;
@group(0) @binding(4) var<storage, read_write> partial: array<f32>;

var<workgroup> query_tile: array<vec4<f32>, HEAD_SIZE>;
var<workgroup> by_lane: array<vec4<f32>, LANES>;
var<workgroup> weight_tile: array<vec4<f32>, LANES>;
var<workgroup> peaks: array<vec4<f32>, 8>;
var<workgroup> page_starts: array<u32, LANES / PAGE_SIZE>;

// Returns 4 dimensions of the queries, with a column for each dimension.
fn four_dimensions(start: u32) -> mat4x4<f32> {
    return mat4x4(query_tile[start], query_tile[start + 1u], query_tile[start + 2u], query_tile[start + 3u]);
}

// Returns the softmax weights of 4 keys, with a column for each key.
fn four_keys(start: u32) -> mat4x4<f32> {
    return mat4x4(weight_tile[start], weight_tile[start + 1u], weight_tile[start + 2u], weight_tile[start + 3u]);
}

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let tile = tile_at(plan.decode_tiles, group.x);
    let row_index = plan.words[tile.row_list];
    let row = row_at(row_index);
    if group.z >= tile.kv_splits {
        return;
    }

    // A group that is no multiple of 4 is padded with copies of its last head.
    let heads = (FIRST_KV_HEAD + group.y) * GROUP + min(tile.first_query + COLUMNS, vec4(GROUP - 1u));
    for (var dimension = lane; dimension < HEAD_SIZE; dimension += LANES) {
        let index = (row_index * HEADS + heads) * HEAD_SIZE + dimension;
        query_tile[dimension] = vec4(queries[index.x], queries[index.y], queries[index.z], queries[index.w]);
    }
    workgroupBarrier();

    var peak = vec4(FIRST_PEAK);
    var total = vec4<f32>();  // Like the sums, this covers only this lane's half of each page.
    var sums: array<vec4<f32>, STRIPES>;
    let half = lane % 2u;

    let blocks = blocks_of_split(tile, LANES, group.z);
    for (var block = blocks.x; block < blocks.y; block++) {
        let key = block * LANES + lane;
        let start = page_start(tile, key / PAGE_SIZE, group.y);
        var score = vec4<f32>();
        for (var dimension = 0u; dimension < HEAD_SIZE; dimension += 8u) {
            let packed = keys[start + dimension * 2u + lane % PAGE_SIZE];
            score = add_column(score, four_dimensions(dimension), widen(packed.xy));
            score = add_column(score, four_dimensions(dimension + 4u), widen(packed.zw));
        }
        score = mask(score, vec4(key), vec4(row.position));
        by_lane[lane] = score;
        workgroupBarrier();

        // The block's highest score is found in two rounds: by 8 lanes, and then by every lane from those 8.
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
        let rescale = exp2(before - peak);
        weight_tile[lane] = exp2(score - peak);
        if lane % PAGE_SIZE == 0u {
            page_starts[lane / PAGE_SIZE] = start;
        }
        workgroupBarrier();

        total *= rescale;
        for (var stripe = 0u; stripe < STRIPES; stripe++) {
            let dimension = min(stripe * 64u + lane / 2u, HEAD_SIZE - 1u);
            var sum = sums[stripe] * rescale;
            for (var page = 0u; page < LANES / PAGE_SIZE; page++) {
                let packed = values[page_starts[page] + dimension * 2u + half];
                let low = four_keys(page * PAGE_SIZE + half * 8u);
                let high = four_keys(page * PAGE_SIZE + half * 8u + 4u);
                sum = add_column(add_column(sum, low, widen(packed.xy)), high, widen(packed.zw));
                if stripe == 0u {
                    total += (low + high) * vec4(1.0);
                }
            }
            sums[stripe] = sum;
        }
    }

    // Neighbouring lanes hold the two halves of each sum.
    let real_heads = min(GROUP - tile.first_query, 4u);
    let index = (row.first_split + tile.first_split + group.z) * HEADS + heads;
    for (var stripe = 0u; stripe < STRIPES; stripe++) {
        workgroupBarrier();
        by_lane[lane] = sums[stripe];
        weight_tile[lane] = total;
        workgroupBarrier();
        let dimension = stripe * 64u + lane / 2u;
        if half == 0u && dimension < HEAD_SIZE {
            let sum = by_lane[lane] + by_lane[lane + 1u];
            for (var i = 0u; i < real_heads; i++) {
                partial[index[i] * HEAD_SIZE + dimension] = sum[i];
            }
        }
    }
    if lane < real_heads {
        softmax[index[lane]] = vec2(peak[lane], (weight_tile[0] + weight_tile[1])[lane]);
    }
}
