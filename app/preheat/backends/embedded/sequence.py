"""A request inside the engine."""

from array import array
from collections import Counter
from collections.abc import Iterable

from preheat.cache import Lease, LookupResult, WriteOptions
from preheat.events import PromptUsage
from preheat.frontend.engine_request import PrefillDone
from preheat.frontend.sequence_decoder import SequenceDecoder
from preheat.identity import Namespace


class EngineSequence:
    """The engine's thread owns it. The event loop only sets `cancelled`."""

    def __init__(
        self,
        prompt: Iterable[int],
        namespace: Namespace,
        reply: SequenceDecoder,
        write_options: WriteOptions = WriteOptions(),
    ) -> None:
        self.tokens = array("I", prompt)
        self.prompt_length = len(self.tokens)
        self.namespace = namespace
        self.tenant = namespace.tenant
        self.reply = reply
        self.write_options = write_options
        self.cancelled = False
        self.computed = 0
        """How many of the tokens have their KV in its pages. The newest sampled token never has."""
        self.prefilled = PrefillDone(PromptUsage(self.prompt_length, {}, 0), LookupResult())
        self.promoted: Counter[str] = Counter()
        """The tokens that were brought up to the device for it, by tier, in the order of the prompt."""
        self._least_cached = self.prompt_length + 1
        self.cuts: set[int] = set()
        """Where a hybrid model takes snapshots of its state, besides where it stops."""
        self.slot = 0
        self.follows: tuple[EngineSequence, int] | None = None
        """The sequence that is computing this one's prefix, and that prefix's length."""
        self.awaited: set[EngineSequence] = set()
        """These were running when it first found no room."""
        self.passers: set[EngineSequence] = set()
        """These were started ahead of it since."""

    @property
    def remaining(self) -> int:
        return len(self.tokens) - self.computed

    def next(self, rows: int) -> "array[int]":
        return self.tokens[self.computed : self.computed + rows]

    def within_cut(self, rows: int) -> int:
        """A step can leave a snapshot only at its end."""
        return min([rows, *(cut - self.computed for cut in self.cuts if cut > self.computed)])

    def count_hits(self, lease: Lease) -> None:
        """Usage follows the poorest of its leases: after a preemption, it may have to compute what it first found."""
        if lease.cached < self._least_cached:
            self._least_cached = lease.cached
            written = max(min(self.prompt_length, self.write_options.max_cached_tokens) - lease.matched, 0)
            usage = PromptUsage.of(self.prompt_length, lease.cached, self.promoted, written)
            self.prefilled = PrefillDone(usage, lease.lookup)
