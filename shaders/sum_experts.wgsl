// Adds the weighted results of each row's experts to its residual, in the order of their ranks. Each lane computes 4
// columns of one row.
//
//   choices           as include/experts.wgsl describes them
//   expert_results    [rows, TOP_K, WIDTH] f32
//   residual, result  [rows, WIDTH] f32
//   grid              (WIDTH / 256, rows)

// include experts

const WIDTH: u32 = 64u;  // a multiple of 4
const TOP_K: u32 = 2u;
const QUADS = WIDTH / 4u;

@group(0) @binding(0) var<storage, read> choices: Choices;
@group(0) @binding(1) var<storage, read> expert_results: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read> residual: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read_write> result: array<vec4<f32>>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= QUADS {
        return;
    }
    var sums = residual[id.y * QUADS + id.x];
    for (var rank = 0u; rank < TOP_K; rank++) {  // unrolled
        let choice = id.y * TOP_K + rank;
        sums += choices.items[choice].weight * expert_results[choice * QUADS + id.x];
    }
    result[id.y * QUADS + id.x] = sums;
}
