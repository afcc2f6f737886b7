// What gather_pages and scatter_pages share: the rows in which pages leave and enter the store, on every device.
//
//   pages         [count]: the numbers of the pages to move
//   keys, values  as include/pages.wgsl lays them out
//   rows          [count, PAGE_SIZE, LAYERS, 2, ALL_KV_HEADS, HEAD_SIZE] float16, with each key before its value
//   layer         this layer's index among the attention layers
//   grid          (KV_HEADS * HEAD_SIZE * PAGE_SIZE / 8 / 64, count)

const LAYERS: u32 = 1u;
const OCTETS = HEAD_SIZE / 8u;  // An octet is 8 float16 values, and fills one vec4<u32>.

@group(0) @binding(0) var<storage, read> pages: array<u32>;
@group(0) @binding(1) var<storage, read_write> keys: array<vec4<u32>>;
@group(0) @binding(2) var<storage, read_write> values: array<vec4<u32>>;
@group(0) @binding(3) var<storage, read_write> rows: array<vec4<u32>>;
@group(0) @binding(4) var<storage, read> layer: u32;

// Returns where one token's key (0) or value (1) of one head starts in `rows`.
fn row_start(page: u32, token: u32, key_or_value: u32, kv_head: u32) -> u32 {
    let layer_start = ((page * PAGE_SIZE + token) * LAYERS + layer) * 2u;
    return ((layer_start + key_or_value) * ALL_KV_HEADS + FIRST_KV_HEAD + kv_head) * OCTETS;
}

// Packs element `index` of each of two octets into one word. Values are transposed this way as they move.
fn pair(first: vec4<u32>, second: vec4<u32>, index: u32) -> u32 {
    let halves = (vec2(first[index / 2u], second[index / 2u]) >> vec2(index % 2u * 16u)) & vec2(0xFFFFu);
    return halves.x | (halves.y << 16u);
}
