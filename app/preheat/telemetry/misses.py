"""Keeps a bounded record of requests that missed, and adds their losses up by place. The event loop owns it."""

import json
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

from blake3 import blake3

from preheat.events import Cause, Divergence
from preheat.identity import CacheScope
from preheat.kv_layout import PAGE_SIZE
from preheat.utils.fair_lru import FairLRU
from preheat.utils.units import DAY

_MAX_MISSES = 16_384
_MAX_PLACES = 2048
_MIN_KEPT_SECONDS = 600
_SCOPE_KEY_BYTES = 16


def scope_key(scope: CacheScope) -> bytes:
    """Hashes a scope, whose salt and partition may be long, and are the client's own text."""
    return blake3(json.dumps([scope.tenant, scope.salt, scope.partition]).encode()).digest(_SCOPE_KEY_BYTES)


@dataclass(frozen=True, slots=True)
class Miss:
    """Says why one request's prompt was not wholly cached."""

    request_id: str
    time: float
    tenant: str
    scope_key: bytes
    model: str
    reason: Cause
    prompt_tokens: int | None
    lost_tokens: int | None
    """This many of the prompt's tokens were computed. It is None if an upstream did not say."""
    new_tokens: int
    """This many of those had never been sent, so that no cache could have had them."""
    divergence: Divergence | None

    @classmethod
    def of(
        cls,
        request_id: str,
        scope: CacheScope,
        model: str,
        prompt_tokens: int | None,
        lost: Mapping[Cause, int | None],
        divergence: Divergence | None,
    ) -> Self | None:
        """Returns None if the request lost only the last few tokens, which some engines always compute again."""
        counts = {cause: tokens or 0 for cause, tokens in lost.items()}
        lost_tokens = None if None in lost.values() else sum(counts.values())
        if counts.get("recomputed", 0) <= PAGE_SIZE:
            counts.pop("recomputed", None)
        if not counts:
            return None
        # New tokens are the reason only where nothing else is, since nothing can be done about them.
        reason = max(counts, key=lambda cause: (cause != "first_seen", counts[cause]))
        new_tokens = counts.get("first_seen", 0)
        if divergence and divergence.is_new_question:
            new_tokens += counts.get("diverged", 0)
        return cls(
            request_id,
            time.time(),
            scope.tenant,
            scope_key(scope),
            model,
            reason,
            prompt_tokens,
            lost_tokens,
            new_tokens,
            divergence,
        )

    @property
    def was_avoidable(self) -> bool:
        is_new_question = self.reason == "diverged" and self.divergence and self.divergence.is_new_question
        return not (self.reason == "first_seen" or is_new_question)

    @property
    def place(self) -> str | None:
        return self.divergence.place if self.divergence else None


@dataclass(frozen=True, slots=True)
class CostlyPlace:
    """Adds up the misses that had one reason at one place."""

    latest: Miss
    requests: int
    lost_tokens: int


_PlaceKey = tuple[bytes, str, Cause, str | None]


class MissRecord:
    """Each of its tables is fair between tenants, so that no tenant's misses push out another's share."""

    def __init__(self, max_age: float) -> None:
        # A miss quotes its prompt, which a request may limit to a day. It also has to last until someone has looked.
        self._max_age = min(max(max_age, _MIN_KEPT_SECONDS), DAY)
        self._by_request: FairLRU[str, Miss] = FairLRU(_MAX_MISSES)
        self._by_prompt: FairLRU[tuple[bytes, str, bytes], Miss] = FairLRU(_MAX_MISSES)
        self._by_place: FairLRU[_PlaceKey, CostlyPlace] = FairLRU(_MAX_PLACES)

    def record(self, tenant: str, request_id: str, miss: Miss | None, prompt_key: bytes, *, is_final: bool) -> None:
        """Enters a request's miss. One that is not final was found before the prefill ended, and is replaced then."""
        if miss is None:
            self._by_request.discard(tenant, request_id)
            return
        self._by_request.put(tenant, request_id, miss)
        if not is_final:
            return
        self._by_prompt.put(tenant, (miss.scope_key, miss.model, prompt_key), miss)
        if miss.was_avoidable:
            key = (miss.scope_key, miss.model, miss.reason, miss.place)
            place = CostlyPlace(miss, 1, (miss.lost_tokens or 0) - miss.new_tokens)
            self._by_place.put(tenant, key, _add(self._by_place.get(tenant, key), place))

    def find(self, request_id: str, viewer: str | None) -> Miss | None:
        """Returns a request's miss. Here and below, `viewer` is the one tenant to look at, or None for all."""
        self.expire()
        found = (self._by_request.get(tenant, request_id) for tenant in self._by_request.tenants(viewer))
        return next((miss for miss in found if miss), None)

    def last_sent(self, scope: CacheScope, model: str, prompt_key: bytes) -> Miss | None:
        """Returns the latest miss of this very prompt."""
        self.expire()
        return self._by_prompt.get(scope.tenant, (scope_key(scope), model, prompt_key))

    def recent(self, viewer: str | None, limit: int) -> list[Miss]:
        """Returns the latest misses, the newest first."""
        self.expire()
        misses = [
            miss for tenant in self._by_request.tenants(viewer) for miss in self._by_request.newest(tenant, limit)
        ]
        return sorted(misses, key=lambda miss: miss.time, reverse=True)[:limit]

    def costliest(self, viewer: str | None, limit: int, reader_key: bytes | None) -> list[CostlyPlace]:
        """Returns the places that lost the most tokens, each over all of its tenant's scopes.

        A place's example is the latest miss of the scope with `reader_key`, if that had one, so that it can be quoted.
        """
        self.expire()
        places: dict[tuple[str, str, Cause, str | None], CostlyPlace] = {}
        for tenant in self._by_place.tenants(viewer):
            by_scope = self._by_place.newest(tenant, _MAX_PLACES)
            for place in sorted(by_scope, key=lambda place: (place.latest.scope_key == reader_key, place.latest.time)):
                key = (tenant, place.latest.model, place.latest.reason, place.latest.place)
                places[key] = _add(places.get(key), place)
        return sorted(places.values(), key=lambda place: (place.lost_tokens, place.requests), reverse=True)[:limit]

    def expire(self) -> None:
        cutoff = time.time() - self._max_age
        self._by_request.expire(lambda miss: miss.time < cutoff)
        self._by_prompt.expire(lambda miss: miss.time < cutoff)
        self._by_place.expire(lambda place: place.latest.time < cutoff)

    def forget(self, tenant: str | None) -> None:
        """Drops one tenant's misses, or all."""
        for table in (self._by_request, self._by_prompt, self._by_place):
            table.forget(tenant)


def _add(earlier: CostlyPlace | None, later: CostlyPlace) -> CostlyPlace:
    if earlier is None:
        return later
    return replace(
        later, requests=earlier.requests + later.requests, lost_tokens=earlier.lost_tokens + later.lost_tokens
    )
