// Gathers the rows whose logits are wanted. Each workgroup copies one row.
//
//   x       [rows, WIDTH] f32
//   result  [logit rows, WIDTH] f32
//   grid    (logit rows)

// include plan

const WIDTH: u32 = 64u;  // a multiple of 4
const QUADS = WIDTH / 4u;

@group(0) @binding(1) var<storage, read> x: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read_write> result: array<vec4<f32>>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let row = plan.words[plan.logit_rows + group.x];
    for (var quad = lane; quad < QUADS; quad += 256u) {
        result[group.x * QUADS + quad] = x[row * QUADS + quad];
    }
}
