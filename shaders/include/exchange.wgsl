// Swaps values between pairs of lanes: by a subgroup shuffle where the adapter has wide enough ones, and otherwise
// through workgroup memory. The kernel defines LANES, and sets `can_shuffle` and `lane` first.

var<private> can_shuffle = false;
var<private> lane: u32;
var<workgroup> offered: array<vec4<f32>, LANES>;

// Offers a value, and returns that of the lane whose number differs in these bits. Every lane must make the call.
fn exchange(value: vec4<f32>, bits: u32) -> vec4<f32> {
    if can_shuffle { return subgroupShuffleXor(value, bits); }  // with subgroups
    workgroupBarrier();
    offered[lane] = value;
    workgroupBarrier();
    return offered[lane ^ bits];
}
