// Sorts a step's choices by their expert into tiles, with a counting sort in a single workgroup.
//
// The order of one expert's choices depends on timing. No result does, since matmul.wgsl computes a row in the same way
// wherever in a tile it is, and writes it to the place of its choice.
//
//   choices  as include/experts.wgsl describes them
//   tiles    [at least choices.count / 64 + EXPERTS] ExpertTile
//   grid     (1)

// include experts

const EXPERTS: u32 = 8u;
const LANES = 256u;

@group(0) @binding(0) var<storage, read> choices: Choices;
@group(0) @binding(1) var<storage, read_write> tiles: array<ExpertTile>;

var<workgroup> counts: array<atomic<u32>, EXPERTS>;
var<workgroup> tile_counts: array<u32, EXPERTS>;
var<workgroup> next_places: array<atomic<u32>, EXPERTS>;  // A place is a tile's index * 64 + a row of that tile.

fn tiles_before(expert: u32) -> u32 {
    var total = 0u;
    for (var earlier = 0u; earlier < expert; earlier++) {
        total += tile_counts[earlier];
    }
    return total;
}

@compute @workgroup_size(LANES)
fn main(@builtin(local_invocation_index) lane: u32) {
    // WGSL promises that workgroup memory starts as zeros, but wgpu-native does not clear it.
    for (var expert = lane; expert < EXPERTS; expert += LANES) {
        atomicStore(&counts[expert], 0u);
    }
    workgroupBarrier();

    let choice_count = choices.count;
    for (var choice = lane; choice < choice_count; choice += LANES) {
        atomicAdd(&counts[choices.items[choice].expert], 1u);
    }
    workgroupBarrier();

    for (var expert = lane; expert < EXPERTS; expert += LANES) {
        tile_counts[expert] = (atomicLoad(&counts[expert]) + 63u) / 64u;
    }
    workgroupBarrier();

    for (var expert = lane; expert < EXPERTS; expert += LANES) {
        let first_tile = tiles_before(expert);
        let count = atomicLoad(&counts[expert]);
        atomicStore(&next_places[expert], first_tile * 64u);
        for (var tile = 0u; tile < tile_counts[expert]; tile++) {
            tiles[first_tile + tile].expert = expert;
            tiles[first_tile + tile].count = min(count - tile * 64u, 64u);
        }
    }
    for (var unused = tiles_before(EXPERTS) + lane; unused < arrayLength(&tiles); unused += LANES) {
        tiles[unused].count = 0u;
    }
    workgroupBarrier();

    for (var choice = lane; choice < choice_count; choice += LANES) {
        let place = atomicAdd(&next_places[choices.items[choice].expert], 1u);
        tiles[place / 64u].choices[place % 64u] = choice;
    }
}
