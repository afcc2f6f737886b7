"""The embedded engine: Hugging Face checkpoints, computed on preheat's own devices."""
