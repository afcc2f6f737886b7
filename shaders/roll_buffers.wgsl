// Advances each sequence's rolling buffer to its last row in this step.
// include/convolution.wgsl has the bindings and the grid.

// include plan, convolution

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let quad = id.x;
    let row = id.y;
    let conv_row = conv_row_at(row);
    if quad >= QUADS || conv_row.rows_after > 0u {
        return;
    }
    // The oldest entry goes first, so that each is read before it is overwritten.
    for (var entry = 0u; entry < TAPS - 1u; entry++) {
        buffers[buffer_index(conv_row, entry, quad)] = gated_signal(row, conv_row, TAPS - 2u - entry, quad);
    }
}
