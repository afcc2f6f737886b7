// What one step computes, uploaded in one write. devices/gpu/plan.py builds it.

struct Plan {
    // Where each section starts in `words`. Rows start at 0.
    rotations: u32,
    prefill_tiles: u32,
    decode_tiles: u32,
    picks: u32,
    words: array<u32>,
}

// One token. Its attention is computed in `parts` shares of the keys, kept from `first_part` on.
struct Row { token: u32, slot: u32, first_part: u32, parts: u32 }

// A workgroup's queries, out of one sequence's `rows` consecutive rows, of which the first is at `position`.
// `table` is where the sequence's page table starts in `words`.
struct Tile { first_row: u32, rows: u32, position: u32, table: u32, first_query: u32 }

@group(0) @binding(0) var<storage, read> plan: Plan;

fn four_words(at: u32) -> vec4<u32> {
    return vec4(plan.words[at], plan.words[at + 1u], plan.words[at + 2u], plan.words[at + 3u]);
}

fn row_at(index: u32) -> Row {
    let words = four_words(index * 4u);
    return Row(words.x, words.y, words.z, words.w);
}

fn tile_at(section: u32, index: u32) -> Tile {
    let at = section + index * 5u;
    let words = four_words(at);
    return Tile(words.x, words.y, words.z, words.w, plan.words[at + 4u]);
}
