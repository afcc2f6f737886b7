"""GGUF models, on an unmodified llama-server whose KV lives in preheat's cache."""
