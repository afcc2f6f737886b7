"""A connector moves state between the tiers and an engine that keeps its own memory."""
