// Computes a linear layer for many rows. A workgroup computes a tile of 64 rows by 64 outputs, and each of its lanes
// 8 by 8 of those, in registers. Inputs pass through workgroup memory 16 at a time, while the next 16 load.
// With too few tiles to fill the GPU, the inputs are split over grid z (split-K), and matmul_merge adds the sums up.
//
//   x             [rows, INPUTS] f32, with rows rounded up to whole tiles
//   weights       [OUTPUTS, INPUTS] 16-bit
//   partial_sums  [splits, rows, OUTPUTS] f32; include/projection.wgsl has the other bindings
//   grid          (rows / 64, OUTPUTS / 64, splits)

// include half, projection

const INPUTS: u32 = 64u;  // a multiple of 16
const QUADS = INPUTS / 4u;

@group(0) @binding(3) var<storage, read> x: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read> weights: array<vec2<u32>>;
@group(0) @binding(5) var<storage, read_write> partial_sums: array<vec4<f32>>;

// Both tiles are [input % 4, input / 4, quad of rows or outputs]. The padding keeps stores on different memory banks.
const PITCH = 18u;
var<workgroup> x_tile: array<vec4<f32>, 16u * PITCH>;
var<workgroup> w_tile: array<vec4<f32>, 16u * PITCH>;

fn four_rows(start: u32) -> mat4x4<f32> {
    return mat4x4(x[start], x[start + QUADS], x[start + 2u * QUADS], x[start + 3u * QUADS]);
}

fn four_outputs(start: u32) -> array<vec2<u32>, 4> {
    return array(weights[start], weights[start + QUADS], weights[start + 2u * QUADS], weights[start + 3u * QUADS]);
}

// Writes one row's sums for 4 outputs: to the result, or to `partial_sums` if the inputs are split.
fn finish(row: u32, quad: u32, split: u32, grid: vec3<u32>, sums: vec4<f32>) {
    if quad >= OUTPUTS / 4u {
        return;
    }
    if grid.z == 1u {
        emit(row, quad, sums);
    } else {
        partial_sums[(split * grid.x * 64u + row) * (OUTPUTS / 4u) + quad] = sums;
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

    // In each turn a lane loads 4 inputs of 4 rows, and of 4 outputs.
    let x_from = (group.x * 16u + lane / 4u) * INPUTS + lane % 4u;
    let w_from = min(group.y * 16u + lane / 4u, OUTPUTS / 4u - 1u) * INPUTS + lane % 4u;
    var x_next = four_rows(x_from + turns.x * 4u);
    var w_next = four_outputs(w_from + turns.x * 4u);

    // Any 4 neighbouring lanes make a square, so that each of their reads from the tiles serves two.
    let down = lane / 16u * 2u + lane / 2u % 2u;
    let across = lane / 4u % 4u * 2u + lane % 2u;
    // These hold the sums of 8 rows, for one quad of outputs in each half of the tile.
    var left: array<vec4<f32>, 8>;
    var right: array<vec4<f32>, 8>;

    for (var turn = turns.x; turn < turns.y; turn++) {
        let x_by_input = transpose(x_next);
        let w_by_input = transpose(widen_columns(w_next[0], w_next[1], w_next[2], w_next[3]));
        for (var i = 0u; i < 4u; i++) {  // unrolled
            let index = (i * 4u + lane % 4u) * PITCH + lane / 4u;
            x_tile[index] = x_by_input[i];
            w_tile[index] = w_by_input[i];
        }
        workgroupBarrier();

        let next = min(turn + 1u, turns.y - 1u);
        x_next = four_rows(x_from + next * 4u);
        w_next = four_outputs(w_from + next * 4u);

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
        let row = group.x * 64u + lane_row / 4u * 32u + down * 4u + lane_row % 4u;
        finish(row, group.y * 16u + across, group.z, grid, left[lane_row]);
        finish(row, group.y * 16u + across + 8u, group.z, grid, right[lane_row]);
    }
}
