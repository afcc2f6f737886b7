// What short_conv and roll_buffers share. They compute a gated, causal convolution over each channel, for which a
// sequence's last TAPS - 1 inputs stay in its rolling buffer.
//
//   inputs   [rows, 3, WIDTH] f32: the gate before the convolution, the gate after it, and the signal
//   buffers  [sequences, LAYERS, TAPS - 1, WIDTH] f32, with the oldest input first
//   layer    this layer's index among the convolutions
//   grid     (WIDTH / 256, rows)

const WIDTH: u32 = 64u;
const TAPS: u32 = 3u;
const LAYERS: u32 = 1u;
const QUADS = WIDTH / 4u;

@group(0) @binding(1) var<storage, read> inputs: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read_write> buffers: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read> layer: u32;

// Says whose rolling buffer a row uses, and how many of that sequence's rows in this step come before and after it.
struct ConvRow { state_index: u32, rows_before: u32, rows_after: u32 }

fn conv_row_at(row: u32) -> ConvRow {
    let start = plan.conv_rows + row * 3u;
    return ConvRow(plan.words[start], plan.words[start + 1u], plan.words[start + 2u]);
}

// Returns where 4 channels of one entry of a row's rolling buffer are in `buffers`.
fn buffer_index(conv_row: ConvRow, entry: u32, quad: u32) -> u32 {
    return ((conv_row.state_index * LAYERS + layer) * (TAPS - 1u) + entry) * QUADS + quad;
}

// Returns the gated signal of the token `back` places before a row's, from this step or from the rolling buffer.
fn gated_signal(row: u32, conv_row: ConvRow, back: u32, quad: u32) -> vec4<f32> {
    if back > conv_row.rows_before {
        return buffers[buffer_index(conv_row, TAPS - 1u + conv_row.rows_before - back, quad)];
    }
    let gate = (row - back) * 3u * QUADS + quad;
    return inputs[gate] * inputs[gate + 2u * QUADS];
}
