"""The Triton kernels of the CUDA device. `Context.launch` starts them, and passes each its `PDL`."""
