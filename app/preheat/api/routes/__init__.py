"""These modules hold the HTTP handlers."""
