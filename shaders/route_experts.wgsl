// Chooses each row's experts, and weighs them by a softmax of its router logits. Each workgroup takes one row.
//
// An expert's rank is the number of experts that beat it. They are compared as integers, so whatever the logits hold,
// NaN included, every rank goes to exactly one expert. The kernels that follow have no bounds checks, and rely on that.
//
//   logits   [rows, EXPERTS] f32, with rows padded to whole quads
//   choices  as include/experts.wgsl describes them
//   grid     (rows)

// include experts

const EXPERTS: u32 = 8u;
const TOP_K: u32 = 2u;  // at most EXPERTS
const RENORMALIZES: bool = false;  // If set, the softmax is over the chosen experts alone.
const LANES = 256u;
const STRIDE = (EXPERTS + 3u) / 4u * 4u;

@group(0) @binding(0) var<storage, read> logits: array<u32>;  // the floats' bits
@group(0) @binding(1) var<storage, read_write> choices: Choices;

var<workgroup> keys: array<i32, EXPERTS>;
var<workgroup> ranked_logits: array<f32, EXPERTS>;
var<workgroup> chosen: array<u32, TOP_K>;

// Returns an integer that sorts as the float with these bits does. Both zeros get the same one.
fn sort_key(bits: u32) -> i32 {
    let magnitude = i32(bits & 0x7FFFFFFFu);
    return select(magnitude, -magnitude, bits >= 0x80000000u);
}

@compute @workgroup_size(LANES)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(num_workgroups) grid: vec3<u32>,
    @builtin(local_invocation_index) lane: u32,
) {
    let row = group.x;
    if row == 0u && lane == 0u {
        choices.count = grid.x * TOP_K;
    }
    for (var expert = lane; expert < EXPERTS; expert += LANES) {
        keys[expert] = sort_key(logits[row * STRIDE + expert]);
    }
    workgroupBarrier();

    for (var expert = lane; expert < EXPERTS; expert += LANES) {
        let key = keys[expert];
        var rank = 0u;
        for (var other = 0u; other < EXPERTS; other++) {
            // Of equal logits, the first wins.
            rank += u32(keys[other] > key - i32(other < expert));
        }
        ranked_logits[rank] = bitcast<f32>(logits[row * STRIDE + expert]);
        if rank < TOP_K {
            chosen[rank] = expert;
        }
    }
    workgroupBarrier();

    for (var rank = lane; rank < TOP_K; rank += LANES) {
        let peak = ranked_logits[0];
        var total = 0.0;
        for (var other = 0u; other < select(EXPERTS, TOP_K, RENORMALIZES); other++) {
            total += exp(ranked_logits[other] - peak);
        }
        choices.items[row * TOP_K + rank] = Choice(chosen[rank], exp(ranked_logits[rank] - peak) / total);
    }
}
