"""Asks an upstream through chat completions, for a request that came through an API which it does not speak."""
