// Both functions return sums + a * b. They spell it as chains of fused multiply-adds, since the operators cost a
// quarter more instructions.

fn add_column(sums: vec4<f32>, a: mat4x4<f32>, b: vec4<f32>) -> vec4<f32> {
    return fma(a[3], b.wwww, fma(a[2], b.zzzz, fma(a[1], b.yyyy, fma(a[0], b.xxxx, sums))));
}

fn add_product(sums: mat4x4<f32>, a: mat4x4<f32>, b: mat4x4<f32>) -> mat4x4<f32> {
    return mat4x4(
        add_column(sums[0], a, b[0]),
        add_column(sums[1], a, b[1]),
        add_column(sums[2], a, b[2]),
        add_column(sums[3], a, b[3]),
    );
}
