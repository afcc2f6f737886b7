"""The vLLM backend starts the user's own vLLM, and keeps its KV in preheat's tiers."""
