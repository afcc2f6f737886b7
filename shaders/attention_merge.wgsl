// Joins the KV splits of one head of one row, and normalizes its softmax. A team of lanes takes every TEAMS-th split.
//
//   partial, softmax  as include/attention.wgsl leaves them
//   result            [rows, HEADS, HEAD_SIZE] f32
//   grid              (HEADS, rows)

// include plan

const HEADS: u32 = 1u;
const HEAD_SIZE: u32 = 64u;
const QUADS = HEAD_SIZE / 4u;
const TEAMS = 128u / QUADS;

@group(0) @binding(1) var<storage, read> partial: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read> softmax: array<vec2<f32>>;
@group(0) @binding(3) var<storage, read_write> result: array<vec4<f32>>;

// This is a softmax over some keys, for 4 dimensions: the weighted values, the highest score, and the summed weights.
struct Split { sums: vec4<f32>, peak: f32, total: f32 }

var<workgroup> by_lane: array<Split, TEAMS * QUADS>;

fn join(a: Split, b: Split) -> Split {
    let peak = max(a.peak, b.peak);
    let rescale = exp2(vec2(a.peak, b.peak) - peak);
    return Split(a.sums * rescale.x + b.sums * rescale.y, peak, a.total * rescale.x + b.total * rescale.y);
}

@compute @workgroup_size(TEAMS * QUADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let row = row_at(group.y);
    var joined = Split(vec4(0.0), -1e30, 0.0);
    for (var split = lane / QUADS; split < row.kv_splits; split += TEAMS) {
        let index = (row.first_split + split) * HEADS + group.x;
        joined = join(joined, Split(partial[index * QUADS + lane % QUADS], softmax[index].x, softmax[index].y));
    }
    by_lane[lane] = joined;
    workgroupBarrier();

    if lane < QUADS {
        for (var team = 1u; team < min(TEAMS, row.kv_splits); team++) {
            joined = join(joined, by_lane[team * QUADS + lane]);
        }
        result[(group.y * HEADS + group.x) * QUADS + lane] = joined.sums / joined.total;
    }
}
