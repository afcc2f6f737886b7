// Computes a convolution layer's result. It leaves the rolling buffers to roll_buffers, since other rows still read
// them. include/convolution.wgsl has the other bindings and the grid.
//
//   taps    [TAPS + 1, WIDTH] f32: the oldest token's weights first, and the bias last
//   result  [rows, WIDTH] f32

// include plan, convolution

@group(0) @binding(4) var<storage, read> taps: array<vec4<f32>>;
@group(0) @binding(5) var<storage, read_write> result: array<vec4<f32>>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let quad = id.x;
    let row = id.y;
    if quad >= QUADS {
        return;
    }
    let conv_row = conv_row_at(row);
    var sum = taps[TAPS * QUADS + quad];
    for (var tap = 0u; tap < TAPS; tap++) {
        sum += taps[tap * QUADS + quad] * gated_signal(row, conv_row, TAPS - 1u - tap, quad);
    }
    result[row * QUADS + quad] = sum * inputs[(row * 3u + 1u) * QUADS + quad];
}
