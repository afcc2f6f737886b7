"""A thread-safe LRU map, for remembering what llama-server has said about tenants' prompts."""

import threading
from typing import Generic, TypeVar

from preheat.utils.fair_lru import FairLRU

Key = TypeVar("Key")
Value = TypeVar("Value")


class LockedLRU(Generic[Key, Value]):
    """A `FairLRU` behind a lock, since the codec's threads use it while the event loop may purge it."""

    def __init__(self, budget: int) -> None:
        self._entries: FairLRU[Key, Value] = FairLRU(budget)
        self._lock = threading.Lock()

    def get(self, tenant: str, key: Key) -> Value | None:
        with self._lock:
            return self._entries.get(tenant, key)

    def put(self, tenant: str, key: Key, value: Value, size: int = 1) -> None:
        with self._lock:
            self._entries.put(tenant, key, value, size)

    def forget(self, tenant: str | None) -> None:
        with self._lock:
            self._entries.forget(tenant)
