// Computes a linear layer for many rows. A workgroup computes a tile of 64 rows by 64 outputs, and each of its lanes
// 8 by 8 of those, in registers. Inputs pass through workgroup memory 16 at a time, while the next 16 load.
// With too few tiles to fill the GPU, the inputs are split over grid z (split-K), and matmul_merge adds the sums up.
// If ROUTED, a tile's rows are some choices of one expert, whose weights it reads.
//
//   x             [rows, INPUTS] f32, with rows rounded up to whole tiles unless ROUTED
//   partial_sums  [splits, rows, OUTPUTS] f32
//   expert_tiles  [tiles] ExpertTile; include/projection.wgsl and weights.wgsl have the other bindings
//   grid          (rows / 64, OUTPUTS / 64, splits), or if ROUTED (OUTPUTS / 64, tiles)

// include half, projection, weights, routed

const QUADS = INPUTS / 4u;

@group(0) @binding(6) var<storage, read> x: array<vec4<f32>>;
@group(0) @binding(7) var<storage, read_write> partial_sums: array<vec4<f32>>;
@group(0) @binding(8) var<storage, read> expert_tiles: array<ExpertTile>;

// Both tiles are [input % 4, input / 4, quad of rows or outputs]. The padding keeps stores on different memory banks.
const PITCH = 18u;
var<workgroup> x_tile: array<vec4<f32>, 16u * PITCH>;
var<workgroup> w_tile: array<vec4<f32>, 16u * PITCH>;

fn four_rows(starts: vec4<u32>, offset: u32) -> mat4x4<f32> {
    return mat4x4(x[starts.x + offset], x[starts.y + offset], x[starts.z + offset], x[starts.w + offset]);
}

// Returns the choices in 4 rows of an expert's tile. The last choice stands in for the rows that have none.
fn four_choices(tile: u32, rows: vec4<u32>) -> vec4<u32> {
    let choices = &expert_tiles[tile].choices;
    let filled = min(rows, vec4(expert_tiles[tile].count - 1u));
    return vec4((*choices)[filled.x], (*choices)[filled.y], (*choices)[filled.z], (*choices)[filled.w]);
}

// Writes one row's sums for 4 outputs: to the result, or to `partial_sums` if the inputs are split.
fn finish(tile: u32, tile_row: u32, quad: u32, split: u32, grid: vec3<u32>, sums: vec4<f32>) {
    if quad >= OUTPUTS / 4u {
        return;
    }
    if ROUTED {
        if tile_row < expert_tiles[tile].count {
            emit(expert_tiles[tile].choices[tile_row], quad, sums);
        }
    }
    if !ROUTED {
        let row = tile * 64u + tile_row;
        if grid.z == 1u {
            emit(row, quad, sums);
        } else {
            partial_sums[(split * grid.x * 64u + row) * (OUTPUTS / 4u) + quad] = sums;
        }
    }
}

@compute @workgroup_size(64)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
    @builtin(local_invocation_index) lane: u32,
) {
    // Each turn takes 16 inputs, and this split has the turns from x up to y.
    let turns = (INPUTS / 16u) * vec2(group.z, group.z + 1u) / grid.z;

    // An expert's workgroups are neighbours in the grid, so that both its weights and its rows stay in the cache.
    let row_tile = select(group.x, group.y, ROUTED);
    let output_tile = select(group.y, group.x, ROUTED);

    // In each turn a lane loads 4 inputs of 4 rows, and of 4 outputs.
    let tile_rows = lane / 4u * 4u + vec4(0u, 1u, 2u, 3u);
    var x_rows = row_tile * 64u + tile_rows;
    var w_quad = min(output_tile * 16u + lane / 4u, OUTPUTS / 4u - 1u);
    if ROUTED {
        let expert = expert_tiles[row_tile].expert;
        if expert_tiles[row_tile].count == 0u || !is_in_slab(expert) {
            return;
        }
        x_rows = four_choices(row_tile, tile_rows) / CHOICES_PER_INPUT;
        w_quad += first_quad_of(expert);
    }
    let x_from = x_rows * QUADS + lane % 4u;
    var x_next = four_rows(x_from, turns.x * 4u);
    var w_next = fetch_block(w_quad, turns.x * 4u + lane % 4u);

    // Any 4 neighbouring lanes make a square, so that each of their reads from the tiles serves two.
    let down = lane / 16u * 2u + lane / 2u % 2u;
    let across = lane / 4u % 4u * 2u + lane % 2u;
    // These hold the sums of 8 rows, for one quad of outputs in each half of the tile.
    var left: array<vec4<f32>, 8>;
    var right: array<vec4<f32>, 8>;

    for (var turn = turns.x; turn < turns.y; turn++) {
        let x_by_input = transpose(x_next);
        let w_by_input = unpack(w_next, lane % 4u);
        for (var i = 0u; i < 4u; i++) {  // unrolled
            let index = (i * 4u + lane % 4u) * PITCH + lane / 4u;
            x_tile[index] = x_by_input[i];
            w_tile[index] = w_by_input[i];
        }
        workgroupBarrier();

        let next = min(turn + 1u, turns.y - 1u);
        x_next = four_rows(x_from, next * 4u);
        w_next = fetch_block(w_quad, next * 4u + lane % 4u);

        for (var input = 0u; input < 16u; input++) {  // unrolled
            let w = array(w_tile[input * PITCH + across], w_tile[input * PITCH + across + 8u]);
            let rows = array(x_tile[input * PITCH + down], x_tile[input * PITCH + down + 8u]);
            for (var lane_row = 0u; lane_row < 8u; lane_row++) {  // unrolled
                let value = vec4(rows[lane_row / 4u][lane_row % 4u]);
                left[lane_row] = fma(w[0], value, left[lane_row]);
                right[lane_row] = fma(w[1], value, right[lane_row]);
            }
        }
        workgroupBarrier();
    }

    for (var lane_row = 0u; lane_row < 8u; lane_row++) {  // unrolled
        let row = lane_row / 4u * 32u + down * 4u + lane_row % 4u;
        finish(row_tile, row, output_tile * 16u + across, group.z, grid, left[lane_row]);
        finish(row_tile, row, output_tile * 16u + across + 8u, group.z, grid, right[lane_row]);
    }
}
