// Sums the squares of a head whose dimensions are spread over neighbouring lanes, as a norm of each head needs.
// The kernel defines LANES, and HEAD_LANES, which divides it.

var<workgroup> lane_squares: array<f32, LANES>;

// Takes the lane's share of the sum, and returns its head's whole sum. Every lane must make the call, and there must be
// a barrier between two calls.
fn head_squares(lane: u32, squares: f32) -> f32 {
    lane_squares[lane] = squares;
    workgroupBarrier();
    var sum = 0.0;
    for (var i = 0u; i < HEAD_LANES; i++) {
        sum += lane_squares[lane / HEAD_LANES * HEAD_LANES + i];
    }
    return sum;
}
