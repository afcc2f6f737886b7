// Adds up the partial sums of a split-K matmul, and writes the result as include/projection.wgsl says.
//
//   partial_sums  [splits, rows, OUTPUTS] f32
//   splits        how many ways matmul split its inputs
//   grid          (OUTPUTS / 256, rows)

// include projection

@group(0) @binding(3) var<storage, read> partial_sums: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read> splits: u32;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(num_workgroups) grid: vec3<u32>) {
    if id.x >= OUTPUTS / 4u {
        return;
    }
    var sums = vec4<f32>();
    for (var split = 0u; split < splits; split++) {
        sums += partial_sums[(split * grid.y + id.y) * (OUTPUTS / 4u) + id.x];
    }
    emit(id.y, id.x, sums);
}
