"""Finds the misses that a request's choice of LoRA adapters has caused, for the miss report."""

from dataclasses import replace

from preheat.backends.llamacpp.adapters import Adapters
from preheat.backends.llamacpp.http.bodies import AdapterScales
from preheat.backends.llamacpp.slots.cache import SlotCache
from preheat.backends.llamacpp.slots.pool import SlotPrompt
from preheat.cache import LookupResult
from preheat.frontend.engine_request import EngineRequest
from preheat.kv_layout import PAGE_SIZE
from preheat.utils.fair_lru import FairLRU

_MAX_REMEMBERED_CHOICES = 4096
_RECENT_CHOICES = 8  # of one tenant, each of which costs a look-up


class AdapterMisses:
    """Looks a prompt up under the other choices of adapters that its tenant is likely to have made."""

    def __init__(self, adapters: Adapters) -> None:
        self._adapters = adapters
        self._recent: FairLRU[AdapterScales, AdapterScales] = FairLRU(_MAX_REMEMBERED_CHOICES)

    def note_use(self, prompt: SlotPrompt) -> None:
        if prompt.adapter_scales:
            self._recent.put(prompt.namespace.tenant, prompt.adapter_scales, prompt.adapter_scales)

    def forget(self, tenant: str | None) -> None:
        self._recent.forget(tenant)

    async def longest_hit(self, slot_cache: SlotCache, engine_request: EngineRequest, prompt: SlotPrompt) -> int:
        """Returns the most of the prompt's tokens that would hit in its own scope, but with other adapters."""
        base = engine_request.base_namespace
        if base is None:
            return 0
        adapters = self._adapters
        choices = {adapters.scales({}), adapters.default_scales, *self._recent.newest(base.tenant, _RECENT_CHOICES)}
        longest = 0
        for namespace in {adapters.namespace(base, scales) for scales in choices} - {prompt.namespace}:
            other = replace(prompt, namespace=namespace, former_namespace=None)
            lookup = slot_cache.add_slot_hits(other, await slot_cache.find_in_tiers(other))
            longest = max(longest, lookup.cached)
        return longest


def with_adapters_blamed(lookup: LookupResult, cached_otherwise: int) -> LookupResult:
    """Amends a look-up if other adapters have more of the prompt, beyond the few tokens that start every prompt."""
    if cached_otherwise <= lookup.known_tokens + PAGE_SIZE:
        return lookup
    return LookupResult(lookup.tokens_by_tier, cached_otherwise, "other_adapters")
