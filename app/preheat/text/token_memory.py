"""Remembers the tokens of recent prompts, so that a conversation's next turn tokenizes only what is new."""

import sys
import threading
import time
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from preheat.identity import Key, Namespace
from preheat.text.tokenizer import ChatTokenizer
from preheat.utils.fair_lru import FairLRU
from preheat.utils.units import MIB

_BUDGET_BYTES = 64 * MIB
_ENTRY_BYTES = 512  # an entry takes less than this besides its text and its tokens
_MAX_SEGMENTS = 20_000  # remembering more of one prompt would hold the lock for long
_MAX_SECONDS = 3600.0


class _Entry(NamedTuple):
    packed_tokens: bytes
    stored_at: float


class TokenMemory:
    """Tokenizes one model's rendered prompts, to the same tokens as `ChatTokenizer.encode`. Threads may share it.

    It keeps the tokens of each segment by the segment's whole text and its namespace. So a prompt's speed depends only
    on the earlier prompts of that namespace. An entry is not renewed by use, since making it again is cheap.
    """

    def __init__(self, tokenizer: ChatTokenizer, budget: int = _BUDGET_BYTES) -> None:
        self.max_age = _MAX_SECONDS
        """An entry is dropped at the first use of the memory after this many seconds, or after an hour if sooner."""
        self._tokenizer = tokenizer
        self._entries: FairLRU[tuple[Key, str], _Entry] = FairLRU(budget)
        self._purges = 0
        self._next_expiry = 0.0
        self._lock = threading.Lock()

    def encode(self, rendered: str, namespace: Namespace, *, remember: bool = True) -> Sequence[int]:
        """Returns the tokens of a rendered prompt, or of the start of one. It stores nothing without `remember`."""
        segments = self._tokenizer.segments(rendered)
        if len(segments) > _MAX_SEGMENTS:
            return self._tokenizer.encode(rendered)
        now = time.monotonic()
        with self._lock:
            self._expire(now)
            purges = self._purges
            entries = {segment: self._entries.get(namespace.tenant, (namespace.key, segment)) for segment in segments}
        packed = {segment: entry.packed_tokens for segment, entry in entries.items() if entry}
        if new_segments := [segment for segment in entries if segment not in packed]:
            packed.update(zip(new_segments, self._tokenizer.encode_segments(new_segments), strict=True))
        with self._lock:
            if remember and purges == self._purges:
                for segment in new_segments:
                    size = sys.getsizeof(segment) + len(packed[segment]) + _ENTRY_BYTES
                    self._entries.put(namespace.tenant, (namespace.key, segment), _Entry(packed[segment], now), size)
        return array("I", b"".join(map(packed.__getitem__, segments)))

    def forget(self, tenant: str | None) -> None:
        """Drops one tenant's entries, or all. A prompt that is being tokenized meanwhile is not remembered."""
        with self._lock:
            self._purges += 1
            self._entries.forget(tenant)

    def _expire(self, now: float) -> None:
        """Drops the old entries, at most once a second, since that visits every tenant."""
        if now >= self._next_expiry:
            cutoff = now - min(self.max_age, _MAX_SECONDS)
            self._entries.expire(lambda entry: entry.stored_at < cutoff)
            self._next_expiry = now + 1
