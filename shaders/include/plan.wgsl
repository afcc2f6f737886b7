// What one step computes, uploaded in one write. devices/webgpu/plan.py builds it.

struct Plan {
    // Where each section starts in `words`. Rows start at 0.
    rotations: u32,
    wide_tiles: u32,
    narrow_tiles: u32,
    picks: u32,
    draws: u32,
    places: u32,
    words: array<u32>,
}

// One token. Its attention is computed in `parts` shares of the keys, kept from `first_part` on.
struct Row { token: u32, slot: u32, position: u32, first_part: u32, parts: u32 }

// Some queries, and a range of keys that they all read through one page table.
struct Tile {
    members: u32,  // where the list of its rows starts in `words`
    rows: u32,
    first_query: u32,  // queries are numbered member * GROUP + head
    table: u32,  // where the page table starts in `words`
    first_key: u32,  // a multiple of 128
    last_key: u32,
    earliest: u32,  // of its queries' positions
    part: u32,  // it fills these of each of its rows' parts
    parts: u32,
}

@group(0) @binding(0) var<storage, read> plan: Plan;

fn four_words(at: u32) -> vec4<u32> {
    return vec4(plan.words[at], plan.words[at + 1u], plan.words[at + 2u], plan.words[at + 3u]);
}

fn row_at(index: u32) -> Row {
    let words = four_words(index * 5u);
    return Row(words.x, words.y, words.z, words.w, plan.words[index * 5u + 4u]);
}

fn tile_at(section: u32, index: u32) -> Tile {
    let at = section + index * 9u;
    let a = four_words(at);
    let b = four_words(at + 4u);
    return Tile(a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w, plan.words[at + 8u]);
}
