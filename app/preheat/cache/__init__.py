"""Which prefixes are cached, for whom, and where. It knows nothing of HTTP, wgpu or models."""
