// Swaps values between pairs of lanes: by a subgroup shuffle where the adapter has wide enough ones, and otherwise
// through workgroup memory. The kernel defines LANES, and sets `shuffles` and `lane` first.

var<private> shuffles = false;
var<private> lane: u32;
var<workgroup> offered: array<vec4<f32>, LANES>;

// The value of the lane whose number differs from this one's in these bits. Every lane must call it.
fn exchange(own: vec4<f32>, bits: u32) -> vec4<f32> {
    if shuffles { return subgroupShuffleXor(own, bits); }  // with subgroups
    workgroupBarrier();
    offered[lane] = own;
    workgroupBarrier();
    return offered[lane ^ bits];
}
