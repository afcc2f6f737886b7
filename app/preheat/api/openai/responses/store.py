"""Keeps responses in memory, so that later requests can continue them or be compared with them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from preheat.api.openai.responses.fingerprint import PromptFingerprint
from preheat.api.openai.responses.request import Item
from preheat.api.translator import Json
from preheat.cache import PurgeToken
from preheat.identity import CacheScope
from preheat.utils.fair_lru import FairLRU

_OVERHEAD_BYTES = 1024  # charged for a response and for each of its items, besides their text


@dataclass(frozen=True)
class StoredResponse:
    """The store keeps this of a response. With `store: false`, it keeps only the fingerprint."""

    fingerprint: PromptFingerprint
    body: Json | None = None
    """This is the response as its client got it, or None if it cannot be fetched or continued."""
    inputs: Sequence[Item] = ()
    """These include the items of every response that this one continues."""
    outputs: Sequence[Item] = ()
    size: int = 0
    """The inputs and outputs take about this many bytes as JSON."""


class _Entry(NamedTuple):
    stored_at: float
    response: StoredResponse


class ResponseStore:
    """Holds each tenant's responses within one budget of bytes. Only the event loop may change it."""

    def __init__(self, budget: int, max_age: float) -> None:
        self._max_age = max_age
        self._entries: FairLRU[str, _Entry] = FairLRU(budget)

    def get(self, tenant: str, response_id: str | None) -> StoredResponse | None:
        """Returns the tenant's response with this id, unless it has expired. Any thread may call this."""
        entry = self._entries.get(tenant, response_id or "")
        if entry is None or self._has_expired(entry):
            return None
        return entry.response

    def put(self, tenant: str, response_id: str, response: StoredResponse) -> None:
        self._entries.expire(self._has_expired)
        size = response.size + _OVERHEAD_BYTES * (1 + len(response.inputs) + len(response.outputs))
        self._entries.put(tenant, response_id, _Entry(time.time(), response), size)

    def discard(self, tenant: str, response_id: str) -> None:
        self._entries.discard(tenant, response_id)

    def forget(self, tenant: str | None) -> None:
        """Removes all of one tenant's responses, or every tenant's if `tenant` is None."""
        self._entries.forget(tenant)

    def output_item(self, tenant: str, item_id: str) -> Item | None:
        """Finds a stored output item. Its id reads PREFIX_KEY_INDEX, where its response's id is resp_KEY."""
        _, _, key_and_index = item_id.partition("_")
        response_key, _, _ = key_and_index.partition("_")
        response = self.get(tenant, f"resp_{response_key}")
        if response is None:
            return None
        return next((item for item in response.outputs if item.id == item_id), None)

    def _has_expired(self, entry: _Entry) -> bool:
        return time.time() - entry.stored_at > self._max_age


@dataclass(frozen=True)
class ResponseHistory:
    """What one request needs to continue a stored response, and to be stored in its turn."""

    store: ResponseStore
    scope: CacheScope
    previous: StoredResponse | None
    """The response that the request continues, if preheat has stored it."""
    purge_token: PurgeToken
    """It is taken when the request arrives, so that nothing from before a purge is stored after it."""
    body_bytes: int
    """The size of the request's body, which counts towards the store's budget."""
