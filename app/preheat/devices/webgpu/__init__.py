"""The GPU device: WGSL kernels on wgpu, with 16-bit weights and KV."""
