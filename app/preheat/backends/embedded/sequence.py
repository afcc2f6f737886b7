"""One choice of one request, as the engine tracks it."""

from array import array
from collections import Counter
from collections.abc import Iterable

from preheat.cache import Lease, LookupResult, WriteOptions
from preheat.devices.batch import SequenceChunk
from preheat.events import PromptUsage
from preheat.frontend.engine_request import PrefillDone, PrefillStarted
from preheat.frontend.sequence_decoder import SequenceDecoder
from preheat.identity import Namespace


class EngineSequence:
    """A prompt and the tokens generated after it. The device's thread owns it; the event loop only sets `cancelled`."""

    def __init__(
        self,
        prompt: Iterable[int],
        namespace: Namespace,
        decoder: SequenceDecoder,
        write_options: WriteOptions = WriteOptions(),
    ) -> None:
        self.tokens = array("I", prompt)
        self.prompt_length = len(self.tokens)
        self.namespace = namespace
        self.tenant = namespace.tenant
        self.decoder = decoder
        self.write_options = write_options
        self.cancelled = False
        self.computed = 0
        """This many of the tokens have their KV in the sequence's pages. The newest sampled token never has."""

        self.prefilled = PrefillDone(PromptUsage(self.prompt_length, {}, 0), LookupResult())
        """This report of the prompt's cache hits is sent before the first token."""
        self.loaded_tokens: Counter[str] = Counter()
        """Each lower tier loaded this many of the prompt's tokens to the device. Tiers are in the prompt's order."""
        self._fewest_cached = self.prompt_length + 1

        self.checkpoint_positions: set[int] = set()
        """A hybrid model takes checkpoints at these positions, and also where the sequence stops."""
        self.state_index = 0
        """While the sequence runs on a hybrid model, the store keeps its recurrent state under this index."""

        self.leader: tuple[EngineSequence, int] | None = None
        """If this sequence waits for another to compute its prefix, this is that sequence and the prefix's length."""
        self.waiting_for: set[EngineSequence] = set()
        """These sequences were running when this one found no room."""
        self.overtakers: set[EngineSequence] = set()
        """These sequences have since been started ahead of this one."""

    @property
    def remaining(self) -> int:
        """This many tokens must be computed before the next one can be sampled."""
        return len(self.tokens) - self.computed

    def next_chunk(self, tokens: int, lease: Lease) -> SequenceChunk:
        """Returns the next so many uncomputed tokens, as a part of a batch."""
        start = self.computed
        end = start + tokens
        wants_logits = end == len(self.tokens)
        sampling = self.decoder.sampling_step
        return SequenceChunk(self.tokens[start:end], start, lease.pages, wants_logits, sampling, self.state_index)

    def limit_to_next_checkpoint(self, tokens: int) -> int:
        """Shortens a chunk so that it passes no cut, since a checkpoint can be taken only at the end of a step."""
        distances = [position - self.computed for position in self.checkpoint_positions if position > self.computed]
        return min([tokens, *distances])

    def count_hits(self, lease: Lease) -> None:
        """Reports the first lease's look-up, and sets `prefilled` from the lease that found the fewest tokens cached.

        After a preemption, a sequence may have to compute tokens that its first lease had found.
        """
        if self._fewest_cached > self.prompt_length:
            self.decoder.emit(PrefillStarted(lease.lookup))
        if lease.cached < self._fewest_cached:
            self._fewest_cached = lease.cached
            cacheable = min(self.prompt_length, self.write_options.max_cached_tokens)
            written = max(cacheable - lease.matched, 0)
            usage = PromptUsage.of(self.prompt_length, lease.cached, self.loaded_tokens, written)
            self.prefilled = PrefillDone(usage, lease.lookup)
