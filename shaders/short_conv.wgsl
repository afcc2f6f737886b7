// Computes a gated convolution layer, and advances its rolling buffers. A lane takes 4 channels of a row.
//
//   states, taps  as include/convolution.wgsl has them, but that the taps are followed by a row of biases
//   inputs        [rows, 3, WIDTH] f32: the gate before the convolution, the gate after it, and the signal
//   result        [rows, WIDTH] f32
//   grid          (WIDTH / 256, rows)

// include plan, convolution

@group(0) @binding(3) var<storage, read> inputs: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read_write> result: array<vec4<f32>>;

fn signal(row: u32, quad: u32) -> vec4<f32> {
    return inputs[row * 3u * QUADS + quad] * inputs[(row * 3u + 2u) * QUADS + quad];
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let quad = id.x;
    if quad >= QUADS {
        return;
    }
    let place = chunk_place_at(id.y);
    for (var row = id.y; row < id.y + rows_to_convolve(place); row++) {
        let sum = taps[TAPS * QUADS + quad] + convolve(row, quad);
        result[row * QUADS + quad] = sum * inputs[(row * 3u + 1u) * QUADS + quad];
    }
    if place.rows_before == 0u {
        roll_buffer(id.y, quad);
    }
}
