// Attention of many queries over the paged store, read in place, with a running softmax. The queries are a
// prompt's, or those of several streams over the prefix that they share.
//
// All the heads that share a KV head share its loads. Each of a workgroup's TEAMS owns 4 queries, as the components
// of a vector. In each block of keys, a lane scores them against every TEAM-th key, and then sums every TEAM-th
// dimension. On an H200, 8 or 16 queries to a team were slower.
//
//   grid  (tiles, KV_HEADS, parts); include/attention.wgsl has the bindings

// include plan, half, product, pages, attention

const TEAMS: u32 = 4u;
const TEAM: u32 = 16u;  // lanes: 8 or 16
const KEY_SETS = 2u;  // a lane takes keys and dimensions 4 at a time
const DIMENSION_SETS = (HEAD_SIZE + 4u * TEAM - 1u) / (4u * TEAM);
const BLOCK = KEY_SETS * 4u * TEAM;
const COLUMNS = vec4(0u, 1u, 2u, 3u);

// For each team. The padding keeps the teams' reads on different memory banks.
const Q_PITCH = HEAD_SIZE + 1u;
const P_PITCH = BLOCK + 1u;
var<workgroup> q_tile: array<vec4<f32>, TEAMS * Q_PITCH>;
var<workgroup> p_tile: array<vec4<f32>, TEAMS * P_PITCH>;
var<workgroup> by_lane: array<vec4<f32>, TEAMS * TEAM>;
var<workgroup> starts: array<u32, BLOCK / PAGE_SIZE>;

fn four_dimensions(at: u32) -> mat4x4<f32> {
    return mat4x4(q_tile[at], q_tile[at + 1u], q_tile[at + 2u], q_tile[at + 3u]);
}

fn four_keys(at: u32) -> mat4x4<f32> {
    return mat4x4(p_tile[at], p_tile[at + 1u], p_tile[at + 2u], p_tile[at + 3u]);
}

fn query_numbers(tile: Tile, team: u32) -> vec4<u32> {
    return tile.first_query + team * 4u + COLUMNS;
}

// The last tile is padded with copies of the last row's queries.
fn rows_of(tile: Tile, team: u32) -> vec4<u32> {
    let at = tile.members + min(query_numbers(tile, team) / GROUP, vec4(tile.rows - 1u));
    return vec4(plan.words[at.x], plan.words[at.y], plan.words[at.z], plan.words[at.w]);
}

fn masked(scores: mat4x4<f32>, key: vec4<u32>, tile: Tile, team: u32) -> mat4x4<f32> {
    let rows = rows_of(tile, team);
    let at = vec4(row_at(rows.x).position, row_at(rows.y).position, row_at(rows.z).position, row_at(rows.w).position);
    return mat4x4(
        mask(scores[0], key.x, at),
        mask(scores[1], key.y, at),
        mask(scores[2], key.z, at),
        mask(scores[3], key.w, at),
    );
}

fn finish(tile: Tile, group: vec3<u32>, team: u32, dimensions: vec4<u32>, peak: vec4<f32>, sums: mat4x4<f32>) {
    var total = vec4<f32>();
    for (var i = 0u; i < TEAM; i++) {
        total += by_lane[team * TEAM + i];
    }
    let numbers = query_numbers(tile, team);
    let rows = rows_of(tile, team);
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
    let team = lane / TEAM;

    let heads = (FIRST_KV_HEAD + group.y) * GROUP + query_numbers(tile, team) % GROUP;
    let query_starts = (rows_of(tile, team) * HEADS + heads) * HEAD_SIZE;
    for (var d = member; d < HEAD_SIZE; d += TEAM) {
        let at = query_starts + d;
        q_tile[team * Q_PITCH + d] = vec4(queries[at.x], queries[at.y], queries[at.z], queries[at.w]);
    }
    workgroupBarrier();

    var peak = vec4(FIRST_PEAK);
    var total = vec4<f32>();  // over this lane's keys
    var sums: array<mat4x4<f32>, DIMENSION_SETS>;

    let blocks = share_of_blocks(tile, BLOCK, group.z);
    for (var block = blocks.x; block < blocks.y; block++) {
        var key_starts: array<vec4<u32>, KEY_SETS>;
        var scores = array<mat4x4<f32>, KEY_SETS>();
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
                let own = team * Q_PITCH + d;
                scores[s] = add_product(scores[s], four_dimensions(own), widen_columns(a.xy, b.xy, c.xy, e.xy));
                scores[s] = add_product(scores[s], four_dimensions(own + 4u), widen_columns(a.zw, b.zw, c.zw, e.zw));
            }
        }

        var highest = peak;
        for (var s = 0u; s < KEY_SETS; s++) {
            if WINDOW > 0u || (block + 1u) * BLOCK > tile.earliest {
                scores[s] = masked(scores[s], block * BLOCK + (s * 4u + COLUMNS) * TEAM + member, tile, team);
            }
            highest = max(highest, max(max(scores[s][0], scores[s][1]), max(scores[s][2], scores[s][3])));
        }
        by_lane[lane] = highest;
        workgroupBarrier();

        let before = peak;
        for (var i = 0u; i < TEAM; i++) {
            peak = max(peak, by_lane[team * TEAM + i]);
        }
        let fade = exp2(before - peak);
        total *= fade;
        for (var s = 0u; s < KEY_SETS; s++) {
            for (var c = 0u; c < 4u; c++) {
                let weight = exp2(scores[s][c] - peak);
                p_tile[team * P_PITCH + (s * 4u + c) * TEAM + member] = weight;
                total += weight;
            }
        }
        for (var s = 0u; s < DIMENSION_SETS; s++) {
            sums[s] = mat4x4(sums[s][0] * fade, sums[s][1] * fade, sums[s][2] * fade, sums[s][3] * fade);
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
                let own = team * P_PITCH + key;
                sums[s] = add_product(sums[s], four_keys(own), widen_columns(a.xy, b.xy, c.xy, e.xy));
                sums[s] = add_product(sums[s], four_keys(own + 4u), widen_columns(a.zw, b.zw, c.zw, e.zw));
            }
        }
    }

    by_lane[lane] = total;
    workgroupBarrier();
    for (var s = 0u; s < DIMENSION_SETS; s++) {
        finish(tile, group, team, (s * 4u + COLUMNS) * TEAM + member, peak, sums[s]);
    }
}
