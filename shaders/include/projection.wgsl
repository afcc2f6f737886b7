// How a linear layer's sums become its result: bias, then SwiGLU, a residual sum or a plain store.
// A matrix too large for one binding is cut into slabs of outputs, a dispatch each.
//
//   result  [rows, WIDTH] f32
//   bias    [OUTPUTS] f32

const WIDTH: u32 = 64u;
const OUTPUTS: u32 = 64u;  // of this slab; a multiple of 4
const FIRST_OUTPUT: u32 = 0u;
const BIASED: bool = false;
const GATED: bool = false;  // outputs alternate gate, up; the result is half as wide
const RESIDUAL: bool = false;

@group(0) @binding(0) var<storage, read_write> result: array<vec2<f32>>;
@group(0) @binding(1) var<storage, read> bias: array<vec4<f32>>;

// Takes the sums of outputs 4 * quad to 4 * quad + 3.
fn emit(row: u32, quad: u32, sums: vec4<f32>) {
    var values = sums;
    if BIASED {
        values += bias[quad];
    }
    let output = FIRST_OUTPUT + quad * 4u;
    if GATED {
        let gate = values.xz;
        result[row * (WIDTH / 2u) + output / 4u] = gate / (1.0 + exp(min(-gate, vec2(80.0)))) * values.yw;
        return;
    }
    let at = row * (WIDTH / 2u) + output / 2u;
    if RESIDUAL {
        values += vec4(result[at], result[at + 1u]);
    }
    result[at] = values.xy;
    result[at + 1u] = values.zw;
}
