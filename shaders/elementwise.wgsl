// Adds or multiplies two tensors, element by element. Each lane computes 4 columns of one row.
//
//   left, right, result  [rows, WIDTH] f32
//   grid                 (WIDTH / 256, rows)

const WIDTH: u32 = 64u;  // a multiple of 4
const MULTIPLY: bool = false;
const QUADS = WIDTH / 4u;

@group(0) @binding(0) var<storage, read> left: array<vec4<f32>>;
@group(0) @binding(1) var<storage, read> right: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read_write> result: array<vec4<f32>>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= QUADS {
        return;
    }
    let index = id.y * QUADS + id.x;
    result[index] = select(left[index] + right[index], left[index] * right[index], MULTIPLY);
}
