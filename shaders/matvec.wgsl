// Computes a linear layer for a few rows, where reading the weights is the whole cost. A workgroup computes 4 * QUADS
// outputs of ROWS rows, and its lanes share the inputs out, 8 at a time. An RMS norm can be fused in, as its scale
// factors out of the sums. If ROUTED, a workgroup computes the one row of a choice, with that expert's weights.
//
//   x        [rows, INPUTS] f32
//   gain     [INPUTS] f32, of the norm
//   choices  as include/experts.wgsl describes them; include/projection.wgsl and weights.wgsl have the other bindings
//   grid     (rows / ROWS, OUTPUTS / 4 / QUADS)

// include half, product, projection, weights, routed

const ROWS: u32 = 1u;
const QUADS: u32 = 1u;
const LANES: u32 = 64u;  // a multiple of 8
const NORMED: bool = false;
const EPSILON: f32 = 1e-5;
const TOTALS = ROWS * QUADS;  // at most LANES

@group(0) @binding(6) var<storage, read> x: array<vec4<f32>>;
@group(0) @binding(7) var<storage, read> gain: array<vec4<f32>>;
@group(0) @binding(8) var<storage, read> choices: Choices;

// These are one row's sums so far: of 4 outputs, and for the norm of its inputs' squares.
struct Sums { outputs: vec4<f32>, squares: f32 }

var<workgroup> outputs: array<vec4<f32>, TOTALS * LANES>;
var<workgroup> squares: array<f32, TOTALS * LANES>;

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
    const OCTETS = INPUTS / 8u;  // An octet is 8 inputs.
    let first_row = group.x * ROWS;
    let first_quad = group.y * QUADS;
    var expert_start = 0u;
    if ROUTED {
        let expert = choices.items[first_row].expert;
        if !is_in_slab(expert) {
            return;
        }
        expert_start = first_quad_of(expert);
    }
    var sums: array<vec4<f32>, TOTALS>;
    var row_squares: array<f32, ROWS>;

    for (var octet = lane; octet < OCTETS; octet += LANES) {
        // Every load of weights is issued before any is used, so that they are in flight together.
        var blocks: array<array<Block, 2>, QUADS>;
        for (var quad = 0u; quad < QUADS; quad++) {  // unrolled
            blocks[quad] = fetch_octet(expert_start + min(first_quad + quad, OUTPUTS / 4u - 1u), octet);
        }
        var w_low: array<mat4x4<f32>, QUADS>;
        var w_high: array<mat4x4<f32>, QUADS>;
        for (var quad = 0u; quad < QUADS; quad++) {  // unrolled
            w_low[quad] = unscaled(blocks[quad][0], 0u);
            w_high[quad] = unscaled(blocks[quad][1], 1u);
        }
        for (var row = 0u; row < ROWS; row++) {  // unrolled
            let start = ((first_row + row) / CHOICES_PER_INPUT * OCTETS + octet) * 2u;
            var low = x[start];
            var high = x[start + 1u];
            if NORMED {
                row_squares[row] += dot(low, low) + dot(high, high);
                low *= gain[octet * 2u];
                high *= gain[octet * 2u + 1u];
            }
            for (var quad = 0u; quad < QUADS; quad++) {  // unrolled
                let total = row * QUADS + quad;
                if !QUANTIZED {
                    sums[total] = add_column(add_column(sums[total], w_low[quad], low), w_high[quad], high);
                }
                if QUANTIZED {
                    let products = add_column(add_column(vec4(0.0), w_low[quad], low), w_high[quad], high);
                    sums[total] = fma(products, scales_of(blocks[quad][0]), sums[total]);
                }
            }
        }
    }

    // The lanes' shares of each total are added up in two rounds: to 8 sums, then to one.
    for (var row = 0u; row < ROWS; row++) {  // unrolled
        for (var quad = 0u; quad < QUADS; quad++) {  // unrolled
            store((row * QUADS + quad) * LANES + lane, Sums(sums[row * QUADS + quad], row_squares[row]));
        }
    }
    workgroupBarrier();
    for (var part = lane; part < TOTALS * 8u; part += LANES) {
        let first = part / 8u * LANES + part % 8u;
        store(first, add_up(first, LANES / 8u, 8u));
    }
    workgroupBarrier();
    if lane < TOTALS && first_quad + lane % QUADS < OUTPUTS / 4u {
        let total = add_up(lane * LANES, 8u, 1u);
        let scale = select(1.0, inverseSqrt(total.squares / f32(INPUTS) + EPSILON), NORMED);
        emit(first_row + lane / QUADS, first_quad + lane % QUADS, total.outputs * scale);
    }
}
