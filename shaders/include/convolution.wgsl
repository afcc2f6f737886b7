// A causal convolution over each channel, for which a sequence's last TAPS - 1 inputs stay in its rolling buffer.
// The kernel defines `signal(row, quad)`, which gives 4 channels of a row's input.
//
// A chunk's first TAPS - 1 rows read the rolling buffer, which must not advance before they have. So the lanes of the
// first row compute all of those, and then advance it.
//
//   states  [states, STATE_QUADS * 4] f32. Each begins with a rolling buffer, [TAPS - 1, WIDTH], oldest input first.
//   taps    [TAPS, WIDTH] f32, the oldest token's weights first

const WIDTH: u32 = 64u;
const TAPS: u32 = 3u;
const STATE_QUADS: u32 = 32u;
const QUADS = WIDTH / 4u;

@group(0) @binding(1) var<storage, read_write> states: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read> taps: array<vec4<f32>>;

// Returns how many rows the lanes of this row compute, from it on.
fn rows_to_convolve(place: ChunkPlace) -> u32 {
    if place.rows_before == 0u {
        return min(TAPS - 1u, place.rows_after + 1u);
    }
    return u32(place.rows_before >= TAPS - 1u);
}

// Returns where 4 channels of one entry of a rolling buffer are in `states`.
fn entry_index(state_index: u32, entry: u32, quad: u32) -> u32 {
    return state_index * STATE_QUADS + entry * QUADS + quad;
}

// Returns the input of the token `back` places before a row's, from this step or from the rolling buffer.
fn earlier_signal(row: u32, place: ChunkPlace, back: u32, quad: u32) -> vec4<f32> {
    if back > place.rows_before {
        return states[entry_index(place.state_index, TAPS - 1u + place.rows_before - back, quad)];
    }
    return signal(row - back, quad);
}

fn convolve(row: u32, quad: u32) -> vec4<f32> {
    let place = chunk_place_at(row);
    var sum = vec4<f32>();
    for (var tap = 0u; tap < TAPS; tap++) {  // unrolled
        sum += taps[tap * QUADS + quad] * earlier_signal(row, place, TAPS - 1u - tap, quad);
    }
    return sum;
}

// Advances a rolling buffer to the end of the chunk that begins with this row.
fn roll_buffer(first_row: u32, quad: u32) {
    let last_row = first_row + chunk_place_at(first_row).rows_after;
    let place = chunk_place_at(last_row);
    // The oldest entry goes first, so that each is read before it is overwritten.
    for (var entry = 0u; entry < TAPS - 1u; entry++) {
        states[entry_index(place.state_index, entry, quad)] = earlier_signal(last_row, place, TAPS - 2u - entry, quad);
    }
}
