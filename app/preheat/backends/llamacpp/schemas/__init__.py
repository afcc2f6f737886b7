"""These modules make llama-server follow a JSON schema, which it would otherwise drop in silence."""
