// The end of a Gated DeltaNet layer: each value head's RMS norm, and then the output gate. A lane takes 4 dimensions.
// It needs include/head_norm.wgsl.
//
//   inputs  [rows, CONVOLVED_WIDTH + VALUE_HEADS * VALUE_SIZE] f32, in which the output gates come last
//   gain    [VALUE_SIZE] f32
//   result  [rows, VALUE_HEADS, VALUE_SIZE] f32

const CONVOLVED_WIDTH: u32 = 64u;
const VALUE_HEADS: u32 = 2u;
const VALUE_SIZE: u32 = 16u;
const EPSILON: f32 = 1e-6;
const CONVOLVED_QUADS = CONVOLVED_WIDTH / 4u;
const VALUE_QUADS = VALUE_SIZE / 4u;
const RESULT_QUADS = VALUE_HEADS * VALUE_QUADS;

@group(0) @binding(1) var<storage, read> inputs: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read> gain: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read_write> result: array<vec4<f32>>;

// Takes one quad of a row's answers, and returns that quad of its result. Every lane must make the call.
fn gated_norm(lane: u32, row: u32, quad: u32, answer: vec4<f32>) -> vec4<f32> {
    let gate = inputs[row * (CONVOLVED_QUADS + RESULT_QUADS) + CONVOLVED_QUADS + quad];
    // The cap keeps exp() finite.
    let gated_gain = gain[quad % VALUE_QUADS] * gate / (1.0 + exp(min(-gate, vec4(80.0))));
    return answer * inverseSqrt(head_squares(lane, dot(answer, answer)) / f32(VALUE_SIZE) + EPSILON) * gated_gain;
}
