// The records of a mixture of experts. A choice is one of a row's TOP_K experts, and its number is row * TOP_K + rank.
// route_experts.wgsl writes the `Choices`, and group_choices.wgsl sorts them into tiles for matmul.wgsl.

struct Choice { expert: u32, weight: f32 }
struct Choices { count: u32, items: array<Choice> }

// Up to 64 choices of one expert, by their numbers. A tile that is not needed has a count of 0.
struct ExpertTile { expert: u32, count: u32, choices: array<u32, 64> }
