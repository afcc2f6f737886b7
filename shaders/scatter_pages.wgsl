// Copies rows into pages of one shard of the store. A lane fills 16 bytes of the keys, and as many of the values.
// include/rows.wgsl has the bindings and the grid.

// include pages, rows

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let offset = id.x % (OCTETS * PAGE_SIZE);
    let kv_head = id.x / (OCTETS * PAGE_SIZE);
    if kv_head >= KV_HEADS {
        return;
    }
    let index = head_start(pages[id.y], kv_head) + offset;
    keys[index] = rows[row_start(id.y, offset % PAGE_SIZE, 0u, kv_head) + offset / PAGE_SIZE];

    let dimension = offset / 2u;
    var value: vec4<u32>;
    for (var i = 0u; i < 4u; i++) {
        let token = offset % 2u * 8u + i * 2u;
        let first = rows[row_start(id.y, token, 1u, kv_head) + dimension / 8u];
        let second = rows[row_start(id.y, token + 1u, 1u, kv_head) + dimension / 8u];
        value[i] = pair(first, second, dimension % 8u);
    }
    values[index] = value;
}
