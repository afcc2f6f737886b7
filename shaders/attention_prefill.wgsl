// Attention of many queries over the paged store, read in place, with a running softmax. The queries are a
// prompt's, or those of several streams over the prefix that they share.
//
// A workgroup has 8 teams. Each keeps 4 queries and their sums in registers, and each of its lanes has every TEAM-th
// quad of their dimensions. Keys, then values, pass through workgroup memory 8 at a time, widened once for all teams.
// A lane adds up the team's scores for one of the queries, runs that one's softmax, and hands the weights round.
// A matrix has a column for each query. Column c is the team's query (member ^ c) % 4, so column 0 is the lane's own.
//
//   grid  (tiles, KV_HEADS, parts); include/attention.wgsl has the bindings

// include plan, half, product, pages, attention, exchange

const TEAM: u32 = 4u;  // lanes: 4, 8 or 16, with at most 16 dimensions each
const OWN: u32 = 4u;  // quads of dimensions to a lane
const LANES = 8u * TEAM;
const QUADS = HEAD_SIZE / 4u;
const BLOCK = 8u;

@group(0) @binding(1) var<storage, read> queries: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read_write> partial: array<vec4<f32>>;

// Keys as [quad of dimensions, key], or values as [quad of keys, dimension], padded against conflicts of banks.
const K_PITCH = BLOCK + 1u;
const V_PITCH = HEAD_SIZE + 2u;
var<workgroup> staged: array<vec4<f32>, max(QUADS * K_PITCH, 2u * V_PITCH)>;

// A block's keys are HEAD_SIZE pieces of 16 bytes, and so are its values. A lane fetches two, well before it stages them.
alias Pieces = array<vec4<u32>, 2>;

fn own_pieces() -> vec2<u32> {
    return vec2(lane, lane + LANES) % HEAD_SIZE;
}

fn fetch_keys(start: u32, block: u32) -> Pieces {
    let at = start + own_pieces() / BLOCK * PAGE_SIZE + own_pieces() % BLOCK + block % 2u * BLOCK;
    return Pieces(keys[at.x], keys[at.y]);
}

fn fetch_values(start: u32, block: u32) -> Pieces {
    let at = start + own_pieces() * 2u + block % 2u;
    return Pieces(values[at.x], values[at.y]);
}

// It waits until the tile's last readers are done.
fn stage(pieces: Pieces, at: vec2<u32>, pitch: u32) {
    workgroupBarrier();
    for (var i = 0u; i < 2u; i++) {  // unrolled
        staged[at[i]] = widen(pieces[i].xy);
        staged[at[i] + pitch] = widen(pieces[i].zw);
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
    var start = page_start(tile, blocks.x / 2u, group.y);
    var next = page_start(tile, (blocks.x + 1u) / 2u, group.y);
    var pieces = fetch_keys(start, blocks.x);
    for (var block = blocks.x; block < blocks.y; block++) {
        stage(pieces, own_pieces() / BLOCK * 2u * K_PITCH + own_pieces() % BLOCK, K_PITCH);
        workgroupBarrier();
        pieces = fetch_values(start, block);
        start = next;
        next = page_start(tile, (block + 2u) / 2u, group.y);

        var scores: array<vec4<f32>, 2>;
        for (var half = 0u; half < 2u; half++) {  // unrolled
            var shares = mat4x4<f32>();
            for (var i = 0u; i < OWN; i++) {  // unrolled
                shares = add_product(shares, four_staged(own_quad(i) * K_PITCH + half * 4u), q[i]);
            }
            scores[half] = added_up(shares);
        }
        stage(pieces, own_pieces(), V_PITCH);

        if WINDOW > 0u || (block + 1u) * BLOCK > tile.earliest {
            scores[0] = mask(scores[0], block * BLOCK + COLUMNS, vec4(position));
            scores[1] = mask(scores[1], block * BLOCK + 4u + COLUMNS, vec4(position));
        }
        let highest = max(scores[0], scores[1]);
        let before = peak;
        peak = max(peak, max(max(highest.x, highest.y), max(highest.z, highest.w)));
        let fade = exp2(before - peak);
        let weights = array(exp2(scores[0] - peak), exp2(scores[1] - peak));
        total = total * fade + dot(weights[0] + weights[1], vec4(1.0));
        workgroupBarrier();
        pieces = fetch_keys(start, block + 1u);

        let fades = transpose(handed_round(vec4(fade)))[0];
        for (var i = 0u; i < OWN; i++) {  // unrolled
            sums[i] = mat4x4(sums[i][0] * fades.x, sums[i][1] * fades.y, sums[i][2] * fades.z, sums[i][3] * fades.w);
        }
        for (var half = 0u; half < 2u; half++) {  // unrolled
            let by_query = handed_round(weights[half]);
            for (var i = 0u; i < OWN; i++) {  // unrolled
                sums[i] = add_product(sums[i], four_staged(half * V_PITCH + own_quad(i) * 4u), by_query);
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
