"""`RecentChunks` decides which chunks leave the region, in the place of vLLM's own LRU policy.

That one ranks each chunk of a prompt in a sorted index before the prefill begins, which holds up a warm turn by
milliseconds, and the more the longer its prompt. This one only moves keys to the end of a dictionary.
"""

from collections import OrderedDict
from collections.abc import Container, Hashable, Iterable
from itertools import islice
from typing import Protocol


class SlotStatus(Protocol):
    ref_cnt: int
    """It is 0 unless the slot is being written or read."""


class RecentChunks:
    """Its methods are those of vLLM's `CachePolicy`, but it knows none of vLLM's classes."""

    def __init__(self, cache_capacity: int) -> None:
        self.cache_capacity = cache_capacity
        self._chunks: OrderedDict[Hashable, SlotStatus] = OrderedDict()
        """The next to be evicted comes first."""

    def get(self, key: Hashable) -> SlotStatus | None:
        return self._chunks.get(key)

    def insert(self, key: Hashable, chunk: SlotStatus, req_context: object) -> None:
        self._chunks[key] = chunk

    def remove(self, key: Hashable) -> None:
        del self._chunks[key]

    def clear(self) -> None:
        self._chunks.clear()

    def on_request_access(self, keys: Iterable[Hashable], req_context: object) -> None:
        """Renews a prompt's chunks so that its last ones go first, since the others can hit without them."""
        for key in reversed(list(keys)):
            if key in self._chunks:
                self._chunks.move_to_end(key)

    def evict(self, n: int, protected: Container[Hashable]) -> list[tuple[Hashable, SlotStatus]] | None:
        """Removes and returns the `n` oldest chunks that may go. If there are fewer, it removes none."""
        idle = ((key, chunk) for key, chunk in self._chunks.items() if chunk.ref_cnt == 0 and key not in protected)
        evicted = list(islice(idle, n))
        if len(evicted) < n:
            return None
        for key, _ in evicted:
            del self._chunks[key]
        return evicted
