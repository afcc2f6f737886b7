// Norms and gates the answers that delta_rule has left in `result`, if none of its workgroups had a whole head.
// include/gated_norm.wgsl has the bindings.
//
//   grid  (VALUE_HEADS, rows)

// include head_norm, gated_norm

const LANES = VALUE_QUADS;
const HEAD_LANES = VALUE_QUADS;

@compute @workgroup_size(LANES)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let index = id.y * RESULT_QUADS + id.x;
    result[index] = gated_norm(lane, id.y, id.x, result[index]);
}
