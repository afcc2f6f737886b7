"""These modules find a GGUF file, read its facts, and name the state that it computes."""
