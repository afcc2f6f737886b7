// Applies the gated delta rule to each token of a chunk in turn, and gives what each query reads from the memory: its
// answer. Without tensor cores, this plain recurrence takes fewer operations than the algebra of blocks.
//
// The columns of a head's memory, one for each dimension of the values, are independent. A workgroup takes
// COLUMN_QUADS quads of them, and keeps them in registers from the chunk's first token to its last. A lane has one of
// those quads, for every PARTS-th quad of the keys' dimensions. Tokens pass through workgroup memory BLOCK at a time.
//
//   inputs, gain, result  as include/gated_norm.wgsl has them. Without WHOLE_HEAD, the result is only the answers.
//   convolved             [rows, CONVOLVED_WIDTH] f32, as delta_net_convolve leaves it
//   gates                 [rows, GATES_STRIDE] f32: `b` for each value head, and then `a`
//   decay                 [2, VALUE_HEADS] f32: each head's rate, and then its bias
//   states                [states, STATE_QUADS * 4] f32. Each ends with a memory, [VALUE_HEADS, KEY_SIZE, VALUE_SIZE].
//   grid                  (VALUE_QUADS / COLUMN_QUADS, VALUE_HEADS, chunks)

// include plan, product, head_norm, gated_norm

const KEY_HEADS: u32 = 1u;
const KEY_SIZE: u32 = 16u;
const GATES_STRIDE: u32 = 4u;
const STATE_QUADS: u32 = 176u;
const COLUMN_QUADS: u32 = 4u;
const WHOLE_HEAD: bool = true;  // This is set if COLUMN_QUADS is VALUE_QUADS.
const LANE_QUADS: u32 = 1u;  // Each lane has this many quads of the keys' dimensions.
const PARTS: u32 = 4u;  // KEY_QUADS / LANE_QUADS
const BLOCK: u32 = 1u;  // tokens
const FETCHES: u32 = 1u;  // Each lane stages this many quads of a block.
const KEY_QUADS = KEY_SIZE / 4u;
const TOKEN_QUADS = 2u * KEY_QUADS + COLUMN_QUADS;
const LANES = PARTS * COLUMN_QUADS;
const HEAD_LANES = COLUMN_QUADS;

@group(0) @binding(4) var<storage, read> convolved: array<vec4<f32>>;
@group(0) @binding(5) var<storage, read> gates: array<f32>;
@group(0) @binding(6) var<storage, read> decay: array<f32>;
@group(0) @binding(7) var<storage, read_write> states: array<vec4<f32>>;

// A token keeps this share of the memory, and writes its value with this strength.
struct Gate { kept: f32, strength: f32 }

// For each token of a block, this has the query, the key, and the workgroup's columns of the value.
var<workgroup> staged: array<vec4<f32>, FETCHES * LANES>;
var<workgroup> staged_gates: array<Gate, BLOCK>;
// These are the lanes' parts of what a key and a query read from the memory.
var<workgroup> recall_parts: array<vec4<f32>, LANES>;
var<workgroup> answer_parts: array<vec4<f32>, LANES>;

// Returns what belongs at an index of `staged`. Past a chunk's end, its last row stands in.
fn fetch(group: vec3<u32>, block_row: u32, last_row: u32, index: u32) -> vec4<f32> {
    let row = min(block_row + index / TOKEN_QUADS, last_row);
    let place = index % TOKEN_QUADS;
    let key_head = group.y / (VALUE_HEADS / KEY_HEADS);
    let in_query_or_key = (place / KEY_QUADS * KEY_HEADS + key_head) * KEY_QUADS + place % KEY_QUADS;
    let in_value = 2u * (KEY_HEADS - 1u) * KEY_QUADS + group.y * VALUE_QUADS + group.x * COLUMN_QUADS + place;
    return convolved[row * CONVOLVED_QUADS + select(in_value, in_query_or_key, place < 2u * KEY_QUADS)];
}

// Returns a row's `b` and `a` for one head.
fn fetch_gate(row: u32, head: u32) -> vec2<f32> {
    return vec2(gates[row * GATES_STRIDE + head], gates[row * GATES_STRIDE + VALUE_HEADS + head]);
}

fn softplus(x: f32) -> f32 {
    // A GPU's log() is coarse near 1, where the heads that remember longest have their decay. A series serves there.
    let small = exp(-abs(x));
    let series = small * (1.0 - small * (0.5 - small / 3.0));
    return max(x, 0.0) + select(log(1.0 + small), series, small < 0.02);
}

@compute @workgroup_size(LANES)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let head = group.y;
    let part = lane / COLUMN_QUADS;
    let column = lane % COLUMN_QUADS;
    let result_quad = head * VALUE_QUADS + group.x * COLUMN_QUADS + column;
    let first_row = plan.words[plan.first_rows + group.z];
    let chunk = chunk_place_at(first_row);
    let last_row = first_row + chunk.rows_after;
    let rate = decay[head];
    let bias = decay[VALUE_HEADS + head];

    // Each matrix has a column for each of 4 dimensions of the keys.
    var memory: array<mat4x4<f32>, LANE_QUADS>;
    let head_start = (chunk.state_index + 1u) * STATE_QUADS - (VALUE_HEADS - head) * KEY_SIZE * VALUE_QUADS;
    let lane_start = head_start + part * 4u * VALUE_QUADS + group.x * COLUMN_QUADS + column;
    for (var i = 0u; i < LANE_QUADS; i++) {  // unrolled
        for (var j = 0u; j < 4u; j++) {  // unrolled
            memory[i][j] = states[lane_start + (i * PARTS * 4u + j) * VALUE_QUADS];
        }
    }

    // A block is fetched while the one before it is computed.
    var fetched: array<vec4<f32>, FETCHES>;
    for (var i = 0u; i < FETCHES; i++) {  // unrolled
        fetched[i] = fetch(group, first_row, last_row, i * LANES + lane);
    }
    var b_and_a = fetch_gate(min(first_row + lane % BLOCK, last_row), head);

    for (var block_row = first_row; block_row <= last_row; block_row += BLOCK) {
        for (var i = 0u; i < FETCHES; i++) {  // unrolled
            staged[i * LANES + lane] = fetched[i];
        }
        if lane < BLOCK {
            let strength = 1.0 / (1.0 + exp(min(-b_and_a.x, 80.0)));
            staged_gates[lane] = Gate(exp(-rate * softplus(b_and_a.y + bias)), strength);
        }
        workgroupBarrier();
        if block_row + BLOCK <= last_row {
            for (var i = 0u; i < FETCHES; i++) {  // unrolled
                fetched[i] = fetch(group, block_row + BLOCK, last_row, i * LANES + lane);
            }
            b_and_a = fetch_gate(min(block_row + BLOCK + lane % BLOCK, last_row), head);
        }

        for (var token = 0u; token < min(BLOCK, last_row + 1u - block_row); token++) {
            let query_start = token * TOKEN_QUADS + part;
            let key_start = query_start + KEY_QUADS;
            var recall_part = vec4<f32>();
            for (var i = 0u; i < LANE_QUADS; i++) {  // unrolled
                recall_part = add_column(recall_part, memory[i], staged[key_start + i * PARTS]);
            }
            recall_parts[lane] = recall_part;
            workgroupBarrier();

            var recalled = vec4<f32>();
            for (var i = 0u; i < PARTS; i++) {  // unrolled
                recalled += recall_parts[i * COLUMN_QUADS + column];
            }
            let gate = staged_gates[token];
            let value = staged[token * TOKEN_QUADS + 2u * KEY_QUADS + column];
            let update = gate.strength * (value - gate.kept * recalled);
            var answer_part = vec4<f32>();
            for (var i = 0u; i < LANE_QUADS; i++) {  // unrolled
                let key = staged[key_start + i * PARTS];
                for (var j = 0u; j < 4u; j++) {  // unrolled
                    memory[i][j] = fma(vec4(key[j]), update, gate.kept * memory[i][j]);
                }
                answer_part = add_column(answer_part, memory[i], staged[query_start + i * PARTS]);
            }
            answer_parts[lane] = answer_part;
            // Nothing staged is read after this barrier, so the next block needs no other before it is staged.
            workgroupBarrier();

            let row = block_row + token;
            var answer = vec4<f32>();
            if part == 0u {
                for (var i = 0u; i < PARTS; i++) {  // unrolled
                    answer += answer_parts[i * COLUMN_QUADS + column];
                }
                answer *= inverseSqrt(f32(KEY_SIZE));
            }
            if WHOLE_HEAD {
                answer = gated_norm(lane, row, result_quad, answer);
            }
            if part == 0u {
                result[row * RESULT_QUADS + result_quad] = answer;
            }
        }
    }

    for (var i = 0u; i < LANE_QUADS; i++) {  // unrolled
        for (var j = 0u; j < 4u; j++) {  // unrolled
            states[lane_start + (i * PARTS * 4u + j) * VALUE_QUADS] = memory[i][j];
        }
    }
}
