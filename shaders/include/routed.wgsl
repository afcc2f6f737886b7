// What matvec and matmul need to compute a layer of experts. Each choice is then a row of the result, and the slab has
// OUTPUTS outputs for each of its experts.

// include experts

const ROUTED: bool = false;
const FIRST_EXPERT: u32 = 0u;
const SLAB_EXPERTS: u32 = 1u;
const CHOICES_PER_INPUT: u32 = 1u;  // So many choices in a row read the same row of x.

fn is_in_slab(expert: u32) -> bool {
    // For an expert of an earlier slab the subtraction wraps around, so that expert is out of range too.
    return expert - FIRST_EXPERT < SLAB_EXPERTS;
}

// Returns where an expert's outputs start in the slab, in quads.
fn first_quad_of(expert: u32) -> u32 {
    return (expert - FIRST_EXPERT) * (OUTPUTS / 4u);
}
