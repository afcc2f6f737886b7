// Moves each sequence's rolling buffer on to its last row. include/convolution.wgsl has the bindings.

// include plan, convolution

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let place = place_of(id.y);
    if id.x >= QUADS || place.after > 0u {
        return;
    }
    // The oldest first, so that each entry is read before it is overwritten.
    for (var index = 0u; index < TAPS - 1u; index++) {
        buffers[buffered(place, index, id.x)] = signal(id.y, place, TAPS - 2u - index, id.x);
    }
}
