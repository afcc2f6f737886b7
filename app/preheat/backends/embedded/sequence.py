"""A request inside the engine."""

from array import array
from collections import Counter
from collections.abc import Iterable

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
        if cached < self._least_cached:
            self._least_cached = cached
            self.usage = PromptUsage.of(self.prompt_length, cached, self.promoted, self.prompt_length - matched)
