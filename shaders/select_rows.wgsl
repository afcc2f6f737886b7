// Gathers the rows whose logits are wanted.
//
//   hidden  [rows, WIDTH] f32
//   picked  [picks, WIDTH] f32
//   grid    (picks)

// include plan

const WIDTH: u32 = 64u;

@group(0) @binding(1) var<storage, read> hidden: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read_write> picked: array<vec4<f32>>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let row = plan.words[plan.picks + group.x];
    for (var i = lane; i < WIDTH / 4u; i += 256u) {
        picked[group.x * (WIDTH / 4u) + i] = hidden[row * (WIDTH / 4u) + i];
    }
}
