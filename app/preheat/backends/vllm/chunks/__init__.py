"""This package is preheat's end of the socket to the module that vLLM loads, which is in `../plugin/`.

The backend makes a `ChunkServer`, and opens a `Ticket` for each request. Each run of vLLM connects once, and gets a
`Session`, which moves chunks between its `Region` and the cache's tiers.
"""

from preheat.backends.vllm.chunks.server import ChunkServer, EngineFacts
from preheat.backends.vllm.chunks.ticket import PromptReport, Ticket

__all__ = ["ChunkServer", "EngineFacts", "PromptReport", "Ticket"]
