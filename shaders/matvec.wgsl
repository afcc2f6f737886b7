// Computes a linear layer for a few rows, where reading the weights is the whole cost. A workgroup computes 4 outputs
// of ROWS rows, and its lanes share the inputs out. An RMS norm can be fused in, as its scale factors out of the sums.
//
//   x        [rows, INPUTS] f32
//   weights  [OUTPUTS, INPUTS] 16-bit
//   gain     [INPUTS] f32, of the norm; include/projection.wgsl has the other bindings
//   grid     (rows / ROWS, OUTPUTS / 4)

// include half, product, projection

const INPUTS: u32 = 64u;
const ROWS: u32 = 1u;  // at most 8
const LANES: u32 = 64u;
const NORMED: bool = false;
const EPSILON: f32 = 1e-5;

@group(0) @binding(3) var<storage, read> x: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read> weights: array<vec4<u32>>;
@group(0) @binding(5) var<storage, read> gain: array<vec4<f32>>;

// These are one row's sums so far: of its 4 outputs, and for the norm of its inputs' squares.
struct Sums { outputs: vec4<f32>, squares: f32 }

var<workgroup> outputs: array<vec4<f32>, ROWS * LANES>;
var<workgroup> squares: array<f32, ROWS * LANES>;

fn store(index: u32, sums: Sums) {
    outputs[index] = sums.outputs;
    if NORMED {
        squares[index] = sums.squares;
    }
}

// Adds up `count` of the stored sums, which lie `stride` apart.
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
    const OCTETS = INPUTS / 8u;  // An octet is 8 inputs, whose weights fill one vec4<u32>.
    let first_row = group.x * ROWS;
    var sums: array<Sums, ROWS>;

    for (var octet = lane; octet < OCTETS; octet += LANES) {
        let start = group.y * 4u * OCTETS + octet;
        let a = weights[start];
        let b = weights[start + OCTETS];
        let c = weights[start + 2u * OCTETS];
        let d = weights[start + 3u * OCTETS];
        let w_low = transpose(widen_columns(a.xy, b.xy, c.xy, d.xy));
        let w_high = transpose(widen_columns(a.zw, b.zw, c.zw, d.zw));
        for (var row = 0u; row < ROWS; row++) {
            var low = x[((first_row + row) * OCTETS + octet) * 2u];
            var high = x[((first_row + row) * OCTETS + octet) * 2u + 1u];
            if NORMED {
                sums[row].squares += dot(low, low) + dot(high, high);
                low *= gain[octet * 2u];
                high *= gain[octet * 2u + 1u];
            }
            sums[row].outputs = add_column(add_column(sums[row].outputs, w_low, low), w_high, high);
        }
    }

    // Each row's lanes are added up in two rounds: to 8 sums, then to one.
    for (var row = 0u; row < ROWS; row++) {
        store(row * LANES + lane, sums[row]);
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
