"""Runs one model's sequences, a step at a time, with continuous batching."""

import time
from enum import IntEnum

import numpy as np

from preheat.backends.embedded.offload_pacer import OffloadPacer
from preheat.backends.embedded.outbox import Outbox
from preheat.backends.embedded.runner import Runner
from preheat.backends.embedded.scheduler import Schedule, Scheduler
from preheat.backends.embedded.sequence import EngineSequence
from preheat.cache import Lease
from preheat.devices.base import Floats
from preheat.devices.batch import Batch, SequenceChunk
from preheat.errors import RequestError
from preheat.frontend.engine_request import SequenceFinished
from preheat.kv_layout import PAGE_SIZE

_Ending = SequenceFinished | RequestError
_HIDDEN_STATE_DTYPE = "<f4"  # This is how the cache stores a last hidden state.


class Progress(IntEnum):
    """What a step came to. The worker pauses for longer after a lower value."""

    IDLE = 0
    RESTING = 1
    """The engine has no sequences, but has pages still to offload."""
    WAITING = 2
    """The engine is waiting for a lower tier."""
    WORKED = 3


class Engine:
    """Joins one model's scheduler and runner. Only the worker's thread calls it."""

    def __init__(self, runner: Runner, scheduler: Scheduler, outbox: Outbox) -> None:
        self.scheduler = scheduler
        self.outbox = outbox
        self._runner = runner
        self._offload_pacer = OffloadPacer(scheduler.pool)

    def step(self) -> Progress:
        """Admits sequences, loads their pages from lower tiers, computes one batch, and offloads some pages."""
        started = time.monotonic()
        scheduler = self.scheduler
        pacer = self._offload_pacer
        for sequence in scheduler:
            if sequence.cancelled:
                scheduler.remove(sequence)
        scheduler.admit()
        loaded = scheduler.advance_loads()
        self._answer_exact_repeats()
        schedule = scheduler.schedule(time.monotonic() - started)
        if schedule:
            self._compute(schedule)
        pacer.note_step(computed=bool(schedule))
        if not schedule or pacer.is_busy:
            # No next step is about to flush the outbox.
            self.outbox.flush()
        offloaded = pacer.offload(time.monotonic() - started)

        if loaded or schedule or offloaded:
            return Progress.WORKED
        if pacer.is_busy or list(scheduler):
            return Progress.WAITING
        return Progress.RESTING if scheduler.pool.offload else Progress.IDLE

    def fail_all(self, error: RequestError, *, trust_device: bool) -> None:
        """Ends every sequence with an error. Without `trust_device`, it reads nothing more from the device."""
        for sequence in self.scheduler:
            self._end(sequence, error, trust_device=trust_device)
        self.outbox.flush()
        if not trust_device:
            self.scheduler.pool.offload.clear()

    def _answer_exact_repeats(self) -> None:
        """Gives each prompt that is cached to its end its first token, from its stored last hidden state."""
        hidden_states = {}
        for sequence, lease in self.scheduler.leases.items():
            if lease.last_hidden_state and not sequence.remaining:
                hidden_states[sequence] = np.frombuffer(lease.last_hidden_state, _HIDDEN_STATE_DTYPE)
        if hidden_states:
            logits = self._runner.logits(np.stack(list(hidden_states.values())))
            self._end_all(self._append_tokens(dict(zip(hidden_states, logits, strict=True))))

    def _compute(self, schedule: Schedule) -> None:
        """Runs the scheduled tokens through the model, samples the next ones, and publishes the new KV."""
        leases = self.scheduler.leases
        chunks = {sequence: sequence.next_chunk(tokens, leases[sequence]) for sequence, tokens in schedule.items()}
        started = time.monotonic()
        pending = self._runner.submit(Batch(list(chunks.values())))
        self.outbox.flush()  # The event loop sends the last step's text while the device computes this step.
        output = pending.result()
        self.scheduler.record_step(schedule, time.monotonic() - started)

        sampled = [sequence for sequence, chunk in chunks.items() if chunk.wants_logits]
        hidden_states = dict(zip(sampled, output.last_hidden_states, strict=True))
        endings = self._append_tokens(dict(zip(sampled, output.results, strict=True)))
        for sequence, chunk in chunks.items():
            self._commit(sequence, chunk, leases[sequence], hidden_states.get(sequence))
        self._end_all(endings)

    def _commit(
        self, sequence: EngineSequence, chunk: SequenceChunk, lease: Lease, last_hidden_state: Floats | None
    ) -> None:
        """Publishes a computed chunk to the cache: at once in prefill, and at each full page in decode."""
        end = sequence.computed = chunk.end
        if last_hidden_state is not None and end == sequence.prompt_length:
            lease.commit(sequence.tokens, end, last_hidden_state.astype(_HIDDEN_STATE_DTYPE).tobytes())
        elif not chunk.wants_logits or end % PAGE_SIZE == 0:
            lease.commit(sequence.tokens, end)
        if end in sequence.checkpoint_positions:
            self.scheduler.take_checkpoint(sequence, lease)

    def _append_tokens(self, results: dict[EngineSequence, Floats | int]) -> dict[EngineSequence, _Ending]:
        """Gives each sequence its next token, and returns the endings of those that have finished or failed.

        A reply's first token is sent at once. Later ones wait until the next step is under way, or a sequence ends.
        """
        endings: dict[EngineSequence, _Ending] = {}
        has_first_token = any(len(sequence.tokens) == sequence.prompt_length for sequence in results)
        for sequence, result in results.items():
            try:
                sequence.tokens.append(sequence.decoder.advance(result, sequence.prefilled))
            except RequestError as error:
                endings[sequence] = error
            if sequence.decoder.ending:
                endings[sequence] = sequence.decoder.ending
        if has_first_token:
            self.outbox.flush(urgent=True)
        return endings

    def _end_all(self, endings: dict[EngineSequence, _Ending]) -> None:
        for sequence, ending in endings.items():
            self._end(sequence, ending)
        if endings:
            self.outbox.flush()

    def _end(self, sequence: EngineSequence, ending: _Ending, *, trust_device: bool = True) -> None:
        """Returns a sequence's pages to the cache before it sends the ending, so that the next request finds them."""
        try:
            self.scheduler.remove(sequence, used=trust_device, checkpoint=trust_device)
        finally:
            sequence.decoder.emit(ending)
