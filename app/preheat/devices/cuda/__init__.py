"""The device for NVIDIA cards: Triton kernels on PyTorch's memory, streams and graphs. It needs the extra `cuda`."""
