"""These are the two scheduling rules that engines share. Each engine waits in its own way, and applies them itself."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import NamedTuple

from preheat.identity import Namespace
from preheat.utils.tokens import common_prefix


class Prefill(NamedTuple):
    """A prompt that is being computed. A later request with the same prefix follows it, and computes that no more."""

    namespace: Namespace
    tokens: Sequence[int]
    max_cached_tokens: int
    """The request lets the cache keep at most this many of its tokens."""

    def reusable_by(self, namespace: Namespace, tokens: Sequence[int]) -> int:
        """Returns how many tokens of a follower's prompt will be cached once this prefill is done."""
        if namespace != self.namespace:
            return 0
        return min(common_prefix(self.tokens, tokens), self.max_cached_tokens)


class TenantTurns:
    """Decides which tenant may start a request next."""

    def __init__(self) -> None:
        self._last_turn: dict[str, int] = {}
        self._turns = count(1)

    def next_tenant(self, waiting: Iterable[str], running: Mapping[str, int]) -> str:
        """Returns the waiting tenant with the fewest requests running. A tie goes to the one served longest ago."""
        return min(waiting, key=lambda tenant: (running.get(tenant, 0), self._last_turn.get(tenant, 0)))

    def record_turn(self, tenant: str) -> None:
        self._last_turn[tenant] = next(self._turns)
