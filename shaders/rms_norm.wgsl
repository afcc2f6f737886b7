// normed = x / rms(x) * gain, a row to a workgroup.
//
//   x, normed  [rows, WIDTH] f32
//   gain       [WIDTH] f32
//   grid       (rows)

const WIDTH: u32 = 64u;
const EPSILON: f32 = 1e-5;
const LANES = 64u;

@group(0) @binding(0) var<storage, read> x: array<vec4<f32>>;
@group(0) @binding(1) var<storage, read> gain: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read_write> normed: array<vec4<f32>>;

var<workgroup> squares: array<f32, LANES>;

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let start = group.x * (WIDTH / 4u);
    var own = 0.0;
    for (var i = lane; i < WIDTH / 4u; i += LANES) {
        own += dot(x[start + i], x[start + i]);
    }
    squares[lane] = own;
    workgroupBarrier();

    var total = 0.0;
    for (var i = 0u; i < LANES; i++) {
        total += squares[i];
    }
    let scale = inverseSqrt(total / f32(WIDTH) + EPSILON);
    for (var i = lane; i < WIDTH / 4u; i += LANES) {
        normed[start + i] = x[start + i] * scale * gain[i];
    }
}
