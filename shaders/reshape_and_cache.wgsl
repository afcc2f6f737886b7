// Scatters each row's new key and value to its slot, page * PAGE_SIZE + offset; slot 0xFFFFFFFF skips a row.
// On the way, heads get their RMS norm, if the model has one, and queries and keys their rotation (RoPE).
// A lane takes 4 dimensions from each half of one head, since RoPE pairs dimension i with i + HEAD_SIZE / 2.
//
//   qkv           [rows, HEADS + 2 * ALL_KV_HEADS, HEAD_SIZE] f32, or without HAS_KV [rows, HEADS, HEAD_SIZE]
//   gains         [1 to 3, HEAD_SIZE] f32: the norm's gain for queries, for keys, and for values
//   queries       [rows, HEADS, HEAD_SIZE] f32, multiplied by QUERY_SCALE
//   keys, values  as include/pages.wgsl lays them out
//   grid          (KV_HEADS * MEMBERS / WORKGROUP_HEADS, rows)

// include plan, half, pages, head_norm

const HAS_KV: bool = true;  // Without this, the rows have only queries, and nothing is stored.
const NORMED: bool = false;
const NORMS_VALUES: bool = false;
const EPSILON: f32 = 1e-6;
const QUERY_SCALE: f32 = 1.0;  // This is the scale of the scores times log2(e), so that they come out in base 2.
const SKIP = 0xFFFFFFFFu;
const QUADS = HEAD_SIZE / 4u;
const HALF = QUADS / 2u;
const MEMBERS = GROUP + 2u * u32(HAS_KV);  // These are a KV head's queries, its key and its value.
const HEAD_LANES = HALF;
const WORKGROUP_HEADS = 64u / HEAD_LANES;
const LANES = WORKGROUP_HEADS * HEAD_LANES;

// These are the kinds of head, in the order of `qkv` and of `gains`.
const QUERY = 0u;
const KEY = 1u;
const VALUE = 2u;

@group(0) @binding(1) var<storage, read> qkv: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read> gains: array<vec4<f32>>;
@group(0) @binding(3) var<storage, read_write> queries: array<vec4<f32>>;
@group(0) @binding(4) var<storage, read_write> keys: array<vec2<u32>>;
@group(0) @binding(5) var<storage, read_write> values: array<atomic<u32>>;

// Takes one quad from each half of a head, and returns them rotated to a row's position.
fn rotated(row: u32, quad: u32, low: vec4<f32>, high: vec4<f32>) -> mat2x4<f32> {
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

@compute @workgroup_size(LANES)
fn main(@builtin(global_invocation_id) id: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let row = id.y;
    let quad = id.x % HALF;
    let member = id.x / HALF % MEMBERS;
    let kind = max(member + 1u, GROUP) - GROUP;
    // Lanes past the last head repeat its work until the norm's barrier is behind them.
    let is_spare = id.x / HALF / MEMBERS >= KV_HEADS;
    let kv_head = min(id.x / HALF / MEMBERS, KV_HEADS - 1u);
    var head = (FIRST_KV_HEAD + kv_head) * GROUP + member;
    if kind != QUERY {
        head = HEADS + (kind - KEY) * ALL_KV_HEADS + FIRST_KV_HEAD + kv_head;
    }

    let source = (row * ALL_KV_HEADS * MEMBERS + head) * QUADS + quad;
    var low = qkv[source];
    var high = qkv[source + HALF];
    if NORMED {
        let squares = head_squares(lane, dot(low, low) + dot(high, high));
        if kind != VALUE || NORMS_VALUES {
            let scale = inverseSqrt(squares / f32(HEAD_SIZE) + EPSILON);
            low *= scale * gains[kind * QUADS + quad];
            high *= scale * gains[kind * QUADS + quad + HALF];
        }
    }
    if is_spare {
        return;
    }

    if kind == QUERY {
        let query = rotated(row, quad, low, high) * QUERY_SCALE;
        queries[(row * HEADS + head) * QUADS + quad] = query[0];
        queries[(row * HEADS + head) * QUADS + quad + HALF] = query[1];
        return;
    }
    if HAS_KV {
        let slot = row_at(row).slot;
        if slot == SKIP {
            return;
        }
        let start = head_start(slot / PAGE_SIZE, kv_head);
        let offset = slot % PAGE_SIZE;
        if kind == KEY {
            let key = rotated(row, quad, low, high);
            store_key(start, offset, quad, key[0]);
            store_key(start, offset, quad + HALF, key[1]);
        } else {
            store_value(start, offset, quad, low);
            store_value(start, offset, quad + HALF, high);
        }
    }
}
