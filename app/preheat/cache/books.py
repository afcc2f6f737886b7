"""What all the tiers share."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence

from preheat.cache.index import Node, PrefixIndex
from preheat.cache.policy import Policy


class Books:
    """The index, and the rules for what stays. Whoever reads or changes them, or any ledger, holds the lock."""

    def __init__(
        self,
        quotas: Mapping[str, int] | None = None,
        max_age: float = float("inf"),
        clock: Callable[[], float] = time.time,
        policy: Policy | None = None,
    ) -> None:
        self.lock = threading.RLock()
        self.quotas = quotas or {}
        self.max_age = max_age
        self.clock = clock
        self.policy = policy or Policy()
        self.index = PrefixIndex(self.policy.remember)

    def record_use(self, path: Sequence[Node]) -> None:
        now = self.clock()
        for node in path:
            node.used = now
        self.policy.observe(path, now)

    def fresh(self) -> Callable[[Node], bool]:
        """A test for pages that some tier holds, and that are not past their age."""
        oldest = self.clock() - self.max_age
        return lambda node: node.holders > 0 and node.used >= oldest
