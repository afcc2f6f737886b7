"""This package serves GGUF models on an unmodified llama-server, and keeps that server's KV in preheat's cache.

The package uses these terms:

- A *slot* is one of llama-server's sequences. It holds the KV of one conversation, and serves one request at a time.
- To *save* a slot is to have llama-server write it to a *slot file*, which preheat cuts into pages for the tiers.
  To *restore* a slot is to build such a file from the tiers, and have llama-server read it.
- Attention KV can be cut at any token. A recurrent state or a sliding window cannot, so it exists only at
  *checkpoints*. Those in the cache are preheat's. *In-slot checkpoints* are llama-server's, and live in its memory.
- To *rewind* a slot is to send it a prefix of its tokens. llama-server returns to the nearest in-slot checkpoint, and
  computes on from there.

At start-up, `Launcher` starts a `LlamaServer`, and `Probe` tests what its slots can do. `Adapters` gives each choice of
LoRA adapters its own namespace. Then each request passes:

    LlamaBackend      turns the request into one SlotGeneration for each choice
    SlotGeneration    waits for a slot, runs the prefill, and streams the reply
    SlotCache         chooses the slot, and leaves the longest cached prefix in it
    Saver             decides when a slot is saved, and at which checkpoints
    Transfers         carries out one save or one restore
    SlotStore         converts between slot files and the cache's pages and checkpoints
    SlotEngine        sends prompts to a slot, and records what the slot holds
"""
