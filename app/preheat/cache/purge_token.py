"""Tells work that began before a purge, and so must store nothing, from work that began after it."""

from collections import Counter
from dataclasses import dataclass


class PurgeCounts:
    """The cache has the only one, and counts a purge at the moment when the pages leave its index."""

    def __init__(self) -> None:
        self._counts: Counter[str | None] = Counter()

    def add(self, tenant: str | None) -> None:
        """None stands for every tenant."""
        self._counts[tenant] += 1

    def of(self, tenant: str) -> int:
        return self._counts[tenant] + self._counts[None]

    def token(self, tenant: str) -> "PurgeToken":
        """Any thread may take one, and should before it reads anything of the tenant's."""
        return PurgeToken(self, tenant, self.of(tenant))


@dataclass(frozen=True, slots=True)
class PurgeToken:
    counts: PurgeCounts
    tenant: str
    count: int

    @property
    def is_current(self) -> bool:
        """It is False once the tenant has been purged."""
        return self.counts.of(self.tenant) == self.count
