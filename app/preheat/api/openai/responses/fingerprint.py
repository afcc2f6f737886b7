"""Compares a response's prompt with an earlier one's, to fill in `prompt_cache_diagnostics`."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from blake3 import blake3

from preheat.api.translator import Json
from preheat.events import Started
from preheat.identity import CacheScope
from preheat.utils.tokens import digest_tokens

_JSON_DIGEST_BYTES = 16


@dataclass(frozen=True)
class PromptFingerprint:
    """Holds enough of a prompt to say why a later one missed. It is made of digests, and keeps none of the text."""

    scope_digest: bytes
    """This covers the cache salt and the partition, without `prompt_cache_key`."""
    cache_key_digest: bytes
    """This covers `prompt_cache_key`, if the cache is partitioned by it."""
    setting_digests: dict[str, bytes]
    """Each setting is keyed by the miss reason that a change in it is reported as."""
    num_tokens: int
    tokens_digest: bytes

    @classmethod
    def of(cls, scope: CacheScope, settings_by_miss_reason: Json, tokens: Sequence[int]) -> Self:
        partition = dict(scope.partition)
        cache_key = partition.pop("prompt_cache_key", None)
        return cls(
            scope_digest=_digest_json([scope.salt, partition]),
            cache_key_digest=_digest_json(cache_key),
            setting_digests={reason: _digest_json(value) for reason, value in settings_by_miss_reason.items()},
            num_tokens=len(tokens),
            tokens_digest=digest_tokens(tokens),
        )

    def diagnose(self, earlier: "PromptFingerprint | None", started: Started) -> Json:
        """Says whether this prompt reused the earlier one, and if not, names the first thing that changed.

        A response in another namespace counts as not found, unless only `prompt_cache_key` sets the two apart.
        """
        if earlier is None or earlier.scope_digest != self.scope_digest:
            return {"type": "comparison_response_not_found"}
        cached_tokens = started.usage.cached
        if earlier.cache_key_digest != self.cache_key_digest:
            return _miss("prompt_cache_key_changed", earlier, cached_tokens)
        if not self.num_tokens or not earlier.num_tokens:  # the backend did not report one prompt's tokens
            return {"type": "unavailable"}

        changes = [reason for reason, old in earlier.setting_digests.items() if self.setting_digests[reason] != old]
        extends_earlier = digest_tokens(started.prompt[: earlier.num_tokens]) == earlier.tokens_digest
        if not extends_earlier or "model_changed" in changes:
            return _miss(changes[0] if changes else "input_changed", earlier, cached_tokens)
        # A backend may compute a prompt's last token again, for its logits.
        reusable_tokens = earlier.num_tokens - 1
        if reusable_tokens > 0 and cached_tokens >= reusable_tokens:
            return {"type": "cache_hit"}
        # With no change to name, a miss has no reason that this format knows.
        return {"type": "unavailable"}


def _miss(reason: str, earlier: PromptFingerprint, cached_tokens: int) -> Json:
    return {
        "type": "cache_miss",
        "reason": reason,
        "cache_missed_tokens": max(earlier.num_tokens - cached_tokens, 0),
        "comparison_reusable_tokens": earlier.num_tokens,
    }


def _digest_json(value: object) -> bytes:
    return blake3(json.dumps(value).encode()).digest(_JSON_DIGEST_BYTES)
