"""vLLM loads this package, under the name `preheat_tier`, as a secondary tier of its KV offloading.

It runs in vLLM's environment, so it imports nothing of preheat's but itself. preheat imports `layout.py` and
`protocol.py`, which the two ends share.

    GPU  <── vLLM copies ──>  region, in shared memory  <── preheat copies ──>  RAM, disk, Valkey

A *chunk* is one block of one group of layers, with all ranks' heads in it, and a *slot* is its place in the *region*.
Both processes map the region, so only small messages cross the socket. `client.py` decides what to ask of preheat,
`request.py` what preheat still lacks, and `eviction.py` what leaves the region. `connector.py` joins those to vLLM's
classes.
"""
