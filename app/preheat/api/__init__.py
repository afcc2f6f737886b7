"""The HTTP API. Wire formats end here."""
