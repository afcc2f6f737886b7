// Pages as they leave and enter the store, the same on every device.
//
//   pages  [batch]
//   rows   [batch, PAGE_SIZE, LAYERS, 2, ALL_KV_HEADS, HEAD_SIZE] float16: key, value
//   grid   (KV_HEADS * HEAD_SIZE * PAGE_SIZE / 8 / 64, batch)

const LAYERS: u32 = 1u;
const OCTETS = HEAD_SIZE / 8u;

@group(0) @binding(0) var<storage, read> pages: array<u32>;
@group(0) @binding(1) var<storage, read_write> keys: array<vec4<u32>>;
@group(0) @binding(2) var<storage, read_write> values: array<vec4<u32>>;
@group(0) @binding(3) var<storage, read_write> rows: array<vec4<u32>>;
@group(0) @binding(4) var<storage, read> layer: u32;

// Where one token's key (0) or value (1) of one head starts in `rows`.
fn row_start(page: u32, token: u32, which: u32, kv_head: u32) -> u32 {
    return ((((page * PAGE_SIZE + token) * LAYERS + layer) * 2u + which) * ALL_KV_HEADS + FIRST_KV_HEAD + kv_head) * OCTETS;
}

// Values are transposed on the way. This packs element `index` of each of two groups of 8 into a word.
fn pair(first: vec4<u32>, second: vec4<u32>, index: u32) -> u32 {
    let halves = (vec2(first[index / 2u], second[index / 2u]) >> vec2(index % 2u * 16u)) & vec2(0xFFFFu);
    return halves.x | (halves.y << 16u);
}
