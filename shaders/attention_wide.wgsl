// Attention of many queries over the paged store, read in place, with a running softmax. The queries are a
// prompt's, or those of several streams over the prefix that they share.
//
// Keys and values pass through workgroup memory a block at a time, widened once for all its queries. Each of its TEAMS
// keeps 4 queries and their sums in registers, and each lane of a team has every TEAM-th quad of their dimensions.
// A lane adds up the team's scores for one of the queries, runs that one's softmax, and hands the weights round.
// A matrix has a column for each query. Column c is the team's query (member ^ c) % 4, so column 0 is the lane's own.
//
//   grid  (tiles, KV_HEADS, parts); include/attention.wgsl has the bindings

// include plan, half, product, pages, attention, exchange

const TEAMS: u32 = 8u;
const TEAM: u32 = 4u;  // lanes: 4, 8 or 16
const OWN: u32 = 4u;  // quads of dimensions to a lane
const SETS: u32 = 2u;  // quads of keys in a block
const TURNS: u32 = 2u;
const SHARED: bool = true;
const LANES = TEAMS * TEAM;
const QUADS = HEAD_SIZE / 4u;
const BLOCK = SETS * 4u;
const UNITS = HEAD_SIZE * BLOCK / 8u;
const K_PITCH = BLOCK + 1u;
const V_PITCH = HEAD_SIZE + 2u;
const V_START = select(QUADS * K_PITCH, 0u, SHARED);

@group(0) @binding(1) var<storage, read> queries: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read_write> partial: array<vec4<f32>>;

var<workgroup> staged: array<vec4<f32>, max(QUADS * K_PITCH, V_START + SETS * V_PITCH)>;
var<private> k_next: array<vec4<u32>, TURNS>;
var<private> v_next: array<vec4<u32>, TURNS>;

fn fetch_keys(start: u32, block: u32) {
    for (var i = 0u; i < TURNS; i++) {  // unrolled
        let unit = (i * LANES + lane) % UNITS;
        k_next[i] = keys[start + unit / BLOCK * PAGE_SIZE + unit % BLOCK + block * BLOCK % PAGE_SIZE];
    }
}

fn fetch_values(start: u32, block: u32) {
    for (var i = 0u; i < TURNS; i++) {  // unrolled
        let unit = (i * LANES + lane) % UNITS;
        v_next[i] = values[start + unit * (PAGE_SIZE / BLOCK) + block % (PAGE_SIZE / BLOCK)];
    }
}

fn stage_keys() {
    for (var i = 0u; i < TURNS; i++) {  // unrolled
        let unit = (i * LANES + lane) % UNITS;
        let at = unit / BLOCK * 2u * K_PITCH + unit % BLOCK;
        staged[at] = widen(k_next[i].xy);
        staged[at + K_PITCH] = widen(k_next[i].zw);
    }
}

fn stage_values() {
    for (var i = 0u; i < TURNS; i++) {  // unrolled
        let unit = (i * LANES + lane) % UNITS;
        let at = V_START + unit % (BLOCK / 8u) * 2u * V_PITCH + unit / (BLOCK / 8u);
        staged[at] = widen(v_next[i].xy);
        staged[at + V_PITCH] = widen(v_next[i].zw);
    }
}

fn four_staged(at: u32) -> mat4x4<f32> {
    return transpose(mat4x4(staged[at], staged[at + 1u], staged[at + 2u], staged[at + 3u]));
}

// The last tile is padded with copies of the last row's queries.
fn row_of(tile: Tile, query: u32) -> u32 {
    return plan.words[tile.members + min(query / GROUP, tile.rows - 1u)];
}

// A member's number stands in the lane's from bit 1 on, so that neighbours read the same keys, which is cheaper.
fn member() -> u32 {
    return lane / 2u % TEAM;
}

fn own_quad(i: u32) -> u32 {
    return select(min(i * TEAM + member(), QUADS - 1u), i * TEAM + member(), OWN * TEAM == QUADS);
}

fn handed_round(own: vec4<f32>) -> mat4x4<f32> {
    return mat4x4(own, exchange(own, 2u), exchange(own, 4u), exchange(own, 6u));
}

fn added_up(shares: mat4x4<f32>) -> vec4<f32> {
    var sum = shares[0] + exchange(shares[1], 2u) + exchange(shares[2], 4u) + exchange(shares[3], 6u);
    if TEAM >= 8u {
        sum += exchange(sum, 8u);
    }
    if TEAM == 16u {
        sum += exchange(sum, 16u);
    }
    return sum;
}

@compute @workgroup_size(LANES)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) index: u32,
    @builtin(subgroup_size) subgroup: u32,  // with subgroups
) {
    lane = index;
    shuffles = subgroup >= 2u * TEAM;  // with subgroups
    let tile = tile_at(plan.wide_tiles, group.x);
    if group.z >= tile.parts {
        return;
    }
    let team = lane / (2u * TEAM) * 2u + lane % 2u;
    let numbers = tile.first_query + team * 4u + (vec4(member()) ^ COLUMNS) % 4u;
    let heads = (FIRST_KV_HEAD + group.y) * GROUP + numbers % GROUP;
    let position = row_at(row_of(tile, numbers[0])).position;

    var q: array<mat4x4<f32>, OWN>;
    for (var c = 0u; c < 4u; c++) {  // unrolled
        let start = (row_of(tile, numbers[c]) * HEADS + heads[c]) * QUADS;
        for (var i = 0u; i < OWN; i++) {  // unrolled
            q[i][c] = select(vec4(0.0), queries[start + own_quad(i)], i * TEAM + member() < QUADS);
        }
    }
    var sums: array<mat4x4<f32>, OWN>;
    var peak = FIRST_PEAK;
    var total = 0.0;

    let blocks = share_of_blocks(tile, BLOCK, group.z);
    var start = page_start(tile, blocks.x * BLOCK / PAGE_SIZE, group.y);
    fetch_keys(start, blocks.x);
    if !SHARED { stage_keys(); workgroupBarrier(); }
    var next = page_start(tile, (blocks.x + 1u) * BLOCK / PAGE_SIZE, group.y);
    for (var block = blocks.x; block < blocks.y; block++) {
        if SHARED { workgroupBarrier(); stage_keys(); workgroupBarrier(); }
        fetch_values(start, block);
        start = next;
        if !SHARED { fetch_keys(start, block + 1u); }
        next = page_start(tile, (block + 2u) * BLOCK / PAGE_SIZE, group.y);

        var scores: array<vec4<f32>, SETS>;
        for (var s = 0u; s < SETS; s++) {  // unrolled
            var shares = mat4x4<f32>();
            for (var i = 0u; i < OWN; i++) {  // unrolled
                shares = add_product(shares, four_staged(own_quad(i) * K_PITCH + s * 4u), q[i]);
            }
            scores[s] = added_up(shares);
        }
        workgroupBarrier();
        if !SHARED { stage_keys(); }
        stage_values();

        if WINDOW > 0u || (block + 1u) * BLOCK > tile.earliest {
            for (var s = 0u; s < SETS; s++) {  // unrolled
                scores[s] = mask(scores[s], block * BLOCK + s * 4u + COLUMNS, vec4(position));
            }
        }
        let before = peak;
        for (var s = 0u; s < SETS; s++) {  // unrolled
            peak = max(peak, max(max(scores[s].x, scores[s].y), max(scores[s].z, scores[s].w)));
        }
        let fade = exp2(before - peak);
        total *= fade;
        for (var s = 0u; s < SETS; s++) {  // unrolled
            scores[s] = exp2(scores[s] - peak);
            total += scores[s].x + scores[s].y + scores[s].z + scores[s].w;
        }
        workgroupBarrier();
        if SHARED { fetch_keys(start, block + 1u); }

        let fades = transpose(handed_round(vec4(fade)))[0];
        for (var i = 0u; i < OWN; i++) {  // unrolled
            sums[i] = mat4x4(sums[i][0] * fades.x, sums[i][1] * fades.y, sums[i][2] * fades.z, sums[i][3] * fades.w);
        }
        for (var s = 0u; s < SETS; s++) {  // unrolled
            let weights = handed_round(scores[s]);
            for (var i = 0u; i < OWN; i++) {  // unrolled
                sums[i] = add_product(sums[i], four_staged(V_START + s * V_PITCH + own_quad(i) * 4u), weights);
            }
        }
    }

    for (var c = 0u; c < 4u; c++) {  // unrolled
        if numbers[c] < tile.rows * GROUP {
            let at = (row_at(row_of(tile, numbers[c])).first_part + tile.part + group.z) * HEADS + heads[c];
            for (var i = 0u; i < OWN; i++) {  // unrolled
                if i * TEAM + member() < QUADS {
                    partial[at * QUADS + own_quad(i)] = sums[i][c];
                }
            }
            if c == 0u && member() < 4u {
                softmax[at] = vec2(peak, total);
            }
        }
    }
}
