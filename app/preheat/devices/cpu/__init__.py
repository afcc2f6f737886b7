"""The CPU device: NumPy and its BLAS, in float32."""
