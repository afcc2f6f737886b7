// A convolution layer's result. It leaves the rolling buffers to roll_buffers, since other rows still read them.
//
//   taps    [TAPS + 1, WIDTH] f32: for the oldest token first, and then the bias
//   result  [rows, WIDTH] f32; include/convolution.wgsl has the other bindings

// include plan, convolution

@group(0) @binding(4) var<storage, read> taps: array<vec4<f32>>;
@group(0) @binding(5) var<storage, read_write> result: array<vec4<f32>>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= QUADS {
        return;
    }
    let place = place_of(id.y);
    var sum = taps[TAPS * QUADS + id.x];
    for (var tap = 0u; tap < TAPS; tap++) {
        sum += taps[tap * QUADS + id.x] * signal(id.y, place, TAPS - 1u - tap, id.x);
    }
    result[id.y * QUADS + id.x] = sum * inputs[(id.y * 3u + 1u) * QUADS + id.x];
}
