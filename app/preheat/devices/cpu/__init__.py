"""The CPU device, which computes in float32 with NumPy and its BLAS."""
