"""Runs one model's sequences, a step at a time, with continuous batching."""

import logging
import time
from collections import Counter
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from preheat.backends.embedded.chunking import Schedule
from preheat.backends.embedded.offload_pacer import OffloadPacer
from preheat.backends.embedded.outbox import Outbox
from preheat.backends.embedded.runner import Runner
from preheat.backends.embedded.scheduler import Scheduler
from preheat.backends.embedded.sequence import EngineSequence
from preheat.cache import Lease
from preheat.devices.base import Floats
from preheat.devices.batch import Batch, ChunkResult, PendingOutput, SequenceChunk
from preheat.errors import OutOfDeviceMemory, RequestError, Unavailable
from preheat.frontend.engine_request import SequenceFinished
from preheat.kv_layout import PAGE_SIZE

logger = logging.getLogger(__name__)

_Ending = SequenceFinished | RequestError
_HIDDEN_STATE_DTYPE = "<f4"  # This is how the cache stores a last hidden state.
# Where steps are shorter than this, a write to each stream in each step would take the host longer than the step.
_MIN_FLUSH_SECONDS = 0.004


class Progress(IntEnum):
    """What a step came to. The worker pauses for longer after a lower value."""

    IDLE = 0
    RESTING = 1
    """The engine has no sequences, but has pages or checkpoints still to offload."""
    WAITING = 2
    """The engine is waiting for a lower tier."""
    WORKED = 3


class _Flight(NamedTuple):
    """A step that has been submitted, and whose result has not been read."""

    chunks: dict[EngineSequence, SequenceChunk]
    leases: dict[EngineSequence, Lease]
    """If a sequence's lease has been released since, the sequence has ended or been preempted, and ignores the step."""
    pending: PendingOutput
    submitted_at: float


class Engine:
    """Joins one model's scheduler and runner. Only the worker's thread calls it.

    Where the runner can, the engine submits each step before it reads the last one's result, so that the device never
    waits for the host. A reply that ends by itself has then had one step too many, whose token is dropped. That step
    writes only the reply's last token, and before any later use of the page, since a device works in order. It advances
    recurrent state by that token too, so the reply's checkpoint then lies after it.
    """

    def __init__(self, runner: Runner, scheduler: Scheduler, outbox: Outbox) -> None:
        self.scheduler = scheduler
        self.outbox = outbox
        self._runner = runner
        self._offload_pacer = OffloadPacer(scheduler.pool, runs_ahead=runner.runs_ahead)
        self._flight: _Flight | None = None
        self._last_result_at = 0.0
        self._last_flushed_at = 0.0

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
        else:
            self._finish_flight()
        scheduler.pool.end_deferrals(only_due=True)
        pacer.note_step(computed=bool(schedule), is_needed=scheduler.needs_offload)
        if not schedule or pacer.is_busy:
            # No next step is about to flush the outbox.
            self.outbox.flush()
        offloaded = False
        if not scheduler.followers_to_start():  # Otherwise their first tokens would wait for the turn.
            offloaded = pacer.offload(time.monotonic() - started, device_has_work=self._flight is not None)

        if loaded or schedule or offloaded:
            return Progress.WORKED
        if pacer.is_busy or list(scheduler):
            return Progress.WAITING
        return Progress.RESTING if scheduler.pool.has_unsaved or scheduler.pool.has_deferred else Progress.IDLE

    def fail_all(self, error: RequestError, *, trust_device: bool) -> None:
        """Ends every sequence with an error. Without `trust_device`, it reads nothing more from the device.

        With it, as at shutdown, the next steps offload all that the lower tiers should have.
        """
        self._flight = None
        for sequence in self.scheduler:
            self._end(sequence, error, trust_device=trust_device)
        self.outbox.flush()
        if trust_device:
            self.scheduler.pool.end_deferrals(only_due=False)
        else:
            self.scheduler.pool.abandon_offload()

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
        """Submits the scheduled tokens, and finishes the step before. It finishes this one too, unless it can wait."""
        leases = self.scheduler.leases
        chunks = {sequence: sequence.next_chunk(tokens, leases[sequence]) for sequence, tokens in schedule.items()}
        submitted_at = time.monotonic()
        try:
            pending = self._runner.submit(Batch(list(chunks.values())))
        except OutOfDeviceMemory as error:
            for sequence in schedule:
                sequence.state_position = None
            self._finish_flight()
            self._recover_memory(schedule, error)
            return
        for sequence, chunk in chunks.items():
            if sequence.state_position is not None:
                sequence.state_position = chunk.end
        self._finish_flight()
        # The event loop sends the last step's text while the device computes this step.
        if not self._runner.runs_ahead or submitted_at - self._last_flushed_at > _MIN_FLUSH_SECONDS:
            self._last_flushed_at = submitted_at
            self.outbox.flush()

        self._flight = _Flight(chunks, leases, pending, submitted_at)
        if self._runner.runs_ahead and _can_be_followed(self._flight):
            _mark_in_flight(self._flight)
        else:
            self._finish_flight()

    def _finish_flight(self) -> None:
        """Waits for the step in flight, if there is one. It appends the sampled tokens, and publishes the new KV."""
        flight, self._flight = self._flight, None
        if flight is None:
            return
        output = flight.pending.result()
        started = max(flight.submitted_at, self._last_result_at)
        self._last_result_at = time.monotonic()
        schedule = {sequence: len(chunk.tokens) for sequence, chunk in flight.chunks.items()}
        self.scheduler.record_step(schedule, self._last_result_at - started)
        if output.all_hidden_states is not None:
            self._score_prompts(flight, output.all_hidden_states)

        sampled = [sequence for sequence, chunk in flight.chunks.items() if chunk.wants_logits]
        hidden_states = dict(zip(sampled, output.last_hidden_states, strict=False))
        results = dict(zip(sampled, output.results, strict=True))
        running = [sequence for sequence in flight.chunks if not flight.leases[sequence].released]
        endings = self._append_tokens({sequence: results[sequence] for sequence in running if sequence in results})
        for sequence in running:
            sequence.land()
            self._commit(sequence, flight.chunks[sequence], flight.leases[sequence], hidden_states.get(sequence))
        self._end_all(endings)

    def _score_prompts(self, flight: _Flight, all_hidden_states: Floats) -> None:
        """Scores the prompts' tokens that follow a step's rows. After a preemption, some may be scored already."""
        chunk_rows = Batch(list(flight.chunks.values())).chunk_rows
        for (sequence, chunk), rows in zip(flight.chunks.items(), chunk_rows, strict=True):
            scores = sequence.unfinished_scores
            if scores is None or flight.leases[sequence].released:
                continue
            tokens = scores.next_tokens(chunk.end)
            first_row = rows.start + scores.position - chunk.start
            hidden_states = all_hidden_states[first_row : first_row + len(tokens)]
            try:
                scores.add(self._runner.score(hidden_states, tokens, scores.vocabulary, scores.top_count))
            except OutOfDeviceMemory:
                self._end(sequence, out_of_memory(), trust_device=False)
            except RequestError as error:
                self._end(sequence, error, trust_device=False)

    def _recover_memory(self, schedule: Schedule, error: OutOfDeviceMemory) -> None:
        """Makes the next step smaller than this one, for which the device had no memory: with less prefill if it can.

        Otherwise a sequence of the tenant that has the most in the step fails. The step may have advanced some of the
        others' recurrent state, so they are preempted, and resume from a checkpoint.
        """
        scheduler = self.scheduler
        has_shrunk = scheduler.chunker.shrink_steps(schedule)
        affected = [sequence for sequence in schedule if sequence in scheduler.running]
        sequences_by_tenant = Counter(sequence.tenant for sequence in affected)
        affected.sort(key=lambda sequence: sequences_by_tenant[sequence.tenant])
        failed = [] if has_shrunk else affected[-1:]
        logger.warning(
            "The device has no memory for a step of %d tokens, so it is made smaller, and %d requests fail: %s",
            sum(schedule.values()),
            len(failed),
            error,
        )
        for sequence in failed:
            self._end(sequence, out_of_memory(), trust_device=False)
        if scheduler.is_recurrent:
            for sequence in reversed(affected):
                if sequence not in failed:
                    scheduler.preempt(sequence)
        self.outbox.flush()

    def _commit(
        self, sequence: EngineSequence, chunk: SequenceChunk, lease: Lease, last_hidden_state: Floats | None
    ) -> None:
        """Publishes a computed chunk to the cache: at once in prefill, and at each full page in decode."""
        end = sequence.computed = chunk.end
        if last_hidden_state is not None and end == sequence.prompt_length:
            lease.commit(sequence.tokens, end, last_hidden_state.astype(_HIDDEN_STATE_DTYPE).tobytes())
        elif not chunk.wants_logits or end % PAGE_SIZE == 0:
            lease.commit(sequence.tokens, end)
        is_prefill = chunk.start < sequence.prompt_length or len(chunk.tokens) > 1
        if is_prefill and self.scheduler.checkpointer:
            self.scheduler.checkpointer.after_chunk(sequence, lease, chunk.start)

    def _append_tokens(self, results: dict[EngineSequence, ChunkResult]) -> dict[EngineSequence, _Ending]:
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


def out_of_memory() -> Unavailable:
    """Returns the error for a request that fails since the device's memory is full."""
    return Unavailable("The device ran out of memory. Try again, or lower --device-cache.", code="out_of_memory")


def _can_be_followed(flight: _Flight) -> bool:
    """Says whether the next step can be made without this one's result, which is so if no token of it is needed.

    Nor may it be made before a checkpoint of recurrent state has been taken at this one's end, or after a
    step that scores a prompt, in which the device samples nothing.
    """
    for sequence, chunk in flight.chunks.items():
        if chunk.is_scored or sequence.state_position in sequence.checkpoints.positions:
            return False
        if chunk.wants_logits:
            if chunk.sampling is None:
                return False  # The device then samples for no sequence.
            if not flight.leases[sequence].released and sequence.decoder.following_sampling_step is None:
                return False
    return True


def _mark_in_flight(flight: _Flight) -> None:
    """Tells each sequence what the step does for it, so that its next chunk follows on."""
    logit_row = 0
    for sequence, chunk in flight.chunks.items():
        if not flight.leases[sequence].released:
            sequence.in_flight = len(chunk.tokens)
            sequence.logit_row = logit_row if chunk.wants_logits else None
        logit_row += chunk.wants_logits
