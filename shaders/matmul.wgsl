// A linear layer for many rows. A workgroup computes a tile of 64 rows by 128 outputs, and each of its lanes
// 8 by 8 of those, in registers. Inputs pass through workgroup memory 16 at a time, while the next 16 load.
// With too few tiles to fill the GPU, the inputs are split over grid z, and matmul_merge adds the shares up.
//
//   x        [rows, INPUTS] f32, with rows rounded up to whole tiles
//   weights  [OUTPUTS, INPUTS] 16-bit
//   shares   [splits, rows, OUTPUTS] f32
//   grid     (rows / 64, OUTPUTS / 128, splits)

// include half, product, projection

const INPUTS: u32 = 64u;  // a multiple of 16

@group(0) @binding(2) var<storage, read> x: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read> weights: array<vec4<u32>>;
@group(0) @binding(4) var<storage, read_write> shares: array<vec4<f32>>;

// Both are [4 quads of inputs, row or output]. The padding keeps stores on different memory banks, and for
// the same reason in loads, output n stands at n % 4 * 32 + n / 4.
const X_PITCH = 66u;
const W_PITCH = 130u;
var<workgroup> x_tile: array<vec4<f32>, 4u * X_PITCH>;
var<workgroup> w_tile: array<vec4<f32>, 4u * W_PITCH>;

fn four_rows(at: u32) -> mat4x4<f32> {
    return mat4x4(x_tile[at], x_tile[at + 1u], x_tile[at + 2u], x_tile[at + 3u]);
}

fn four_outputs(at: u32) -> mat4x4<f32> {
    return transpose(mat4x4(w_tile[at], w_tile[at + 32u], w_tile[at + 64u], w_tile[at + 96u]));
}

fn finish(row: u32, quad: u32, split: u32, grid: vec3<u32>, sums: mat4x4<f32>) {
    if quad >= OUTPUTS / 4u {
        return;
    }
    if grid.z == 1u {
        emit(row, quad, sums[0]);
        emit(row + 1u, quad, sums[1]);
        emit(row + 2u, quad, sums[2]);
        emit(row + 3u, quad, sums[3]);
        return;
    }
    let at = (split * grid.x * 64u + row + vec4(0u, 1u, 2u, 3u)) * (OUTPUTS / 4u) + quad;
    shares[at.x] = sums[0];
    shares[at.y] = sums[1];
    shares[at.z] = sums[2];
    shares[at.w] = sums[3];
}

@compute @workgroup_size(128)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
    @builtin(local_invocation_index) lane: u32,
) {
    let rounds = (INPUTS / 16u) * vec2(group.z, group.z + 1u) / grid.z;

    // What this lane loads in each round: 4 inputs of two rows, and 8 inputs of two outputs.
    let x_from = (group.x * 64u + lane / 4u + vec2(0u, 32u)) * (INPUTS / 4u) + lane % 4u;
    let x_to = lane % 4u * X_PITCH + lane / 4u;
    let place = lane / 2u + vec2(0u, 64u);
    let output = min(group.y * 128u + place % 32u * 4u + place / 32u, vec2(OUTPUTS - 1u));
    let w_from = output * (INPUTS / 8u) + lane % 2u;
    let w_to = lane % 2u * 2u * W_PITCH + place.x;

    var x0 = x[x_from.x + rounds.x * 4u];
    var x1 = x[x_from.y + rounds.x * 4u];
    var w0 = weights[w_from.x + rounds.x * 2u];
    var w1 = weights[w_from.y + rounds.x * 2u];

    let own_row = lane / 16u * 8u;
    let own_quad = lane % 16u;
    var top_left = mat4x4<f32>();
    var top_right = mat4x4<f32>();
    var bottom_left = mat4x4<f32>();
    var bottom_right = mat4x4<f32>();

    for (var turn = rounds.x; turn < rounds.y; turn++) {
        x_tile[x_to] = x0;
        x_tile[x_to + 32u] = x1;
        w_tile[w_to] = widen(w0.xy);
        w_tile[w_to + W_PITCH] = widen(w0.zw);
        w_tile[w_to + 64u] = widen(w1.xy);
        w_tile[w_to + 64u + W_PITCH] = widen(w1.zw);
        workgroupBarrier();

        let next = min(turn + 1u, rounds.y - 1u);
        x0 = x[x_from.x + next * 4u];
        x1 = x[x_from.y + next * 4u];
        w0 = weights[w_from.x + next * 2u];
        w1 = weights[w_from.y + next * 2u];

        for (var k = 0u; k < 4u; k++) {
            let top = four_rows(k * X_PITCH + own_row);
            let bottom = four_rows(k * X_PITCH + own_row + 4u);
            let left = four_outputs(k * W_PITCH + own_quad);
            top_left = add_product(top_left, left, top);
            bottom_left = add_product(bottom_left, left, bottom);
            let right = four_outputs(k * W_PITCH + own_quad + 16u);
            top_right = add_product(top_right, right, top);
            bottom_right = add_product(bottom_right, right, bottom);
        }
        workgroupBarrier();
    }

    let row = group.x * 64u + own_row;
    let quad = group.y * 32u + own_quad;
    finish(row, quad, group.z, grid, top_left);
    finish(row, quad + 16u, group.z, grid, top_right);
    finish(row + 4u, quad, group.z, grid, bottom_left);
    finish(row + 4u, quad + 16u, group.z, grid, bottom_right);
}
