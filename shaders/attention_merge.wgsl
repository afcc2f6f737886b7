// Joins the parts of each head's attention, and normalizes its softmax. Teams of lanes take every TEAMS-th part.
//
//   partial, softmax  as include/attention.wgsl leaves them
//   attended          [rows, HEADS, HEAD_SIZE] f32
//   grid              (HEADS, rows)

// include plan

const HEADS: u32 = 1u;
const HEAD_SIZE: u32 = 64u;
const QUADS = HEAD_SIZE / 4u;
const TEAMS = 128u / QUADS;

@group(0) @binding(1) var<storage, read> partial: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read> softmax: array<vec2<f32>>;
@group(0) @binding(3) var<storage, read_write> attended: array<vec4<f32>>;

struct Part { sums: vec4<f32>, peak: f32, total: f32 }

var<workgroup> by_lane: array<Part, TEAMS * QUADS>;

fn join(a: Part, b: Part) -> Part {
    let peak = max(a.peak, b.peak);
    let fade = exp2(vec2(a.peak, b.peak) - peak);
    return Part(a.sums * fade.x + b.sums * fade.y, peak, a.total * fade.x + b.total * fade.y);
}

@compute @workgroup_size(TEAMS * QUADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let row = row_at(group.y);
    var joined = Part(vec4(0.0), -1e30, 0.0);
    for (var part = lane / QUADS; part < row.parts; part += TEAMS) {
        let at = (row.first_part + part) * HEADS + group.x;
        joined = join(joined, Part(partial[at * QUADS + lane % QUADS], softmax[at].x, softmax[at].y));
    }
    by_lane[lane] = joined;
    workgroupBarrier();

    if lane < QUADS {
        for (var team = 1u; team < min(TEAMS, row.parts); team++) {
            joined = join(joined, by_lane[team * QUADS + lane]);
        }
        attended[(group.y * HEADS + group.x) * QUADS + lane] = joined.sums / joined.total;
    }
}
