// Chooses a token from each row of logits, as frontend/sampling.py does: bias, temperature, top-k, top-p
// and min-p. Nothing is sorted: each limit is a floor on the weights, found by narrowing down its bits.
//
//   logits  [picks, WIDTH] f32; overwritten
//   tokens  [picks]; NO_TOKEN where a logit is not finite
//   grid    (picks)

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
var<private> row: u32;  // where it starts
var<private> quads: u32;

fn combine(a: vec4<f32>, b: vec4<f32>, is_sum: bool) -> vec4<f32> {
    return select(max(a, b), a + b, is_sum);
}

// The sum, or the maximum, of every lane's value.
fn across_lanes(own: vec4<f32>, is_sum: bool) -> vec4<f32> {
    by_lane[lane] = own;
    workgroupBarrier();
    if lane < 16u {
        var team = own;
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

fn kept(weights: vec4<f32>, floor: f32) -> vec4<f32> {
    return select(vec4(0.0), weights, weights >= vec4(floor));
}

// For each of four floors: the number of weights that reach it, or their sum.
fn reaching(floors: vec4<f32>, counts: bool) -> vec4<f32> {
    var own = vec4<f32>();
    for (var i = lane; i < quads; i += LANES) {
        let weights = logits[row + i];
        for (var c = 0u; c < 4u; c++) {
            own += select(vec4(0.0), vec4(select(weights[c], 1.0, counts)), vec4(weights[c]) >= floors);
        }
    }
    return across_lanes(own, true);
}

// The highest floor that so much still reaches. Floats from 0 to 1 are in the order of their bits, fewer than 5^13.
fn highest_floor(wanted: f32, counts: bool) -> f32 {
    var bits = 0u;
    for (var step = 244140625u; step > 0u; step /= 5u) {
        let floors = bitcast<vec4<f32>>(bits + (COLUMNS + 1u) * step);
        bits += step * dot(vec4<u32>(reaching(floors, counts) >= vec4(wanted)), vec4(1u));
    }
    return bitcast<f32>(min(bits, bitcast<u32>(1.0f)));
}

// The token at this fraction of the way through the kept weights. Each lane sums a stretch of them.
fn draw(floor: f32, fraction: f32) -> u32 {
    let stretch = (quads + LANES - 1u) / LANES;
    var own = vec4<f32>();
    for (var i = lane * stretch; i < min((lane + 1u) * stretch, quads); i++) {
        own += kept(logits[row + i], floor);
    }
    var left = dot(across_lanes(own, true), vec4(fraction));
    // Rounding may leave a little over at either level. The last that has any weight then stands.
    var start = 0u;
    var within = 0.0;
    for (var i = 0u; i < LANES && left >= 0.0; i++) {
        let weight = dot(by_lane[i], vec4(1.0));
        if weight > 0.0 {
            start = i * stretch;
            within = left;
            left -= weight;
        }
    }
    var token = 0u;
    for (var i = start * 4u; i < min(start + stretch, quads) * 4u && within >= 0.0; i++) {
        let weight = kept(logits[row + i / 4u], floor)[i % 4u];
        token = select(token, i, weight > 0.0);
        within -= weight;
    }
    return token;
}

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) index: u32) {
    let counts = four_words(plan.draws + group.x * 8u);  // tokens, top-k, biases, and where their tokens and values are
    let numbers = bitcast<vec4<f32>>(four_words(plan.draws + group.x * 8u + 4u));  // temperature, top-p, min-p, uniform
    lane = index;
    row = group.x * (WIDTH / 4u);
    quads = (counts.x + 3u) / 4u;

    // A write to one component may store the whole vector, so each vector has one lane that writes it.
    for (var i = 0u; i < counts.z; i++) {
        let token = plan.words[counts.w + i];
        if token / 4u % LANES == lane {
            logits[row + token / 4u][token % 4u] += bitcast<f32>(plan.words[counts.w + counts.z + i]);
        }
    }

    var highest = vec4(LOWEST);
    var places = vec4<u32>();
    var is_broken = false;
    for (var i = lane; i < quads; i += LANES) {
        let scores = select(vec4(LOWEST), logits[row + i], i * 4u + COLUMNS < vec4(counts.x));
        is_broken |= any((bitcast<vec4<u32>>(scores) & vec4(0x7F800000u)) == vec4(0x7F800000u));
        places = select(places, i * 4u + COLUMNS, scores > highest);
        highest = max(highest, scores);
    }
    let found = across_lanes(vec4(max(highest.xy, highest.zw), f32(is_broken), 0.0), false);
    let peak = max(found.x, found.y);

    var token: u32;
    if numbers.x == 0.0 {
        let first = across_lanes(select(vec4(LOWEST), -vec4<f32>(places), highest == vec4(peak)), false);
        token = u32(-max(max(first.x, first.y), max(first.z, first.w)));
    } else {
        for (var i = lane; i < quads; i += LANES) {
            let weights = exp((logits[row + i] - peak) / numbers.x);
            logits[row + i] = select(vec4(0.0), weights, i * 4u + COLUMNS < vec4(counts.x));
        }
        storageBarrier();
        var floor = 0.0;
        if counts.y > 0u {
            floor = highest_floor(f32(counts.y), true);
        }
        if numbers.y < 1.0 {
            floor = max(floor, highest_floor(numbers.y * reaching(vec4(floor), false).x, false));
        }
        token = draw(max(floor, numbers.z), numbers.w);
    }
    if lane == 0u {
        tokens[group.x] = select(token, NO_TOKEN, found.z > 0.0);
    }
}
