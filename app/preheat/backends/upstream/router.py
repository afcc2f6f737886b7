"""This module does cache-aware routing: it chooses the replica with the longest prefix, unless that is overloaded."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from preheat.backends.upstream.replica import Replica
from preheat.utils.fair_lru import FairLRU

_MAX_REMEMBERED_PREFIXES = 1 << 18
_RECENT_REQUESTS_PER_REPLICA = 128  # a replica's share of the traffic is judged over about this many requests

# A replica has more than its share if its load is above the mean load times this factor, plus some slack.
_SHARE_FACTOR = 1.1
_BRANCH_SLACK_REQUESTS = 1
_REPEAT_SLACK_REQUESTS = 16

# A replica is overloaded if its requests in flight are above the least busy replica's times this factor, plus slack.
_OVERLOAD_FACTOR = 2
_OVERLOAD_SLACK_REQUESTS = 8


@dataclass(slots=True)
class _Prefix:
    """This is what the router remembers of one prefix."""

    holders: list[Replica] = field(default_factory=list)
    """These replicas were sent the prefix, the latest first."""
    ends_a_prompt: bool = False
    """This is True if the latest prompt with this prefix ended here. A longer one is then taken for its next turn."""


class Router:
    """The router weighs cache hits against balance, by how a prompt relates to its longest known prefix.

    A conversation's next turn stays with its replica unless that is overloaded. A new branch off a shared prefix, such
    as a system prompt, moves on as soon as the prefix's holders have more than their share of the load, since otherwise
    all requests would go to the first holder. An exact repeat is treated like a branch, but with more slack.
    """

    def __init__(self, replicas: Sequence[Replica]) -> None:
        self._recent_requests = dict.fromkeys(replicas, 0.0)
        """This is an exponentially decaying count of the requests that each replica was sent."""
        self._prefixes: FairLRU[bytes, _Prefix] = FairLRU(_MAX_REMEMBERED_PREFIXES)

    def choose(self, keys: Sequence[bytes], tenant: str, candidates: Sequence[Replica]) -> Replica:
        """Returns the best candidate for the prompt whose prefixes have these keys, the shortest first."""
        for key in reversed(keys):
            prefix = self._prefixes.get(tenant, key)
            if prefix is None:
                continue
            holders = [replica for replica in prefix.holders if replica in candidates]
            if holders:
                is_repeat = key == keys[-1]
                is_next_turn = prefix.ends_a_prompt and not is_repeat
                return self._choose_for_known_prefix(holders, candidates, is_repeat, is_next_turn)
        return min(candidates, key=self._load)

    def record(self, keys: Sequence[bytes], tenant: str, replica: Replica) -> None:
        """Notes that a prompt goes to this replica. Call it before sending, so that the rest of a burst can follow."""
        decay = 1 - 1 / (_RECENT_REQUESTS_PER_REPLICA * len(self._recent_requests))
        for member in self._recent_requests:
            self._recent_requests[member] *= decay
        self._recent_requests[replica] += 1
        # The longest prefix is stored first, and so evicted first: a prefix goes only after those that extend it.
        for key in reversed(keys):
            prefix = self._prefixes.get(tenant, key) or _Prefix()
            if not prefix.holders or prefix.holders[0] is not replica:
                prefix.holders = [replica, *(holder for holder in prefix.holders if holder is not replica)]
            prefix.ends_a_prompt = key == keys[-1]
            self._prefixes.put(tenant, key, prefix)

    def forget(self, tenant: str | None) -> None:
        """Drops one tenant's prefixes, or every tenant's if `tenant` is None."""
        self._prefixes.forget(tenant)

    def _choose_for_known_prefix(
        self, holders: Sequence[Replica], candidates: Sequence[Replica], is_repeat: bool, is_next_turn: bool
    ) -> Replica:
        """Returns one of the prefix's holders, or the candidate with the least to do if that holder has too much."""
        holder = holders[0] if is_next_turn else min(holders, key=self._load)
        least_busy = min(candidates, key=lambda replica: replica.in_flight)
        if holder.in_flight > _OVERLOAD_FACTOR * least_busy.in_flight + _OVERLOAD_SLACK_REQUESTS:
            return least_busy
        if is_next_turn:
            return holder
        fair_share = _SHARE_FACTOR * sum(map(self._load, candidates)) / len(candidates)
        slack = _REPEAT_SLACK_REQUESTS if is_repeat else _BRANCH_SLACK_REQUESTS
        if self._load(holder) <= fair_share + slack:
            return holder
        return min(candidates, key=self._load)

    def _load(self, replica: Replica) -> float:
        return self._recent_requests[replica] + replica.in_flight
