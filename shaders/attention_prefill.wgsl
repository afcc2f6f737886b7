// Causal attention of many queries over the paged store, read in place, with a running softmax.
//
// A sequence's queries are numbered row * GROUP + head, so all the heads that share a KV head share its loads.
// A workgroup takes QUERIES of them through blocks of 64 keys. Each team of 16 lanes owns 8 queries, as the
// components of two vectors; a lane scores them against 4 keys, and then sums 4 dimensions in every 64.
//
//   grid  (tiles, KV_HEADS, parts); include/attention.wgsl has the bindings

// include plan, half, product, pages, attention

const QUERIES: u32 = 32u;  // a multiple of 8
const LANES = QUERIES * 2u;
const SLABS = (HEAD_SIZE + 63u) / 64u;

// Each is [QUERIES / 4, ...], with 4 queries to a vector.
var<workgroup> q_tile: array<vec4<f32>, QUERIES / 4u * HEAD_SIZE>;
var<workgroup> p_tile: array<vec4<f32>, QUERIES / 4u * 64u>;
var<workgroup> by_lane: array<vec4<f32>, QUERIES / 4u * 16u>;

fn four_dimensions(at: u32) -> mat4x4<f32> {
    return mat4x4(q_tile[at], q_tile[at + 1u], q_tile[at + 2u], q_tile[at + 3u]);
}

fn four_keys(at: u32) -> mat4x4<f32> {
    return mat4x4(p_tile[at], p_tile[at + 1u], p_tile[at + 2u], p_tile[at + 3u]);
}

fn query_numbers(tile: Tile, quad: u32) -> vec4<u32> {
    return tile.first_query + quad * 4u + vec4(0u, 1u, 2u, 3u);
}

// The last tile is padded with copies of the last row's queries.
fn rows_of(tile: Tile, quad: u32) -> vec4<u32> {
    return min(query_numbers(tile, quad) / GROUP, vec4(tile.rows - 1u));
}

// Hides what these queries may not see, and publishes this lane's highest scores.
fn masked(scores: mat4x4<f32>, key: u32, positions: vec4<u32>, quad: u32, member: u32) -> mat4x4<f32> {
    let seen = mat4x4(
        mask(scores[0], key, positions),
        mask(scores[1], key + 16u, positions),
        mask(scores[2], key + 32u, positions),
        mask(scores[3], key + 48u, positions),
    );
    by_lane[quad * 16u + member] = max(max(seen[0], seen[1]), max(seen[2], seen[3]));
    return seen;
}

struct Running { peak: vec4<f32>, total: vec4<f32>, fade: vec4<f32> }

// Publishes this lane's weights. `fade` is what earlier sums must be multiplied by under the new peak.
fn weigh(before: Running, scores: mat4x4<f32>, quad: u32, member: u32) -> Running {
    var peak = before.peak;
    for (var i = 0u; i < 16u; i++) {
        peak = max(peak, by_lane[quad * 16u + i]);
    }
    let p = mat4x4(exp2(scores[0] - peak), exp2(scores[1] - peak), exp2(scores[2] - peak), exp2(scores[3] - peak));
    let at = quad * 64u + member;
    p_tile[at] = p[0];
    p_tile[at + 16u] = p[1];
    p_tile[at + 32u] = p[2];
    p_tile[at + 48u] = p[3];
    let fade = exp2(before.peak - peak);
    return Running(peak, before.total * fade + p[0] + p[1] + p[2] + p[3], fade);
}

fn faded(sums: mat4x4<f32>, fade: vec4<f32>) -> mat4x4<f32> {
    return mat4x4(sums[0] * fade, sums[1] * fade, sums[2] * fade, sums[3] * fade);
}

fn finish(tile: Tile, group: vec3<u32>, quad: u32, member: u32, slab: u32, peak: vec4<f32>, sums: mat4x4<f32>) {
    var total = vec4<f32>();
    for (var i = 0u; i < 16u; i++) {
        total += by_lane[quad * 16u + i];
    }
    let numbers = query_numbers(tile, quad);
    let by_query = transpose(sums);
    for (var i = 0u; i < 4u && numbers[i] < tile.rows * GROUP; i++) {
        let part = row_at(tile.first_row + numbers[i] / GROUP).first_part + group.z;
        let at = part * HEADS + (FIRST_KV_HEAD + group.y) * GROUP + numbers[i] % GROUP;
        let own = by_query[i];
        for (var j = 0u; j < 4u; j++) {
            let dimension = slab * 64u + j * 16u + member;
            if dimension < HEAD_SIZE {
                partial[at * HEAD_SIZE + dimension] = own[j];
            }
        }
        if member == 0u {
            softmax[at] = vec2(peak[i], total[i]);
        }
    }
}

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let tile = tile_at(plan.prefill_tiles, group.x);
    let parts = row_at(tile.first_row).parts;
    if group.z >= parts {
        return;
    }

    for (var i = lane; i < QUERIES / 4u * HEAD_SIZE; i += LANES) {
        let heads = (FIRST_KV_HEAD + group.y) * GROUP + query_numbers(tile, i / HEAD_SIZE) % GROUP;
        let at = ((tile.first_row + rows_of(tile, i / HEAD_SIZE)) * HEADS + heads) * HEAD_SIZE + i % HEAD_SIZE;
        q_tile[i] = vec4(queries[at.x], queries[at.y], queries[at.z], queries[at.w]);
    }
    workgroupBarrier();

    let member = lane % 16u;
    let top = lane / 16u * 2u;
    let bottom = top + 1u;
    let top_positions = tile.position + rows_of(tile, top);
    let bottom_positions = tile.position + rows_of(tile, bottom);
    var top_running = Running(vec4(FIRST_PEAK), vec4(0.0), vec4(0.0));
    var bottom_running = top_running;
    var top_sums: array<mat4x4<f32>, SLABS>;
    var bottom_sums: array<mat4x4<f32>, SLABS>;

    let last = tile.position + rows_of(tile, QUERIES / 4u - 1u).w;
    let blocks = share_of_blocks(tile.position + rows_of(tile, 0u).x, last, 64u, group.z, parts);
    for (var block = blocks.x; block < blocks.y; block++) {
        let pages = vec4(
            page_start(tile, block * 4u, last, group.y),
            page_start(tile, block * 4u + 1u, last, group.y),
            page_start(tile, block * 4u + 2u, last, group.y),
            page_start(tile, block * 4u + 3u, last, group.y),
        );

        var top_scores = mat4x4<f32>();
        var bottom_scores = mat4x4<f32>();
        for (var d = 0u; d < HEAD_SIZE; d += 8u) {
            let at = pages + d * 2u + member;
            let a = keys[at.x];
            let b = keys[at.y];
            let c = keys[at.z];
            let e = keys[at.w];
            let low = widen_columns(a.xy, b.xy, c.xy, e.xy);
            top_scores = add_product(top_scores, four_dimensions(top * HEAD_SIZE + d), low);
            bottom_scores = add_product(bottom_scores, four_dimensions(bottom * HEAD_SIZE + d), low);
            let high = widen_columns(a.zw, b.zw, c.zw, e.zw);
            top_scores = add_product(top_scores, four_dimensions(top * HEAD_SIZE + d + 4u), high);
            bottom_scores = add_product(bottom_scores, four_dimensions(bottom * HEAD_SIZE + d + 4u), high);
        }
        top_scores = masked(top_scores, block * 64u + member, top_positions, top, member);
        bottom_scores = masked(bottom_scores, block * 64u + member, bottom_positions, bottom, member);
        workgroupBarrier();
        top_running = weigh(top_running, top_scores, top, member);
        bottom_running = weigh(bottom_running, bottom_scores, bottom, member);
        workgroupBarrier();

        for (var slab = 0u; slab < SLABS; slab++) {
            let dimensions = min(slab * 64u + vec4(0u, 16u, 32u, 48u) + member, vec4(HEAD_SIZE - 1u));
            var top_sum = faded(top_sums[slab], top_running.fade);
            var bottom_sum = faded(bottom_sums[slab], bottom_running.fade);
            for (var key = 0u; key < 64u; key += 8u) {
                let at = pages[key / 16u] + dimensions * 2u + key / 8u % 2u;
                let a = values[at.x];
                let b = values[at.y];
                let c = values[at.z];
                let e = values[at.w];
                let low = widen_columns(a.xy, b.xy, c.xy, e.xy);
                top_sum = add_product(top_sum, four_keys(top * 64u + key), low);
                bottom_sum = add_product(bottom_sum, four_keys(bottom * 64u + key), low);
                let high = widen_columns(a.zw, b.zw, c.zw, e.zw);
                top_sum = add_product(top_sum, four_keys(top * 64u + key + 4u), high);
                bottom_sum = add_product(bottom_sum, four_keys(bottom * 64u + key + 4u), high);
            }
            top_sums[slab] = top_sum;
            bottom_sums[slab] = bottom_sum;
        }
    }

    by_lane[top * 16u + member] = top_running.total;
    by_lane[bottom * 16u + member] = bottom_running.total;
    workgroupBarrier();
    for (var slab = 0u; slab < SLABS; slab++) {
        finish(tile, group, top, member, slab, top_running.peak, top_sums[slab]);
        finish(tile, group, bottom, member, slab, bottom_running.peak, bottom_sums[slab]);
    }
}
