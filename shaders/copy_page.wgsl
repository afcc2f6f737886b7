// Copies one page to another within one shard of the store, for copy-on-write. Each lane moves 16 bytes of each buffer.
//
//   pages         the numbers of the source and of its copy
//   keys, values  as include/pages.wgsl lays them out
//   grid          (KV_HEADS * HEAD_SIZE * PAGE_SIZE / 8 / 64)

// include pages

@group(0) @binding(0) var<storage, read> pages: vec2<u32>;
@group(0) @binding(1) var<storage, read_write> keys: array<vec4<u32>>;
@group(0) @binding(2) var<storage, read_write> values: array<vec4<u32>>;

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < head_start(1u, 0u) {
        let source = head_start(pages.x, 0u) + id.x;
        let copy = head_start(pages.y, 0u) + id.x;
        keys[copy] = keys[source];
        values[copy] = values[source];
    }
}
