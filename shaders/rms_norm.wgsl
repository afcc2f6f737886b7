// Computes an RMS norm, x / sqrt(mean(x * x) + EPSILON) * gain. Each workgroup takes one row.
//
//   x, result  [rows, WIDTH] f32
//   gain       [WIDTH] f32
//   grid       (rows)

const WIDTH: u32 = 64u;
const EPSILON: f32 = 1e-5;
const LANES = 256u;

@group(0) @binding(0) var<storage, read> x: array<vec4<f32>>;
@group(0) @binding(1) var<storage, read> gain: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read_write> result: array<vec4<f32>>;

var<workgroup> squares: array<f32, LANES>;
var<workgroup> subtotals: array<f32, 16>;

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let start = group.x * (WIDTH / 4u);
    var lane_squares = 0.0;
    for (var i = lane; i < WIDTH / 4u; i += LANES) {
        lane_squares += dot(x[start + i], x[start + i]);
    }
    squares[lane] = lane_squares;
    workgroupBarrier();

    // The lanes' squares are added up in two rounds: to 16 sums, then to one.
    if lane < 16u {
        var subtotal = 0.0;
        for (var i = 0u; i < LANES / 16u; i++) {
            subtotal += squares[i * 16u + lane];
        }
        subtotals[lane] = subtotal;
    }
    workgroupBarrier();
    var total = 0.0;
    for (var i = 0u; i < 16u; i++) {
        total += subtotals[i];
    }
    let scale = inverseSqrt(total / f32(WIDTH) + EPSILON);
    for (var i = lane; i < WIDTH / 4u; i += LANES) {
        result[start + i] = x[start + i] * scale * gain[i];
    }
}
