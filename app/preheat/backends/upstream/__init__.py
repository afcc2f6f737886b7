"""Pools of OpenAI-compatible servers, which keep their own caches."""
