"""This module has a bounded map that tenants share, in which no tenant can push out a smaller tenant's entries."""

from collections import Counter, OrderedDict
from collections.abc import Callable
from itertools import islice
from typing import Generic, TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")

_EVICTION_BATCH_SHARE = 0.01
"""A tenant loses at least this share of what it holds at once, since finding the largest tenant takes a while."""


class FairLRU(Generic[Key, Value]):
    """This map keeps each tenant's entries apart, within one budget for all.

    When it is over the budget, the tenant that holds the most loses its oldest entries. An entry's age counts from its
    last `put`, and `get` does not renew it. The map has no lock.
    """

    def __init__(self, budget: int) -> None:
        self.budget = budget
        """The entries' sizes add up to at most this, in whatever unit `put` is given."""
        self._entries: dict[str, OrderedDict[Key, tuple[Value, int]]] = {}
        """Each tenant has its values and their sizes, with the oldest first."""
        self._tenant_sizes: Counter[str] = Counter()
        self._total_size = 0

    def get(self, tenant: str, key: Key) -> Value | None:
        entries = self._entries.get(tenant)
        entry = entries.get(key) if entries else None
        if entry is None:
            return None
        value, _ = entry
        return value

    def tenants(self, only: str | None = None) -> list[str]:
        """Lists the tenants that have entries: all of them, or `only` that one."""
        return [tenant for tenant in self._entries if only in (None, tenant)]

    def newest(self, tenant: str, limit: int) -> list[Value]:
        """Returns up to so many of a tenant's values, the newest first."""
        entries = self._entries.get(tenant, OrderedDict())
        return [value for value, _ in islice(reversed(entries.values()), limit)]

    def put(self, tenant: str, key: Key, value: Value, size: int = 1) -> None:
        """Makes this the tenant's newest entry. A value larger than the whole budget only removes the key's old one."""
        self.discard(tenant, key)
        if size > self.budget:
            return
        self._entries.setdefault(tenant, OrderedDict())[key] = (value, size)
        self._tenant_sizes[tenant] += size
        self._total_size += size
        while self._total_size > self.budget:
            self._evict_from_largest_tenant()

    def discard(self, tenant: str, key: Key) -> None:
        """Removes the entry, if there is one."""
        entries = self._entries.get(tenant)
        entry = entries.pop(key, None) if entries else None
        if entry is None:
            return
        _, size = entry
        self._tenant_sizes[tenant] -= size
        self._total_size -= size
        if not entries:
            del self._entries[tenant]
            del self._tenant_sizes[tenant]

    def expire(self, is_old: Callable[[Value], bool]) -> None:
        """Removes each tenant's entries, from the oldest up to the first whose value is not old."""
        for tenant, entries in list(self._entries.items()):
            while entries:
                oldest_key, (value, _) = next(iter(entries.items()))
                if not is_old(value):
                    break
                self.discard(tenant, oldest_key)

    def forget(self, tenant: str | None) -> None:
        """Removes all of one tenant's entries, or every tenant's if `tenant` is None."""
        if tenant is None:
            self._entries.clear()
            self._tenant_sizes.clear()
            self._total_size = 0
        elif tenant in self._entries:
            del self._entries[tenant]
            self._total_size -= self._tenant_sizes.pop(tenant)

    def _evict_from_largest_tenant(self) -> None:
        [(tenant, size)] = self._tenant_sizes.most_common(1)
        target_size = size * (1 - _EVICTION_BATCH_SHARE)
        while self._tenant_sizes[tenant] > target_size:
            oldest_key = next(iter(self._entries[tenant]))
            self.discard(tenant, oldest_key)
