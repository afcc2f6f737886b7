// Scatters each row's new key and value to its slot, page * PAGE_SIZE + offset; slot 0xFFFFFFFF skips a row.
// On the way, queries and keys get their per-head RMS norm, if the model has one, and their rotation (RoPE).
// A lane takes 4 dimensions from each half of one head, since RoPE pairs dimension i with i + HEAD_SIZE / 2.
//
//   qkv           [rows, HEADS + 2 * ALL_KV_HEADS, HEAD_SIZE] f32
//   gains         [2, HEAD_SIZE] f32: the norm's gain for queries, and then for keys
//   queries       [rows, HEADS, HEAD_SIZE] f32, multiplied by QUERY_SCALE
//   keys, values  as include/pages.wgsl lays them out
//   grid          (KV_HEADS * (GROUP + 2) * HEAD_SIZE / 8 / 64, rows)

// include plan, half, pages

const NORMED: bool = false;
const EPSILON: f32 = 1e-6;
const QUERY_SCALE: f32 = 1.0;  // This is the scale of the scores times log2(e), so that they come out in base 2.
const SKIP = 0xFFFFFFFFu;
const QUADS = HEAD_SIZE / 4u;
const HALF = QUADS / 2u;

@group(0) @binding(1) var<storage, read> qkv: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read> gains: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read_write> queries: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read_write> keys: array<vec2<u32>>;
@group(0) @binding(5) var<storage, read_write> values: array<atomic<u32>>;

// Returns where one of a row's heads starts in `qkv`.
fn head_at(row: u32, head: u32) -> u32 {
    return (row * (HEADS + 2u * ALL_KV_HEADS) + head) * QUADS;
}

// Returns one quad from each half of a head, normed and rotated. `gain` says where its gain starts in `gains`.
fn rotated(row: u32, head: u32, quad: u32, gain: u32) -> mat2x4<f32> {
    let start = head_at(row, head);
    var low = qkv[start + quad];
    var high = qkv[start + quad + HALF];
    if NORMED {
        var squares = 0.0;
        for (var i = 0u; i < QUADS; i++) {
            squares += dot(qkv[start + i], qkv[start + i]);
        }
        let scale = inverseSqrt(squares / f32(HEAD_SIZE) + EPSILON);
        low *= scale * gains[gain + quad];
        high *= scale * gains[gain + quad + HALF];
    }
    let angles = plan.rotations + row * HEAD_SIZE + quad * 4u;
    let cosine = bitcast<vec4<f32>>(four_words(angles));
    let sine = bitcast<vec4<f32>>(four_words(angles + HEAD_SIZE / 2u));
    return mat2x4(low * cosine - high * sine, high * cosine + low * sine);
}

fn store_key(start: u32, offset: u32, quad: u32, key: vec4<f32>) {
    keys[(start + quad / 2u * PAGE_SIZE + offset) * 2u + quad % 2u] = narrow(key);
}

// Two tokens share each word of `values`, and may be stored at the same time: each changes only its own half.
fn store_value(start: u32, offset: u32, quad: u32, value: vec4<f32>) {
    let pairs = narrow(value);
    let shift = offset % 2u * 16u;
    let half_mask = 0xFFFFu << shift;
    for (var i = 0u; i < 4u; i++) {
        let word = start * 4u + ((quad * 4u + i) * PAGE_SIZE + offset) / 2u;
        let bits = pairs[i / 2u] >> (i % 2u * 16u) << shift;
        atomicAnd(&values[word], ~half_mask);
        atomicOr(&values[word], bits & half_mask);
    }
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let row = id.y;
    let quad = id.x % HALF;
    let member = id.x / HALF % (GROUP + 2u);  // This counts the group's queries, its key, and its value.
    let kv_head = id.x / HALF / (GROUP + 2u);
    if kv_head >= KV_HEADS {
        return;
    }
    if member < GROUP {
        let head = (FIRST_KV_HEAD + kv_head) * GROUP + member;
        let query = rotated(row, head, quad, 0u) * QUERY_SCALE;
        queries[(row * HEADS + head) * QUADS + quad] = query[0];
        queries[(row * HEADS + head) * QUADS + quad + HALF] = query[1];
        return;
    }

    let slot = row_at(row).slot;
    if slot == SKIP {
        return;
    }
    let start = head_start(slot / PAGE_SIZE, kv_head);
    let offset = slot % PAGE_SIZE;
    if member == GROUP {
        let key = rotated(row, HEADS + FIRST_KV_HEAD + kv_head, quad, QUADS);
        store_key(start, offset, quad, key[0]);
        store_key(start, offset, quad + HALF, key[1]);
    } else {
        let source = head_at(row, HEADS + ALL_KV_HEADS + FIRST_KV_HEAD + kv_head) + quad;
        store_value(start, offset, quad, qkv[source]);
        store_value(start, offset, quad + HALF, qkv[source + HALF]);
    }
}
