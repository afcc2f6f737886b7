"""Responses that later ones can continue or be compared with. They are in memory, and the event loop owns them."""

import json
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from blake3 import blake3

from preheat.api.openai.responses.request import Item
from preheat.api.translator import Json
from preheat.cache import PurgeToken
from preheat.events import Started
from preheat.identity import CacheScope
from preheat.utils.fair_lru import FairLRU
from preheat.utils.tokens import pack_tokens

_ITEM_BYTES = 1024  # besides its text


@dataclass(frozen=True)
class Fingerprint:
    """Of a response's prompt. It holds none of its text."""

    scope: bytes
    """A digest of the cache salt and the partition, without `prompt_cache_key`."""
    cache_key: bytes
    """A digest of `prompt_cache_key`, if the cache is partitioned by it."""
    settings: dict[str, bytes]
    """By the reason that a change in one is reported as."""
    length: int
    digest: bytes

    @classmethod
    def of(cls, scope: CacheScope, settings: Json, tokens: Sequence[int]) -> Self:
        partition = dict(scope.partition)
        cache_key = partition.pop("prompt_cache_key", None)
        digests = {reason: _json_digest(value) for reason, value in settings.items()}
        return cls(
            _json_digest([scope.salt, partition]), _json_digest(cache_key), digests, len(tokens), _digest(tokens)
        )

    def diagnose(self, earlier: "Fingerprint | None", start: Started) -> Json:
        """As `prompt_cache_diagnostics`. Only `prompt_cache_key` may lead out of the caller's namespace."""
        if earlier is None or earlier.scope != self.scope:
            return {"type": "comparison_response_not_found"}
        changed = [reason for reason, digest in self.settings.items() if earlier.settings[reason] != digest]
        extends = _digest(start.prompt[: earlier.length]) == earlier.digest and "model_changed" not in changed
        if earlier.cache_key != self.cache_key:
            changed.insert(0, "prompt_cache_key_changed")
        elif extends or not (self.length and earlier.length):
            # With no change to name, a miss has no reason that this format knows.
            is_hit = self.length and start.usage.cached >= earlier.length - 1 > 0
            return {"type": "cache_hit" if is_hit else "unavailable"}
        return {
            "type": "cache_miss",
            "reason": next(iter(changed), "input_changed"),
            "cache_missed_tokens": max(earlier.length - start.usage.cached, 0),
            "comparison_reusable_tokens": earlier.length,
        }


@dataclass(frozen=True)
class Stored:
    fingerprint: Fingerprint
    body: Json | None = None
    """None with `store: false`, or once it is deleted."""
    inputs: Sequence[Item] = ()
    """Those of the responses before it too."""
    outputs: Sequence[Item] = ()
    size: int = 0


class ResponseStore:
    def __init__(self, budget: int, max_age: float) -> None:
        self._max_age = max_age
        self._entries: FairLRU[str, tuple[float, Stored]] = FairLRU(budget)
        self.forget = self._entries.forget
        self.discard = self._entries.discard

    def get(self, tenant: str, response_id: str | None) -> Stored | None:
        """Any thread may call this."""
        entry = self._entries.get(tenant, response_id or "")
        return entry[1] if entry and not self._is_old(entry) else None

    def put(self, tenant: str, response_id: str, stored: Stored) -> None:
        self._entries.expire(self._is_old)
        size = stored.size + _ITEM_BYTES * (1 + len(stored.inputs) + len(stored.outputs))
        self._entries.put(tenant, response_id, (time.time(), stored), size)

    def item(self, tenant: str, item_id: str) -> Item | None:
        """An output item's id holds its response's."""
        stored = self.get(tenant, f"resp_{item_id.partition('_')[2].partition('_')[0]}")
        return next((item for item in stored.outputs if item.id == item_id), None) if stored else None

    def _is_old(self, entry: tuple[float, Stored]) -> bool:
        return time.time() - entry[0] > self._max_age


@dataclass(frozen=True)
class ResponseHistory:
    """What one request needs to continue a stored response, and to be stored in its turn."""

    store: ResponseStore
    scope: CacheScope
    previous: Stored | None
    """The response that the request continues, if preheat has stored it."""
    purge_token: PurgeToken
    """It is taken when the request arrives, so that nothing from before a purge is stored after it."""
    body_bytes: int
    """The size of the request's body, which counts towards the store's budget."""


def _digest(tokens: Sequence[int]) -> bytes:
    return blake3(pack_tokens(tokens)).digest()


def _json_digest(value: object) -> bytes:
    return blake3(json.dumps(value).encode()).digest(16)
