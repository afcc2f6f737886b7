// Looks up each row's token in one slab of the embedding table.
//
//   table   [TOKENS, WIDTH] 16-bit, from FIRST_TOKEN on
//   result  [rows, WIDTH] f32
//   grid    (rows)

// include plan, half

const WIDTH: u32 = 64u;
const TOKENS: u32 = 64u;
const FIRST_TOKEN: u32 = 0u;

@group(0) @binding(1) var<storage, read> table: array<vec2<u32>>;
@group(0) @binding(2) var<storage, read_write> result: array<vec4<f32>>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    // For a token of an earlier slab the subtraction wraps around, so that token is out of range too.
    let token = row_at(group.x).token - FIRST_TOKEN;
    if token >= TOKENS {
        return;
    }
    for (var quad = lane; quad < WIDTH / 4u; quad += 256u) {
        result[group.x * (WIDTH / 4u) + quad] = widen(table[token * (WIDTH / 4u) + quad]);
    }
}
