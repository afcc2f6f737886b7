// Copies rows into pages of one pair of the store's buffers. A lane fills 16 bytes of each.
// include/rows.wgsl has the bindings.

// include pages, rows

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let place = id.x % (OCTETS * PAGE_SIZE);
    let kv_head = id.x / (OCTETS * PAGE_SIZE);
    if kv_head >= KV_HEADS {
        return;
    }
    let at = head_start(pages[id.y], kv_head) + place;
    keys[at] = rows[row_start(id.y, place % PAGE_SIZE, 0u, kv_head) + place / PAGE_SIZE];

    let dimension = place / 2u;
    var value: vec4<u32>;
    for (var i = 0u; i < 4u; i++) {
        let token = place % 2u * 8u + i * 2u;
        let first = rows[row_start(id.y, token, 1u, kv_head) + dimension / 8u];
        let second = rows[row_start(id.y, token + 1u, 1u, kv_head) + dimension / 8u];
        value[i] = pair(first, second, dimension % 8u);
    }
    values[at] = value;
}
