// Looks up each row's token in one slab of the embedding table, whose outputs are the TOKENS from FIRST_TOKEN on.
//
//   result  [rows, INPUTS] f32; include/weights.wgsl has the table's bindings
//   grid    (rows)

// include plan, half, weights

const TOKENS: u32 = 64u;
const FIRST_TOKEN: u32 = 0u;

@group(0) @binding(2) var<storage, read_write> result: array<vec4<f32>>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    // For a token of an earlier slab the subtraction wraps around, so that token is out of range too.
    let token = row_at(group.x).token - FIRST_TOKEN;
    if token >= TOKENS {
        return;
    }
    for (var input_quad = lane; input_quad < INPUTS / 4u; input_quad += 256u) {
        let by_token = transpose(unpack(fetch_block(token / 4u, input_quad), input_quad));
        result[group.x * (INPUTS / 4u) + input_quad] = by_token[token % 4u];
    }
}
