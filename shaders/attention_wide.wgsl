// Attention of many queries over the paged store, read in place, with a running softmax. The queries are a
// prompt's, or those of several streams over the prefix that they share.
//
// All the heads that share a KV head share its loads. Each of a workgroup's TEAMS owns QUADS vectors of 4 queries.
// In each block of keys, a lane scores them against every TEAM-th key, and then sums every TEAM-th dimension.
//
//   grid  (tiles, KV_HEADS, parts); include/attention.wgsl has the bindings

// include plan, half, product, pages, attention

const TEAMS: u32 = 2u;
const TEAM: u32 = 16u;  // lanes: 8 or 16
const QUADS: u32 = 2u;
const KEY_SETS: u32 = 1u;  // a lane takes keys and dimensions 4 at a time
const DIMENSION_SETS = (HEAD_SIZE + 4u * TEAM - 1u) / (4u * TEAM);
const BLOCK = KEY_SETS * 4u * TEAM;
const COLUMNS = vec4(0u, 1u, 2u, 3u);

// For each vector of queries. The padding keeps the teams' reads on different memory banks.
const Q_PITCH = HEAD_SIZE + 1u;
const P_PITCH = BLOCK + 1u;
var<workgroup> q_tile: array<vec4<f32>, TEAMS * QUADS * Q_PITCH>;
var<workgroup> p_tile: array<vec4<f32>, TEAMS * QUADS * P_PITCH>;
var<workgroup> by_lane: array<vec4<f32>, TEAMS * QUADS * TEAM>;
var<workgroup> starts: array<u32, BLOCK / PAGE_SIZE>;

fn four_dimensions(at: u32) -> mat4x4<f32> {
    return mat4x4(q_tile[at], q_tile[at + 1u], q_tile[at + 2u], q_tile[at + 3u]);
}

fn four_keys(at: u32) -> mat4x4<f32> {
    return mat4x4(p_tile[at], p_tile[at + 1u], p_tile[at + 2u], p_tile[at + 3u]);
}

fn query_numbers(tile: Tile, quad: u32) -> vec4<u32> {
    return tile.first_query + quad * 4u + COLUMNS;
}

// The last tile is padded with copies of the last row's queries.
fn rows_of(tile: Tile, quad: u32) -> vec4<u32> {
    let at = tile.members + min(query_numbers(tile, quad) / GROUP, vec4(tile.rows - 1u));
    return vec4(plan.words[at.x], plan.words[at.y], plan.words[at.z], plan.words[at.w]);
}

fn masked(scores: mat4x4<f32>, key: vec4<u32>, tile: Tile, quad: u32) -> mat4x4<f32> {
    let rows = rows_of(tile, quad);
    let at = vec4(row_at(rows.x).position, row_at(rows.y).position, row_at(rows.z).position, row_at(rows.w).position);
    return mat4x4(
        mask(scores[0], key.x, at),
        mask(scores[1], key.y, at),
        mask(scores[2], key.z, at),
        mask(scores[3], key.w, at),
    );
}

fn finish(tile: Tile, group: vec3<u32>, quad: u32, dimensions: vec4<u32>, peak: vec4<f32>, sums: mat4x4<f32>) {
    var total = vec4<f32>();
    for (var i = 0u; i < TEAM; i++) {
        total += by_lane[quad * TEAM + i];
    }
    let numbers = query_numbers(tile, quad);
    let rows = rows_of(tile, quad);
    let by_query = transpose(sums);
    for (var i = 0u; i < 4u; i++) {
        if numbers[i] < tile.rows * GROUP {
            let part = row_at(rows[i]).first_part + tile.part + group.z;
            let at = part * HEADS + (FIRST_KV_HEAD + group.y) * GROUP + numbers[i] % GROUP;
            for (var j = 0u; j < 4u; j++) {
                if dimensions[j] < HEAD_SIZE {
                    partial[at * HEAD_SIZE + dimensions[j]] = by_query[i][j];
                }
            }
            if dimensions.x == 0u {
                softmax[at] = vec2(peak[i], total[i]);
            }
        }
    }
}

@compute @workgroup_size(TEAMS * TEAM)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let tile = tile_at(plan.wide_tiles, group.x);
    if group.z >= tile.parts {
        return;
    }
    let member = lane % TEAM;
    let own = lane / TEAM * QUADS;

    for (var q = 0u; q < QUADS; q++) {
        let heads = (FIRST_KV_HEAD + group.y) * GROUP + query_numbers(tile, own + q) % GROUP;
        let start = (rows_of(tile, own + q) * HEADS + heads) * HEAD_SIZE;
        for (var d = member; d < HEAD_SIZE; d += TEAM) {
            let at = start + d;
            q_tile[(own + q) * Q_PITCH + d] = vec4(queries[at.x], queries[at.y], queries[at.z], queries[at.w]);
        }
    }
    workgroupBarrier();

    var peaks: array<vec4<f32>, QUADS>;
    var totals: array<vec4<f32>, QUADS>;
    var sums: array<array<mat4x4<f32>, DIMENSION_SETS>, QUADS>;
    for (var q = 0u; q < QUADS; q++) {
        peaks[q] = vec4(FIRST_PEAK);
    }

    let blocks = share_of_blocks(tile, BLOCK, group.z);
    for (var block = blocks.x; block < blocks.y; block++) {
        var key_starts: array<vec4<u32>, KEY_SETS>;
        var scores = array<array<mat4x4<f32>, KEY_SETS>, QUADS>();
        for (var s = 0u; s < KEY_SETS; s++) {
            for (var c = 0u; c < 4u; c++) {
                let first = (s * 4u + c) * TEAM;
                let start = page_start(tile, block * (BLOCK / PAGE_SIZE) + first / PAGE_SIZE, group.y);
                key_starts[s][c] = start + first % PAGE_SIZE + member;
            }
        }
        for (var d = 0u; d < HEAD_SIZE; d += 8u) {
            for (var s = 0u; s < KEY_SETS; s++) {
                let at = key_starts[s] + d * 2u;
                let a = keys[at.x];
                let b = keys[at.y];
                let c = keys[at.z];
                let e = keys[at.w];
                let low = widen_columns(a.xy, b.xy, c.xy, e.xy);
                let high = widen_columns(a.zw, b.zw, c.zw, e.zw);
                for (var q = 0u; q < QUADS; q++) {
                    let sum = add_product(scores[q][s], four_dimensions((own + q) * Q_PITCH + d), low);
                    scores[q][s] = add_product(sum, four_dimensions((own + q) * Q_PITCH + d + 4u), high);
                }
            }
        }

        let hides_some = WINDOW > 0u || (block + 1u) * BLOCK > tile.earliest;
        for (var q = 0u; q < QUADS; q++) {
            var highest = peaks[q];
            for (var s = 0u; s < KEY_SETS; s++) {
                if hides_some {
                    let key = block * BLOCK + (s * 4u + COLUMNS) * TEAM + member;
                    scores[q][s] = masked(scores[q][s], key, tile, own + q);
                }
                let seen = scores[q][s];
                highest = max(highest, max(max(seen[0], seen[1]), max(seen[2], seen[3])));
            }
            by_lane[(own + q) * TEAM + member] = highest;
        }
        workgroupBarrier();

        for (var q = 0u; q < QUADS; q++) {
            var peak = peaks[q];
            for (var i = 0u; i < TEAM; i++) {
                peak = max(peak, by_lane[(own + q) * TEAM + i]);
            }
            let fade = exp2(peaks[q] - peak);
            peaks[q] = peak;
            totals[q] *= fade;
            for (var s = 0u; s < KEY_SETS; s++) {
                for (var c = 0u; c < 4u; c++) {
                    let weight = exp2(scores[q][s][c] - peak);
                    p_tile[(own + q) * P_PITCH + (s * 4u + c) * TEAM + member] = weight;
                    totals[q] += weight;
                }
            }
            for (var s = 0u; s < DIMENSION_SETS; s++) {
                let old = sums[q][s];
                sums[q][s] = mat4x4(old[0] * fade, old[1] * fade, old[2] * fade, old[3] * fade);
            }
        }
        if lane < BLOCK / PAGE_SIZE {
            starts[lane] = page_start(tile, block * (BLOCK / PAGE_SIZE) + lane, group.y);
        }
        workgroupBarrier();

        for (var key = 0u; key < BLOCK; key += 8u) {
            for (var s = 0u; s < DIMENSION_SETS; s++) {
                let dimensions = min((s * 4u + COLUMNS) * TEAM + member, vec4(HEAD_SIZE - 1u));
                let at = starts[key / PAGE_SIZE] + dimensions * 2u + key / 8u % 2u;
                let a = values[at.x];
                let b = values[at.y];
                let c = values[at.z];
                let e = values[at.w];
                let low = widen_columns(a.xy, b.xy, c.xy, e.xy);
                let high = widen_columns(a.zw, b.zw, c.zw, e.zw);
                for (var q = 0u; q < QUADS; q++) {
                    let sum = add_product(sums[q][s], four_keys((own + q) * P_PITCH + key), low);
                    sums[q][s] = add_product(sum, four_keys((own + q) * P_PITCH + key + 4u), high);
                }
            }
        }
    }

    for (var q = 0u; q < QUADS; q++) {
        by_lane[(own + q) * TEAM + member] = totals[q];
    }
    workgroupBarrier();
    for (var q = 0u; q < QUADS; q++) {
        for (var s = 0u; s < DIMENSION_SETS; s++) {
            finish(tile, group, own + q, (s * 4u + COLUMNS) * TEAM + member, peaks[q], sums[q][s]);
        }
    }
}
