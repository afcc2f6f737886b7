// A gated, causal convolution over each channel. A sequence's last TAPS - 1 inputs stay in its rolling buffer.
//
//   inputs   [rows, 3, WIDTH] f32: the gate before, the gate after, and the signal
//   buffers  [slots, LAYERS, TAPS - 1, WIDTH] f32, the oldest first
//   grid     (WIDTH / 4 / 64, rows)

const WIDTH: u32 = 64u;
const TAPS: u32 = 3u;
const LAYERS: u32 = 1u;
const QUADS = WIDTH / 4u;

@group(0) @binding(1) var<storage, read> inputs: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read_write> buffers: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read> layer: u32;

// A row's slot, and how many of its sequence's rows in this step come before and after it.
struct Place { slot: u32, before: u32, after: u32 }

fn place_of(row: u32) -> Place {
    let at = plan.places + row * 3u;
    return Place(plan.words[at], plan.words[at + 1u], plan.words[at + 2u]);
}

fn buffered(place: Place, index: u32, quad: u32) -> u32 {
    return ((place.slot * LAYERS + layer) * (TAPS - 1u) + index) * QUADS + quad;
}

// The gated signal, so many tokens before a row's.
fn signal(row: u32, place: Place, back: u32, quad: u32) -> vec4<f32> {
    if back > place.before {
        return buffers[buffered(place, TAPS - 1u + place.before - back, quad)];
    }
    let at = (row - back) * 3u * QUADS + quad;
    return inputs[at] * inputs[at + 2u * QUADS];
}
