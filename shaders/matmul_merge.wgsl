// Adds up the shares of a split matmul.
//
//   shares  [splits, rows, OUTPUTS] f32
//   grid    (OUTPUTS / 256, rows)

// include projection

@group(0) @binding(2) var<storage, read> shares: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read> splits: u32;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {
    if id.x >= OUTPUTS / 4u {
        return;
    }
    var sums = vec4<f32>();
    for (var split = 0u; split < splits; split++) {
        sums += shares[(split * grid.y + id.y) * (OUTPUTS / 4u) + id.x];
    }
    emit(id.y, id.x, sums);
}
