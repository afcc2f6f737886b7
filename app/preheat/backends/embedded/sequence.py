"""One choice of one request, as the engine tracks it."""

from array import array
from collections import Counter
from collections.abc import Iterable, Sequence

from preheat.backends.embedded.checkpoint_plan import CheckpointPlan
from preheat.cache import Lease, LookupResult, WriteOptions
from preheat.devices.batch import SequenceChunk, pending_token
from preheat.events import PromptUsage
from preheat.frontend.engine_request import PrefillDone, PrefillStarted
from preheat.frontend.prompt_scores import PromptScores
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
        checkpoints: CheckpointPlan | None = None,
        scores: PromptScores | None = None,
    ) -> None:
        self.tokens = array("I", prompt)
        self.prompt_length = len(self.tokens)
        self.namespace = namespace
        self.tenant = namespace.tenant
        self.decoder = decoder
        self.write_options = write_options
        self._scores = scores
        self.cancelled = False
        self.computed = 0
        """This many of the tokens have their KV in the sequence's pages. The newest sampled token never has."""
        self.in_flight = 0
        """This many more are in a step that has been submitted, and whose result has not been read."""
        self.logit_row: int | None = None
        """If that step samples the sequence's next token, it does so in this one of its logit rows."""

        self.prefilled = PrefillDone(PromptUsage(self.prompt_length, {}, 0), LookupResult())
        """This report of the prompt's cache hits is sent before the first token."""
        self.loaded_tokens: Counter[str] = Counter()
        """Each lower tier loaded this many of the prompt's tokens to the device. Tiers are in the prompt's order."""
        self._fewest_cached = self.prompt_length + 1

        self.checkpoints = checkpoints or CheckpointPlan(self.prompt_length)
        """A model with a state pool follows this plan."""
        self.state_position: int | None = None
        """Recurrent state is after this many tokens once all submitted steps are done.

        It is None if the model has none, or if a failed step may have left it half advanced.
        """

        self.leader: tuple[EngineSequence, int] | None = None
        """If this sequence waits for another to compute its prefix, this is that sequence and the prefix's length."""
        self.wanted_room_at: float | None = None
        """Since this time, the sequence has waited for pages to be offloaded, so that they can be evicted."""
        self.waiting_for: set[EngineSequence] = set()
        """These sequences were running when this one found no room."""
        self.overtakers: set[EngineSequence] = set()
        """These sequences have since been started ahead of this one."""

    @property
    def length(self) -> int:
        """The sequence has this many tokens, counting one that a step in flight samples."""
        return len(self.tokens) + (self.logit_row is not None)

    @property
    def remaining(self) -> int:
        """This many tokens must yet be submitted before another can be sampled."""
        return self.length - self.submitted

    @property
    def submitted(self) -> int:
        """This many tokens are computed or in flight."""
        return self.computed + self.in_flight

    @property
    def unfinished_scores(self) -> PromptScores | None:
        """These are the prompt's scores, for as long as some are missing. Those tokens are computed even if cached."""
        return self._scores if self._scores and not self._scores.is_complete else None

    def land(self) -> None:
        """Notes that no step in flight has any of the sequence's tokens any more."""
        self.in_flight = 0
        self.logit_row = None

    def next_chunk(self, tokens: int, lease: Lease) -> SequenceChunk:
        """Returns the next so many tokens that are neither computed nor in flight, as a part of a batch."""
        start = self.submitted
        end = start + tokens
        wants_logits = end == self.length
        if self.logit_row is not None:
            new_tokens: Sequence[int] = [pending_token(self.logit_row)]
            sampling = self.decoder.following_sampling_step
        else:
            new_tokens = self.tokens[start:end]
            sampling = self.decoder.sampling_step if wants_logits else None
        ends_prompt = end == self.prompt_length
        chunk = SequenceChunk(new_tokens, start, lease.pages, wants_logits, sampling, wants_hidden_state=ends_prompt)
        if self.unfinished_scores:
            chunk = chunk._replace(is_scored=True)
        if lease.state:
            return chunk._replace(state_index=lease.state.state_index, window_table=lease.state.window_table)
        return chunk

    def limit_to_next_checkpoint(self, tokens: int) -> int:
        """Shortens a chunk so that it passes no checkpoint of recurrent state, which can be taken only at its end."""
        start = self.submitted
        cuts = self.checkpoints.between(start, start + tokens) if self.state_position is not None else []
        return cuts[0] - start if cuts else tokens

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
            self.prefilled = PrefillDone(usage, lease.lookup, self._scores.logprobs if self._scores else ())
