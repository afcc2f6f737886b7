"""The GPU device, which runs the WGSL kernels of shaders/ through wgpu, with 16-bit weights and KV."""
