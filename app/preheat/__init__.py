"""An OpenAI-compatible gateway with a per-tenant prompt cache."""
