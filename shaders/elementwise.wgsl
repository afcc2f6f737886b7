// Combines two operands element by element: left + right, left * right, or the soft cap right * tanh(left / right).
// Each lane computes 4 columns of one row.
//
//   left, result  [rows, WIDTH] f32
//   right         [rows, RIGHT_WIDTH] f32, or a single row for all of them if RIGHT_WIDTH is 0
//   grid          (WIDTH / 256, rows)

const WIDTH: u32 = 64u;  // a multiple of 4
const RIGHT_WIDTH: u32 = 64u;  // a multiple of 4
const BROADCAST: bool = false;  // If set, the first column of `right` stands for all of them.
const ADD: bool = false;
const MULTIPLY: bool = false;
const SOFT_CAP: bool = false;

@group(0) @binding(0) var<storage, read> left: array<vec4<f32>>;
@group(0) @binding(1) var<storage, read> right: array<vec4<f32>>;
@group(0) @binding(2) var<storage, read_write> result: array<vec4<f32>>;

// Some drivers compute tanh from exponentials, which overflow. A clamp would prevent that too, but could hide a NaN.
fn safe_tanh(values: vec4<f32>) -> vec4<f32> {
    return select(tanh(values), sign(values), abs(values) > vec4(10.0));
}

@compute @workgroup_size(64)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= WIDTH / 4u {
        return;
    }
    let index = id.y * (WIDTH / 4u) + id.x;
    let right_quad = right[id.y * (RIGHT_WIDTH / 4u) + select(id.x, 0u, BROADCAST)];
    let operand = select(right_quad, right_quad.xxxx, BROADCAST);
    if ADD {
        result[index] = left[index] + operand;
    }
    if MULTIPLY {
        result[index] = left[index] * operand;
    }
    if SOFT_CAP {
        result[index] = operand * safe_tanh(left[index] / operand);
    }
}
