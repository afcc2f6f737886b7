// A linear layer for a few rows, where reading the weights is the whole cost. A workgroup computes 4 outputs
// of ROWS rows; its lanes share the inputs out. RMS norm is fused in: its scale can be applied to the sums.
//
//   x        [rows, INPUTS] f32
//   weights  [OUTPUTS, INPUTS] 16-bit
//   gain     [INPUTS] f32
//   grid     (rows / ROWS, OUTPUTS / 4)

// include half, product, projection

const INPUTS: u32 = 64u;
const ROWS: u32 = 1u;  // at most 8
const LANES: u32 = 64u;
const NORMED: bool = false;
const EPSILON: f32 = 1e-5;

@group(0) @binding(2) var<storage, read> x: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read> weights: array<vec4<u32>>;
@group(0) @binding(4) var<storage, read> gain: array<vec4<f32>>;

struct Sums { outputs: vec4<f32>, squares: f32 }

var<workgroup> outputs: array<vec4<f32>, ROWS * LANES>;
var<workgroup> squares: array<f32, ROWS * LANES>;

fn store(at: u32, sums: Sums) {
    outputs[at] = sums.outputs;
    if NORMED {
        squares[at] = sums.squares;
    }
}

fn add_up(first: u32, count: u32, stride: u32) -> Sums {
    var total = Sums();
    for (var i = 0u; i < count; i++) {
        total.outputs += outputs[first + i * stride];
        if NORMED {
            total.squares += squares[first + i * stride];
        }
    }
    return total;
}

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    const OCTETS = INPUTS / 8u;
    let first_row = group.x * ROWS;
    var sums: array<Sums, ROWS>;

    for (var k = lane; k < OCTETS; k += LANES) {
        let at = group.y * 4u * OCTETS + k;
        let a = weights[at];
        let b = weights[at + OCTETS];
        let c = weights[at + 2u * OCTETS];
        let d = weights[at + 3u * OCTETS];
        let w_low = transpose(widen_columns(a.xy, b.xy, c.xy, d.xy));
        let w_high = transpose(widen_columns(a.zw, b.zw, c.zw, d.zw));
        for (var r = 0u; r < ROWS; r++) {
            var low = x[((first_row + r) * OCTETS + k) * 2u];
            var high = x[((first_row + r) * OCTETS + k) * 2u + 1u];
            if NORMED {
                sums[r].squares += dot(low, low) + dot(high, high);
                low *= gain[k * 2u];
                high *= gain[k * 2u + 1u];
            }
            sums[r].outputs = add_column(add_column(sums[r].outputs, w_low, low), w_high, high);
        }
    }

    // Each row's lanes are added up in two rounds: to 8 sums, then to one.
    for (var r = 0u; r < ROWS; r++) {
        store(r * LANES + lane, sums[r]);
    }
    workgroupBarrier();
    if lane < ROWS * 8u {
        let first = lane / 8u * LANES + lane % 8u;
        store(first, add_up(first, LANES / 8u, 8u));
    }
    workgroupBarrier();
    if lane < ROWS {
        let total = add_up(lane * LANES, 8u, 1u);
        let scale = select(1.0, inverseSqrt(total.squares / f32(INPUTS) + EPSILON), NORMED);
        emit(first_row + lane, group.y, total.outputs * scale);
    }
}
