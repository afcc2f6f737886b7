// Computes a Gated DeltaNet layer's queries, keys and values: the convolution, SiLU, and the scaling of each query and
// key head to a length of 1. It advances the rolling buffers. A lane takes 4 channels of a row.
//
//   states, taps  as include/convolution.wgsl has them
//   inputs        [rows, INPUT_WIDTH] f32, of which the first WIDTH are convolved
//   convolved     [rows, WIDTH] f32: the queries, the keys and the values
//   grid          (WIDTH / 4 / LANES, rows)

// include plan, convolution, head_norm

const INPUT_WIDTH: u32 = 96u;
const KEY_HEADS: u32 = 1u;
const KEY_SIZE: u32 = 16u;
const LANES: u32 = 64u;  // They cover whole key heads.
const HEAD_LANES = KEY_SIZE / 4u;
const LENGTH_EPSILON = 1e-6;

@group(0) @binding(3) var<storage, read> inputs: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read_write> convolved: array<vec4<f32>>;

fn signal(row: u32, quad: u32) -> vec4<f32> {
    return inputs[row * (INPUT_WIDTH / 4u) + quad];
}

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    // Lanes past the last channel store nothing, but must reach the barriers.
    let is_spare = group.x * LANES + lane >= QUADS;
    let quad = min(group.x * LANES + lane, QUADS - 1u);
    let place = chunk_place_at(group.y);
    for (var row = group.y; row < group.y + rows_to_convolve(place); row++) {
        let sum = convolve(row, quad);
        // The cap keeps exp() finite.
        var channels = sum / (1.0 + exp(min(-sum, vec4(80.0))));
        let squares = head_squares(lane, dot(channels, channels));
        if quad < 2u * KEY_HEADS * HEAD_LANES {
            channels *= inverseSqrt(squares + LENGTH_EPSILON);
        }
        if !is_spare {
            convolved[row * QUADS + quad] = channels;
        }
        workgroupBarrier();
    }
    if place.rows_before == 0u && !is_spare {
        roll_buffer(group.y, quad);
    }
}
