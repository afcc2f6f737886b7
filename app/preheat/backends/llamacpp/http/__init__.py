"""These modules speak llama-server's HTTP API."""
