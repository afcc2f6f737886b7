// Copies pages out of one shard of the store, as rows. A lane takes 8 dimensions of one token.
// include/rows.wgsl has the bindings and the grid.

// include pages, rows

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let octet = id.x % OCTETS;
    let token = id.x / OCTETS % PAGE_SIZE;
    let kv_head = id.x / OCTETS / PAGE_SIZE;
    if kv_head >= KV_HEADS {
        return;
    }
    let start = head_start(pages[id.y], kv_head);
    rows[row_start(id.y, token, 0u, kv_head) + octet] = keys[start + octet * PAGE_SIZE + token];

    var value: vec4<u32>;
    for (var i = 0u; i < 4u; i++) {
        let source = start + (octet * 8u + i * 2u) * 2u + token / 8u;
        value[i] = pair(values[source], values[source + 2u], token % 8u);
    }
    rows[row_start(id.y, token, 1u, kv_head) + octet] = value;
}
