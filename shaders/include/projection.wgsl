// The epilogue of a linear layer, which turns its sums into its result. It applies the bias, the activation, the
// gate and the residual in that order, each only if the layer has one.
// A matrix too large for one buffer is cut into slabs of outputs, with a dispatch for each.
//
//   result    [rows, WIDTH] f32
//   bias      [OUTPUTS] f32
//   residual  [rows, WIDTH] f32

const WIDTH: u32 = 64u;  // a multiple of 4
const OUTPUTS: u32 = 64u;  // of this slab; a multiple of 4
const FIRST_OUTPUT: u32 = 0u;
const BIASED: bool = false;
const SILU: bool = false;
const GELU_TANH: bool = false;
const SIGMOID: bool = false;
const GATED: bool = false;  // If set, outputs alternate between gate and up, and the result is half as wide.
const RESIDUAL: bool = false;

@group(0) @binding(0) var<storage, read_write> result: array<vec2<f32>>;
@group(0) @binding(1) var<storage, read> bias: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read> residual: array<vec2<f32>>;

// Returns factors * sigmoid(values). The cap keeps exp() finite.
fn times_sigmoid(factors: vec2<f32>, values: vec2<f32>) -> vec2<f32> {
    return factors / (1.0 + exp(min(-values, vec2(80.0))));
}

fn activate(values: vec2<f32>) -> vec2<f32> {
    var activated = values;
    if SILU {
        activated = times_sigmoid(values, values);
    }
    if GELU_TANH {
        // (1 + tanh(z)) / 2 is sigmoid(2 * z), and tanh overflows on some drivers. The constant is 2 * sqrt(2 / pi).
        activated = times_sigmoid(values, 1.5957691216 * (values + 0.044715 * values * values * values));
    }
    if SIGMOID {
        activated = times_sigmoid(vec2(1.0), values);
    }
    return activated;
}

// Returns two of the result's values with their residual added. `index` counts pairs.
fn with_residual(index: u32, values: vec2<f32>) -> vec2<f32> {
    var sums = values;
    if RESIDUAL {
        sums += residual[index];
    }
    return sums;
}

// Takes one row's sums for the slab's outputs 4 * quad to 4 * quad + 3, and writes their part of the result.
fn emit(row: u32, quad: u32, sums: vec4<f32>) {
    var values = sums;
    if BIASED {
        values += bias[quad];
    }
    let output = FIRST_OUTPUT + quad * 4u;
    let row_start = row * (WIDTH / 2u);
    if GATED {
        let index = row_start + output / 4u;
        result[index] = with_residual(index, activate(values.xz) * values.yw);
        return;
    }
    // Both reads of the residual come before either write, so that they are in flight together.
    let index = row_start + output / 2u;
    let low = with_residual(index, activate(values.xy));
    let high = with_residual(index + 1u, activate(values.zw));
    result[index] = low;
    result[index + 1u] = high;
}
