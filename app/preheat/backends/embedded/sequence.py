"""A request inside the engine."""

from array import array
from collections import Counter
from collections.abc import Iterable

import numpy as np

from preheat.backends.embedded.reply import Reply
from preheat.cache.identity import Namespace
from preheat.chat import PromptUsage


class Sequence:
    """The engine's thread owns it. The event loop only sets `cancelled`."""

    def __init__(self, prompt: Iterable[int], namespace: Namespace, reply: Reply) -> None:
        self.tokens = array("I", prompt)
        self.prompt_length = len(self.tokens)
        self.namespace = namespace
        self.tenant = namespace.tenant
        self.reply = reply
        self.cancelled = False
        self.computed = 0
        """How many of the tokens have their KV in its pages. The newest sampled token never has."""
        self.usage = PromptUsage(self.prompt_length, {}, 0)
        self.promoted: Counter[str] = Counter()
        """The tokens that were brought up to the device for it, by tier, in the order of the prompt."""
        self._least_cached = self.prompt_length + 1
        self.follows: tuple[Sequence, int] | None = None
        """The sequence that is computing this one's prefix, and that prefix's length."""

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    def count_hits(self, cached: int, matched: int) -> None:
        """Usage follows the poorest of its leases: after a preemption, it may have to compute what it first found."""
        if cached >= self._least_cached:
            return
        self._least_cached = left = cached
        hits = {}
        for tier, tokens in {"device": max(cached - self.promoted.total(), 0), **self.promoted}.items():
            hits[tier] = min(tokens, left)
            left -= hits[tier]
        self.usage = PromptUsage(self.prompt_length, hits, self.prompt_length - matched)

    def common_prefix(self, other: "Sequence") -> int:
        length = min(len(self.tokens), len(other.tokens))
        differs = np.asarray(self.tokens[:length]) != np.asarray(other.tokens[:length])
        return int(differs.argmax()) if differs.any() else length
