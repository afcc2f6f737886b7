// The layout of the paged KV store. A layer has one or more shards. Each is a pair of float16 buffers, which hold
// KV_HEADS of the layer's ALL_KV_HEADS, from FIRST_KV_HEAD on:
//
//   keys    [pages, KV_HEADS, HEAD_SIZE / 8, PAGE_SIZE, 8]
//   values  [pages, KV_HEADS, HEAD_SIZE, PAGE_SIZE]
//
// So 16 bytes hold 8 dimensions of one key, or one dimension of 8 values: in both, what attention sums over.

const PAGE_SIZE = 16u;
const HEAD_SIZE: u32 = 64u;
const KV_HEADS: u32 = 1u;
const FIRST_KV_HEAD: u32 = 0u;
const ALL_KV_HEADS: u32 = 1u;
const GROUP: u32 = 1u;  // This many query heads share a KV head.
const HEADS = ALL_KV_HEADS * GROUP;

// Returns where one head of one page starts in either buffer, in units of 16 bytes.
fn head_start(page: u32, kv_head: u32) -> u32 {
    return (page * KV_HEADS + kv_head) * (HEAD_SIZE * PAGE_SIZE / 8u);
}
