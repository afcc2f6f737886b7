"""preheat is an OpenAI-compatible gateway with a per-tenant prompt cache."""
