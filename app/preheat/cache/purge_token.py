"""A `PurgeToken` tells work that began before a purge, and so must store nothing, from work that began after it."""

from collections import Counter
from dataclasses import dataclass


class PurgeCounts:
    """The cache counts each purge here, at the moment when the pages leave its index."""

    def __init__(self) -> None:
        self._counts: Counter[str | None] = Counter()

    def add(self, tenant: str | None) -> None:
        """Counts a purge of one tenant, or of every tenant for None."""
        self._counts[tenant] += 1

    def count_for(self, tenant: str) -> int:
        """Returns how many purges have reached this tenant."""
        return self._counts[tenant] + self._counts[None]

    def token(self, tenant: str) -> "PurgeToken":
        """Returns a current token. Any thread may take one, and should before it reads anything of the tenant's."""
        return PurgeToken(self, tenant, self.count_for(tenant))


@dataclass(frozen=True, slots=True)
class PurgeToken:
    """A token remembers how many purges had reached a tenant when some work began."""

    counts: PurgeCounts
    tenant: str
    count: int

    @property
    def is_current(self) -> bool:
        """Returns False once the tenant has been purged. The work may store nothing after that."""
        return self.counts.count_for(self.tenant) == self.count
