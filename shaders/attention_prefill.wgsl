// Computes the attention of many queries over the paged store, read in place, with an online softmax. The queries are
// a prompt's, or in cascade attention those of several decoding sequences over the prefix that they share.
//
// A workgroup has 8 teams. Each keeps 4 queries and their sums in registers, and each of its lanes has every TEAM-th
// quad of their dimensions. Keys, then values, pass through workgroup memory 8 at a time, widened once for all teams.
// A lane adds up the team's scores for one of the queries, runs that one's softmax, and hands the weights round.
// A matrix has a column for each query. Column c is the team's query (member ^ c) % 4, so column 0 is the lane's own.
//
//   grid  (tiles, KV_HEADS, KV splits); include/attention.wgsl has the bindings

// include plan, half, product, pages, attention, exchange

const TEAM: u32 = 4u;  // A team has 4, 8, 16 or 32 lanes, with at most 16 dimensions each.
const LANE_QUADS: u32 = 4u;  // Each lane has this many quads of dimensions.
const LANES = 8u * TEAM;
const QUADS = HEAD_SIZE / 4u;
const BLOCK = 8u;  // keys
// The lanes of two teams alternate, so that neighbours read the same keys, which is cheaper. A team of 32 stays
// together, since it could not otherwise shuffle within a subgroup of 32.
const SPACING = 2u - TEAM / 32u;

@group(0) @binding(1) var<storage, read> queries: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read_write> partial: array<vec4<f32>>;

// `staged` holds keys as [quad of dimensions, key], or values as [quad of keys, dimension]. The pitches are padded to
// avoid bank conflicts.
const K_PITCH = BLOCK + 1u;
const V_QUAD_PITCH = 4u + u32(STAYS_NARROW);
const V_PITCH = QUADS * V_QUAD_PITCH + 2u;
const STAGED_QUADS = max(QUADS * K_PITCH, 2u * V_PITCH);
var<workgroup> staged: array<vec4<f32>, select(STAGED_QUADS, 1u, STAYS_NARROW)>;
// The widest heads would not fit in 16 KiB, so they are staged here instead, and each lane widens what it reads.
const STAYS_NARROW = TEAM == 32u;
var<workgroup> staged_narrow: array<vec2<u32>, select(1u, STAGED_QUADS, STAYS_NARROW)>;

// Returns where these dimensions of the block's first 4 values are staged.
fn value_places(dimensions: vec2<u32>) -> vec2<u32> {
    return dimensions / 4u * V_QUAD_PITCH + dimensions % 4u;
}

// A block's keys are HEAD_SIZE pieces of 16 bytes, and so are its values. A lane fetches two of them, well
// before it stages them.
alias Pieces = array<vec4<u32>, 2>;

fn lane_pieces() -> vec2<u32> {
    return vec2(lane, lane + LANES) % HEAD_SIZE;
}

fn fetch_keys(start: u32, block: u32) -> Pieces {
    let indices = start + lane_pieces() / BLOCK * PAGE_SIZE + lane_pieces() % BLOCK + block % 2u * BLOCK;
    return Pieces(keys[indices.x], keys[indices.y]);
}

fn fetch_values(start: u32, block: u32) -> Pieces {
    let indices = start + lane_pieces() * 2u + block % 2u;
    return Pieces(values[indices.x], values[indices.y]);
}

// Stages the lane's pieces, once the readers of the last ones are done.
fn stage(pieces: Pieces, indices: vec2<u32>, pitch: u32) {
    workgroupBarrier();
    for (var i = 0u; i < 2u; i++) {  // unrolled
        if STAYS_NARROW {
            staged_narrow[indices[i]] = pieces[i].xy;
            staged_narrow[indices[i] + pitch] = pieces[i].zw;
        } else {
            staged[indices[i]] = widen(pieces[i].xy);
            staged[indices[i] + pitch] = widen(pieces[i].zw);
        }
    }
}

fn staged_at(index: u32) -> vec4<f32> {
    if STAYS_NARROW {
        return widen(staged_narrow[index]);
    }
    return staged[index];
}

fn four_staged(start: u32) -> mat4x4<f32> {
    return transpose(mat4x4(staged_at(start), staged_at(start + 1u), staged_at(start + 2u), staged_at(start + 3u)));
}

// Returns a query's row. A segment's last tile is padded with copies of its last row's queries.
fn row_of(tile: Tile, query: u32) -> u32 {
    return plan.words[tile.row_list + min(query / GROUP, tile.rows - 1u)];
}

// Returns the lane's number within its team.
fn member() -> u32 {
    return lane / SPACING % TEAM;
}

// Returns the lane's i-th quad of dimensions. Past the end of a head, the last quad stands in.
fn lane_quad(i: u32) -> u32 {
    return select(min(i * TEAM + member(), QUADS - 1u), i * TEAM + member(), LANE_QUADS * TEAM == QUADS);
}

// Offers a value, and returns that of the team's member whose number differs in these bits.
fn from_member(value: vec4<f32>, bits: u32) -> vec4<f32> {
    return exchange(value, bits * SPACING);
}

// Takes a value for the lane's query, and returns the values for all 4 of the team's queries, as columns.
fn share_with_team(value: vec4<f32>) -> mat4x4<f32> {
    return mat4x4(value, from_member(value, 1u), from_member(value, 2u), from_member(value, 3u));
}

// Takes the lane's part of each query's scores, and returns the whole scores of the lane's query.
fn sum_over_team(parts: mat4x4<f32>) -> vec4<f32> {
    var sum = parts[0] + from_member(parts[1], 1u) + from_member(parts[2], 2u) + from_member(parts[3], 3u);
    if TEAM >= 8u {
        sum += from_member(sum, 4u);
    }
    if TEAM >= 16u {
        sum += from_member(sum, 8u);
    }
    if TEAM == 32u {
        sum += from_member(sum, 16u);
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
    can_shuffle = subgroup >= SPACING * TEAM;  // with subgroups
    let tile = tile_at(plan.prefill_tiles, group.x);
    if group.z >= tile.kv_splits {
        return;
    }
    let team = lane / (SPACING * TEAM) * SPACING + lane % SPACING;
    let query_numbers = tile.first_query + team * 4u + (vec4(member()) ^ COLUMNS) % 4u;
    let heads = (FIRST_KV_HEAD + group.y) * GROUP + query_numbers % GROUP;
    let position = row_at(row_of(tile, query_numbers[0])).position;

    var lane_queries: array<mat4x4<f32>, LANE_QUADS>;
    for (var column = 0u; column < 4u; column++) {  // unrolled
        let start = (row_of(tile, query_numbers[column]) * HEADS + heads[column]) * QUADS;
        for (var i = 0u; i < LANE_QUADS; i++) {  // unrolled
            lane_queries[i][column] = select(vec4(0.0), queries[start + lane_quad(i)], i * TEAM + member() < QUADS);
        }
    }
    var sums: array<mat4x4<f32>, LANE_QUADS>;
    var peak = FIRST_PEAK;
    var total = 0.0;

    let blocks = blocks_of_split(tile, BLOCK, group.z);
    var start = page_start(tile, blocks.x / 2u, group.y);
    var next_start = page_start(tile, (blocks.x + 1u) / 2u, group.y);
    var pieces = fetch_keys(start, blocks.x);
    for (var block = blocks.x; block < blocks.y; block++) {
        stage(pieces, lane_pieces() / BLOCK * 2u * K_PITCH + lane_pieces() % BLOCK, K_PITCH);
        workgroupBarrier();
        pieces = fetch_values(start, block);
        start = next_start;
        next_start = page_start(tile, (block + 2u) / 2u, group.y);

        var scores: array<vec4<f32>, 2>;
        for (var half = 0u; half < 2u; half++) {  // unrolled
            var partial_scores = mat4x4<f32>();
            for (var i = 0u; i < LANE_QUADS; i++) {  // unrolled
                let four_keys = four_staged(lane_quad(i) * K_PITCH + half * 4u);
                partial_scores = add_product(partial_scores, four_keys, lane_queries[i]);
            }
            scores[half] = sum_over_team(partial_scores);
        }
        stage(pieces, value_places(lane_pieces()), V_PITCH);

        if WINDOW > 0u || (block + 1u) * BLOCK > tile.earliest_position {
            scores[0] = mask(scores[0], block * BLOCK + COLUMNS, vec4(position));
            scores[1] = mask(scores[1], block * BLOCK + 4u + COLUMNS, vec4(position));
        }
        let highest = max(scores[0], scores[1]);
        let before = peak;
        peak = max(peak, max(max(highest.x, highest.y), max(highest.z, highest.w)));
        let rescale = exp2(before - peak);
        let weights = array(exp2(scores[0] - peak), exp2(scores[1] - peak));
        total = total * rescale + dot(weights[0] + weights[1], vec4(1.0));
        workgroupBarrier();
        pieces = fetch_keys(start, block + 1u);

        let rescales = transpose(share_with_team(vec4(rescale)))[0];
        for (var i = 0u; i < LANE_QUADS; i++) {  // unrolled
            let old = sums[i];
            sums[i] = mat4x4(old[0] * rescales.x, old[1] * rescales.y, old[2] * rescales.z, old[3] * rescales.w);
        }
        for (var half = 0u; half < 2u; half++) {  // unrolled
            let by_query = share_with_team(weights[half]);
            for (var i = 0u; i < LANE_QUADS; i++) {  // unrolled
                let four_values = four_staged(half * V_PITCH + lane_quad(i) * V_QUAD_PITCH);
                sums[i] = add_product(sums[i], four_values, by_query);
            }
        }
    }

    for (var column = 0u; column < 4u; column++) {  // unrolled
        if query_numbers[column] < tile.rows * GROUP {
            let split = row_at(row_of(tile, query_numbers[column])).first_split + tile.first_split + group.z;
            let head_index = split * HEADS + heads[column];
            for (var i = 0u; i < LANE_QUADS; i++) {  // unrolled
                if i * TEAM + member() < QUADS {
                    partial[head_index * QUADS + lane_quad(i)] = sums[i][column];
                }
            }
            if column == 0u && member() < 4u {
                softmax[head_index] = vec2(peak, total);
            }
        }
    }
}
