// Converts between 16-bit and 32-bit floats. The 16-bit ones travel in pairs, as u32, so that no kernel needs the
// optional f16 feature.

// This is set if the weights, or their scales, are bfloat16. KV is always float16.
const BF16: bool = false;

fn widen(pairs: vec2<u32>) -> vec4<f32> {
    if BF16 {
        let high = pairs & vec2(0xFFFF0000u);
        return bitcast<vec4<f32>>(vec4(pairs.x << 16u, high.x, pairs.y << 16u, high.y));
    }
    return vec4(unpack2x16float(pairs.x), unpack2x16float(pairs.y));
}

fn widen_columns(a: vec2<u32>, b: vec2<u32>, c: vec2<u32>, d: vec2<u32>) -> mat4x4<f32> {
    return mat4x4(widen(a), widen(b), widen(c), widen(d));
}

// Rounds to finite float16 values. Attention weighs a page's unused slots by zero, and zero times infinity is NaN.
fn narrow(values: vec4<f32>) -> vec2<u32> {
    let finite = clamp(values, vec4(-65504.0), vec4(65504.0));
    return vec2(pack2x16float(finite.xy), pack2x16float(finite.zw));
}
