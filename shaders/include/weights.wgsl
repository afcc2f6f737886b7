// Reads one slab of a matrix, whatever its format, in blocks of 4 outputs by 4 inputs. Fetching a block is apart from
// unpacking it, so that a kernel can do other work while it loads. devices/webgpu/matrices.py lays the buffers out.
//
//   weights  16-bit: [outputs, INPUTS]
//            quantized: [outputs / 4, words, 4] u32, in which a word has 8 int4 codes of one output, or 4 of 8 bits
//   scales   [outputs / 4, INPUTS / GROUP_SIZE, 4], 16-bit or f32
//   zeros    [outputs / 4, INPUTS / GROUP_SIZE, 4] u8
//
// A kernel includes half.wgsl too, whose BF16 tells the type of 16-bit weights or scales.

const INPUTS: u32 = 64u;  // a multiple of 16
const QUANTIZED: bool = false;  // If set, so is one of the next three.
const INT4: bool = false;
const INT8: bool = false;
const FP8: bool = false;
const GROUP_SIZE: u32 = 16u;
const F32_SCALES: bool = false;
const ZERO_POINTS: bool = false;

// Two buffers are declared twice, for loads of 16 and of 8 bytes. A kernel ends up using one name for each.
@group(0) @binding(3) var<storage, read> weights: array<vec4<u32>>;
@group(0) @binding(3) var<storage, read> weights_in_pairs: array<vec2<u32>>;
@group(0) @binding(4) var<storage, read> scales: array<vec4<u32>>;
@group(0) @binding(4) var<storage, read> scales_in_pairs: array<vec2<u32>>;
@group(0) @binding(5) var<storage, read> zeros: array<u32>;

// A block as it is stored. Each output has one of the `words`, and 16-bit weights need the `more_words` too.
struct Block { words: vec4<u32>, more_words: vec4<u32>, scales: vec4<u32>, zeros: u32 }

fn block_of_16_bits(a: vec2<u32>, b: vec2<u32>, c: vec2<u32>, d: vec2<u32>) -> Block {
    return Block(vec4(a.x, b.x, c.x, d.x), vec4(a.y, b.y, c.y, d.y), vec4(0u), 0u);
}

// Fetches the block of the outputs from 4 * quad on, and the inputs from 4 * input_quad on.
fn fetch_block(quad: u32, input_quad: u32) -> Block {
    var block = Block();
    if !QUANTIZED {
        const STRIDE = INPUTS / 4u;
        let start = quad * INPUTS + input_quad;
        block = block_of_16_bits(
            weights_in_pairs[start],
            weights_in_pairs[start + STRIDE],
            weights_in_pairs[start + 2u * STRIDE],
            weights_in_pairs[start + 3u * STRIDE],
        );
    }
    if QUANTIZED {
        let blocks_per_word = select(1u, 2u, INT4);
        block.words = weights[quad * (INPUTS / 4u / blocks_per_word) + input_quad / blocks_per_word];
        let group = quad * (INPUTS / GROUP_SIZE) + input_quad / (GROUP_SIZE / 4u);
        if F32_SCALES {
            block.scales = scales[group];
        }
        if !F32_SCALES {
            block.scales = vec4(scales_in_pairs[group], 0u, 0u);
        }
        if ZERO_POINTS {
            block.zeros = zeros[group];
        }
    }
    return block;
}

// Fetches the two blocks of the inputs from 8 * octet on, with loads of 16 bytes. They are always in one group.
fn fetch_octet(quad: u32, octet: u32) -> array<Block, 2> {
    const STRIDE = INPUTS / 8u;
    var blocks: array<Block, 2>;
    if !QUANTIZED {
        let start = quad * 4u * STRIDE + octet;
        let a = weights[start];
        let b = weights[start + STRIDE];
        let c = weights[start + 2u * STRIDE];
        let d = weights[start + 3u * STRIDE];
        blocks = array(block_of_16_bits(a.xy, b.xy, c.xy, d.xy), block_of_16_bits(a.zw, b.zw, c.zw, d.zw));
    }
    if QUANTIZED {
        let block = fetch_block(quad, octet * 2u);
        blocks = array(block, block);
        if !INT4 {
            blocks[1].words = weights[(quad * STRIDE + octet) * 2u + 1u];
        }
    }
    return blocks;
}

// Returns `code - zero` exactly, for the code that starts at this bit of each word. Converting an integer is slow, so
// the code stays where it is, and becomes the mantissa of a float in which that bit is worth 1.
fn centred(words: vec4<u32>, mask: u32, bit: u32, zero: vec4<f32>) -> vec4<f32> {
    let offset = f32(1u << (23u - bit));
    // The second factor is always 1, but hides the constant. NVIDIA's GPUs can do AND and OR in one instruction only if
    // no more than one operand is a literal.
    let exponent = bitcast<u32>(offset) * min(arrayLength(&weights), 1u);
    return bitcast<vec4<f32>>((words & vec4(mask << bit)) | vec4(exponent)) - (zero + offset);
}

fn zero_points(block: Block) -> vec4<f32> {
    var zero = vec4(select(128.0, 8.0, INT4));
    if ZERO_POINTS {
        zero = centred(vec4(block.zeros) >> vec4(0u, 8u, 16u, 24u), 255u, 0u, vec4(0.0));
    }
    return zero;
}

// Returns a 256th of the float8_e4m3fn values in bytes 1 and 3 of a word, which is what their bits mean in a float16.
fn odd_fp8(word: u32) -> vec2<f32> {
    return unpack2x16float((word & 0x80008000u) | ((word >> 1u) & 0x3F803F80u));
}

fn four_fp8(word: u32) -> vec4<f32> {
    return vec4(odd_fp8(word << 8u), odd_fp8(word)).xzyw;
}

// Returns a block's weights before they are scaled, with a column for each input. Only the parity of `input_quad`
// matters, which says where in their words int4 codes are.
fn unscaled(block: Block, input_quad: u32) -> mat4x4<f32> {
    let words = block.words;
    var columns: mat4x4<f32>;
    if !QUANTIZED {
        let more = block.more_words;
        columns = transpose(
            widen_columns(vec2(words.x, more.x), vec2(words.y, more.y), vec2(words.z, more.z), vec2(words.w, more.w)),
        );
    }
    if INT4 {
        let codes = words >> vec4(input_quad % 2u * 16u);
        let zero = zero_points(block);
        for (var input = 0u; input < 4u; input++) {  // unrolled
            columns[input] = centred(codes, 15u, input * 4u, zero);
        }
    }
    if INT8 {
        let zero = zero_points(block);
        for (var input = 0u; input < 4u; input++) {  // unrolled
            columns[input] = centred(words >> vec4(input / 2u * 16u), 255u, input % 2u * 8u, zero);
        }
    }
    if FP8 {
        columns = transpose(mat4x4(four_fp8(words.x), four_fp8(words.y), four_fp8(words.z), four_fp8(words.w)));
    }
    return columns;
}

// Returns what each output's `unscaled` weights must be multiplied by, if they are quantized.
fn scales_of(block: Block) -> vec4<f32> {
    return select(widen(block.scales.xy), bitcast<vec4<f32>>(block.scales), F32_SCALES) * select(1.0, 256.0, FP8);
}

// Returns a block's weights, with a column for each input.
fn unpack(block: Block, input_quad: u32) -> mat4x4<f32> {
    var columns = unscaled(block, input_quad);
    if QUANTIZED {
        let scale = scales_of(block);
        columns = mat4x4(columns[0] * scale, columns[1] * scale, columns[2] * scale, columns[3] * scale);
    }
    return columns;
}
