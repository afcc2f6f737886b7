// The plan of one step: all that kernels need to know about its batch, uploaded in one write.
// devices/webgpu/plan.py builds it.
//
//   plan  a header of section starts, followed by words: a Row for each token, page tables, and then the sections

struct Plan {
    // Each field says where a section starts in `words`.
    rotations: u32,  // [rows, 2, HEAD_SIZE / 2] f32: RoPE's cosines and sines
    prefill_tiles: u32,  // a Tile for each tile of attention_prefill
    decode_tiles: u32,  // a Tile for each tile of attention_decode
    logit_rows: u32,  // the rows whose logits are wanted
    sampling_steps: u32,  // a SamplingStep for each logit row; see sample.wgsl
    chunk_places: u32,  // a ChunkPlace for each row, if the model has recurrent layers
    first_rows: u32,  // each chunk's first row, likewise
    words: array<u32>,
}

// One token. Its attention is computed in `kv_splits` partial results, which are kept from `first_split` on.
struct Row { token: u32, slot: u32, position: u32, first_split: u32, kv_splits: u32 }

// Says whose recurrent state a row uses, and how many rows of its chunk come before and after it.
struct ChunkPlace { state_index: u32, rows_before: u32, rows_after: u32 }

// Some queries of a segment, which is a list of rows that read one range of keys through one page table.
struct Tile {
    row_list: u32,  // where the segment's rows are listed in `words`
    rows: u32,  // the length of that list
    first_query: u32,  // A query's number is its row's place in the list * GROUP + its head's place in the group.
    page_table: u32,  // where the page table's entry for `first_key` is in `words`
    first_key: u32,  // a multiple of 128
    last_key: u32,
    earliest_position: u32,  // among the tile's queries
    first_split: u32,  // The tile fills `kv_splits` of each row's partial results, from this one on.
    kv_splits: u32,
}

@group(0) @binding(0) var<storage, read> plan: Plan;

fn four_words(start: u32) -> vec4<u32> {
    return vec4(plan.words[start], plan.words[start + 1u], plan.words[start + 2u], plan.words[start + 3u]);
}

fn row_at(index: u32) -> Row {
    let words = four_words(index * 5u);
    return Row(words.x, words.y, words.z, words.w, plan.words[index * 5u + 4u]);
}

fn chunk_place_at(row: u32) -> ChunkPlace {
    let start = plan.chunk_places + row * 3u;
    return ChunkPlace(plan.words[start], plan.words[start + 1u], plan.words[start + 2u]);
}

fn tile_at(section: u32, index: u32) -> Tile {
    let start = section + index * 9u;
    let low = four_words(start);
    let high = four_words(start + 4u);
    return Tile(low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w, plan.words[start + 8u]);
}
