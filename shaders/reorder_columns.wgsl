// Permutes the columns of a tensor. Each lane fetches one element.
//
//   x, result  [rows, STRIDE] f32, of which the first WIDTH columns count
//   order      [WIDTH] f32: the column of `x` that each column of the result comes from
//   grid       (WIDTH / 256, rows)

const WIDTH: u32 = 64u;
const STRIDE: u32 = 64u;

@group(0) @binding(0) var<storage, read> x: array<f32>;
@group(0) @binding(1) var<storage, read> order: array<f32>;
@group(0) @binding(2) var<storage, read_write> result: array<f32>;

@compute @workgroup_size(256)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < WIDTH {
        result[id.y * STRIDE + id.x] = x[id.y * STRIDE + u32(order[id.x])];
    }
}
