"""What is remembered for each tenant, within one budget."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


class FairLRU(Generic[Key, Value]):
    """When it is full, the tenant that holds the most loses its oldest entries."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self._entries: dict[str, OrderedDict[Key, tuple[Value, int]]] = {}
        self._sizes: Counter[str] = Counter()
        self._total = 0

    def get(self, tenant: str, key: Key) -> Value | None:
        entries = self._entries.get(tenant)
        entry = entries and entries.get(key)
        return entry[0] if entry else None

    def put(self, tenant: str, key: Key, value: Value, size: int = 1) -> None:
        self.discard(tenant, key)
        if size > self.budget:
            return
        self._entries.setdefault(tenant, OrderedDict())[key] = (value, size)
        self._sizes[tenant] += size
        self._total += size
        while self._total > self.budget:
            [(largest, held)] = self._sizes.most_common(1)
            while self._sizes[largest] > held * 0.99:  # in batches, since finding the largest takes a while
                self.discard(largest, next(iter(self._entries[largest])))

    def discard(self, tenant: str, key: Key) -> None:
        if tenant in self._entries and (entry := self._entries[tenant].pop(key, None)):
            self._sizes[tenant] -= entry[1]
            self._total -= entry[1]
            if not self._entries[tenant]:
                del self._entries[tenant], self._sizes[tenant]

    def expire(self, is_old: Callable[[Value], bool]) -> None:
        """Drop each tenant's entries up to the first that is not old."""
        for tenant, entries in list(self._entries.items()):
            while entries and is_old(next(iter(entries.values()))[0]):
                self.discard(tenant, next(iter(entries)))

    def forget(self, tenant: str | None) -> None:
        """One tenant's entries, or all."""
        for name in [name for name in self._entries if tenant in (None, name)]:
            del self._entries[name]
            self._total -= self._sizes.pop(name)
