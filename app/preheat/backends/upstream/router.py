"""Chooses a replica: the one that holds the longest prefix, unless that would crowd it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from preheat.backends.upstream.replica import Replica
from preheat.utils.fair_lru import FairLRU

_REMEMBERED_PREFIXES = 1 << 18
_RECENT = 128  # requests for each replica, over which its share is judged
# How far over the mean a holder's recent requests may be: a factor, and then so many more.
_ALLOWANCE = {"branch": (1.1, 1), "repeat": (1.1, 16)}
_BUSY = (2, 8)  # likewise for its requests in flight, against the least busy replica's

Relation = Literal["turn", "repeat", "branch"]


@dataclass(slots=True)
class _Prefix:
    holders: list[Replica] = field(default_factory=list)
    """The latest first."""
    is_open: bool = False
    """A request ended here, and none has gone on from it yet."""


class Router:
    """A conversation's next turn stays unless its replica is swamped. A new branch off a shared prefix, such as a
    system prompt, leaves as soon as its holders have more than their share, or all would go to the first one.
    """

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._recent = dict.fromkeys(replicas, 0.0)
        self._prefixes: FairLRU[bytes, _Prefix] = FairLRU(_REMEMBERED_PREFIXES)
        self.forget = self._prefixes.forget

    def choose(self, keys: Sequence[bytes], tenant: str, candidates: Sequence[Replica]) -> Replica:
        def load(replica: Replica) -> float:
            return self._recent[replica] + replica.in_flight

        for key in reversed(keys):
            prefix = self._prefixes.get(tenant, key)
            if not prefix or not (holders := [replica for replica in prefix.holders if replica in candidates]):
                continue
            relation: Relation = "repeat" if key == keys[-1] else "turn" if prefix.is_open else "branch"
            holder = holders[0] if relation == "turn" else min(holders, key=load)
            if holder.in_flight > _BUSY[0] * min(replica.in_flight for replica in candidates) + _BUSY[1]:
                return min(candidates, key=lambda replica: replica.in_flight)
            factor, more = _ALLOWANCE.get(relation, (1, float("inf")))
            if load(holder) <= factor * sum(map(load, candidates)) / len(candidates) + more:
                return holder
            break
        return min(candidates, key=load)

    def record(self, keys: Sequence[bytes], tenant: str, replica: Replica) -> None:
        """At once, and not at the answer, so that a burst can find it."""
        for other in self._recent:
            self._recent[other] *= 1 - 1 / (_RECENT * len(self._recent))
        self._recent[replica] += 1
        for key in reversed(keys):  # so that a prefix is forgotten after what extends it
            prefix = self._prefixes.get(tenant, key) or _Prefix()
            if prefix.holders[:1] != [replica]:
                prefix.holders = [replica, *(other for other in prefix.holders if other is not replica)]
            prefix.is_open = key == keys[-1]
            self._prefixes.put(tenant, key, prefix)
