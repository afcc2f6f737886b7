// Chooses a token from each row of logits, as frontend/sampling.py does: bias, temperature, top-k, top-p
// and min-p. Nothing is sorted: each limit is a floor on the weights, found by narrowing down its bits.
//
//   logits  [logit rows, WIDTH] f32, which are overwritten with the weights
//   tokens  [logit rows, 4] u32: in the first column the token, or NO_TOKEN where a logit is not finite
//   grid    (logit rows)

// include plan

const WIDTH: u32 = 64u;  // a multiple of 4
const LANES = 256u;
const NO_TOKEN = 0xFFFFFFFFu;
const LOWEST = -3e38f;
const COLUMNS = vec4(0u, 1u, 2u, 3u);

@group(0) @binding(1) var<storage, read_write> logits: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read_write> tokens: array<u32>;

var<workgroup> by_lane: array<vec4<f32>, LANES>;
var<workgroup> by_team: array<vec4<f32>, 16>;
var<private> lane: u32;
var<private> row_start: u32;  // where this workgroup's row starts in `logits`
var<private> quads: u32;  // in the vocabulary

// This is devices/batch.py's SamplingStep. The biased tokens are listed at `biases_start`, followed by their biases.
struct SamplingStep {
    vocabulary: u32,
    top_k: u32,
    biases: u32,
    biases_start: u32,
    temperature: f32,
    top_p: f32,
    min_p: f32,
    variate: f32,  // uniform, from 0 to below 1
}

fn sampling_step_at(index: u32) -> SamplingStep {
    let start = plan.sampling_steps + index * 8u;
    let integers = four_words(start);
    let floats = bitcast<vec4<f32>>(four_words(start + 4u));
    return SamplingStep(integers.x, integers.y, integers.z, integers.w, floats.x, floats.y, floats.z, floats.w);
}

fn combine(a: vec4<f32>, b: vec4<f32>, is_sum: bool) -> vec4<f32> {
    return select(max(a, b), a + b, is_sum);
}

// Returns the sum, or the maximum, of every lane's value. It leaves those values in `by_lane`.
fn across_lanes(value: vec4<f32>, is_sum: bool) -> vec4<f32> {
    by_lane[lane] = value;
    workgroupBarrier();
    if lane < 16u {
        var team = value;
        for (var i = 16u; i < LANES; i += 16u) {
            team = combine(team, by_lane[lane + i], is_sum);
        }
        by_team[lane] = team;
    }
    workgroupBarrier();
    var all = by_team[0];
    for (var i = 1u; i < 16u; i++) {
        all = combine(all, by_team[i], is_sum);
    }
    return all;
}

// Returns the weights, with zero in place of those below the floor.
fn kept(weights: vec4<f32>, floor: f32) -> vec4<f32> {
    return select(vec4(0.0), weights, weights >= vec4(floor));
}

// Returns, for each of four floors, the number of weights that reach it, or else their sum.
fn reaching(floors: vec4<f32>, is_count: bool) -> vec4<f32> {
    var lane_sum = vec4<f32>();
    for (var i = lane; i < quads; i += LANES) {
        let weights = logits[row_start + i];
        for (var column = 0u; column < 4u; column++) {
            let amount = select(weights[column], 1.0, is_count);
            lane_sum += select(vec4(0.0), vec4(amount), vec4(weights[column]) >= floors);
        }
    }
    return across_lanes(lane_sum, true);
}

// Returns the highest floor that the wanted number, or sum, of weights still reaches. Floats from 0 to 1 are in the
// order of their bits, and there are fewer than 5^13 of them, so each round tries 4 floors and keeps a fifth.
fn highest_floor(wanted: f32, is_count: bool) -> f32 {
    var bits = 0u;
    for (var step = 244140625u; step > 0u; step /= 5u) {
        let floors = bitcast<vec4<f32>>(bits + (COLUMNS + 1u) * step);
        bits += step * dot(vec4<u32>(reaching(floors, is_count) >= vec4(wanted)), vec4(1u));
    }
    return bitcast<f32>(min(bits, bitcast<u32>(1.0f)));
}

// Returns the token at this fraction of the way through the kept weights. Each lane sums a stretch of them.
fn draw(floor: f32, fraction: f32) -> u32 {
    let stretch = (quads + LANES - 1u) / LANES;
    var lane_sum = vec4<f32>();
    for (var i = lane * stretch; i < min((lane + 1u) * stretch, quads); i++) {
        lane_sum += kept(logits[row_start + i], floor);
    }
    var remaining = dot(across_lanes(lane_sum, true), vec4(fraction));
    // Rounding may leave a little over at either level. The last that has any weight is then taken.
    var start = 0u;
    var within = 0.0;
    for (var i = 0u; i < LANES && remaining >= 0.0; i++) {
        let weight = dot(by_lane[i], vec4(1.0));
        if weight > 0.0 {
            start = i * stretch;
            within = remaining;
            remaining -= weight;
        }
    }
    var token = 0u;
    for (var i = start * 4u; i < min(start + stretch, quads) * 4u && within >= 0.0; i++) {
        let weight = kept(logits[row_start + i / 4u], floor)[i % 4u];
        token = select(token, i, weight > 0.0);
        within -= weight;
    }
    return token;
}

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) index: u32) {
    let sampling = sampling_step_at(group.x);
    lane = index;
    row_start = group.x * (WIDTH / 4u);
    quads = (sampling.vocabulary + 3u) / 4u;

    // A write to one component may store the whole vector, so each vector has one lane that writes it.
    for (var i = 0u; i < sampling.biases; i++) {
        let token = plan.words[sampling.biases_start + i];
        if token / 4u % LANES == lane {
            let bias = bitcast<f32>(plan.words[sampling.biases_start + sampling.biases + i]);
            logits[row_start + token / 4u][token % 4u] += bias;
        }
    }

    var highest = vec4(LOWEST);
    var highest_tokens = vec4<u32>();
    var is_broken = false;
    for (var i = lane; i < quads; i += LANES) {
        let scores = select(vec4(LOWEST), logits[row_start + i], i * 4u + COLUMNS < vec4(sampling.vocabulary));
        // An exponent of all ones marks an infinity or a NaN.
        is_broken |= any((bitcast<vec4<u32>>(scores) & vec4(0x7F800000u)) == vec4(0x7F800000u));
        highest_tokens = select(highest_tokens, i * 4u + COLUMNS, scores > highest);
        highest = max(highest, scores);
    }
    let overall = across_lanes(vec4(max(highest.xy, highest.zw), f32(is_broken), 0.0), false);
    let peak = max(overall.x, overall.y);

    var token: u32;
    if sampling.temperature == 0.0 {
        // Among equal scores the lowest token wins, as on the host. Its negative is the highest.
        let first = across_lanes(select(vec4(LOWEST), -vec4<f32>(highest_tokens), highest == vec4(peak)), false);
        token = u32(-max(max(first.x, first.y), max(first.z, first.w)));
    } else {
        for (var i = lane; i < quads; i += LANES) {
            let weights = exp((logits[row_start + i] - peak) / sampling.temperature);
            logits[row_start + i] = select(vec4(0.0), weights, i * 4u + COLUMNS < vec4(sampling.vocabulary));
        }
        storageBarrier();
        var floor = 0.0;
        if sampling.top_k > 0u {
            floor = highest_floor(f32(sampling.top_k), true);
        }
        if sampling.top_p < 1.0 {
            floor = max(floor, highest_floor(sampling.top_p * reaching(vec4(floor), false).x, false));
        }
        token = draw(max(floor, sampling.min_p), sampling.variate);
    }
    if lane == 0u {
        tokens[group.x * 4u] = select(token, NO_TOKEN, overall.z > 0.0);
    }
}
