"""Runs one model's sequences, a step at a time."""

import time
from enum import IntEnum

import numpy as np

from preheat.backends.embedded.models.base import Model
from preheat.backends.embedded.offload_pacer import OffloadPacer
from preheat.backends.embedded.outbox import Outbox
from preheat.backends.embedded.scheduler import Scheduler
from preheat.backends.embedded.sequence import EngineSequence
from preheat.devices.base import PAGE_SIZE, AnyStore, Floats, SequenceChunk
from preheat.errors import RequestError
from preheat.frontend.engine_request import SequenceFinished

_Endings = dict[EngineSequence, SequenceFinished | RequestError]


class Progress(IntEnum):
    IDLE = 0
    RESTING = 1
    """Before it saves pages."""
    WAITING = 2
    """For a lower tier."""
    WORKED = 3


class Engine:
    def __init__(self, model: Model, store: AnyStore, scheduler: Scheduler, outbox: Outbox) -> None:
        self.scheduler = scheduler
        self.outbox = outbox
        self._model = model
        self._store = store
        self._saver = OffloadPacer(scheduler.pool)

    def step(self) -> Progress:
        started = time.monotonic()
        scheduler, saver = self.scheduler, self._saver
        for sequence in scheduler:
            if sequence.cancelled:
                scheduler.remove(sequence)
        scheduler.admit()
        worked = scheduler.promote()
        self._answer_repeats()
        if plan := scheduler.plan(time.monotonic() - started):
            self._compute(plan)
        saver.note_step(computed=bool(plan))
        if not plan or saver.is_busy:
            self.outbox.flush()
        saved = saver.save(time.monotonic() - started)
        if worked or plan or saved:
            return Progress.WORKED
        if saver.is_busy or list(scheduler):
            return Progress.WAITING
        return Progress.RESTING if scheduler.pool.offload else Progress.IDLE

    def fail_all(self, error: RequestError, *, save: bool) -> None:
        """Without `save`, this does not touch the device."""
        for sequence in self.scheduler:
            self._end(sequence, error, used=save)
        self.outbox.flush()
        if not save:
            self.scheduler.pool.offload.clear()

    def _answer_repeats(self) -> None:
        """A prompt that is cached to its end gets its first token from its last activation."""
        running = self.scheduler.leases
        repeats = {
            s: lease.last_hidden_state for s, lease in running.items() if lease.last_hidden_state and not s.remaining
        }
        if repeats:
            activations = np.stack([np.frombuffer(data, "<f4") for data in repeats.values()])
            self._end_all(self._advance(dict(zip(repeats, self._model.logits(activations), strict=True))))

    def _compute(self, plan: dict[EngineSequence, int]) -> None:
        running = self.scheduler.leases
        spans = [
            SequenceChunk(s.next(n), s.computed, running[s].pages, n == s.remaining, s.reply.draw, s.slot)
            for s, n in plan.items()
        ]
        started = time.monotonic()
        output = self._model.forward(spans, self._store, self.outbox.flush)
        self.scheduler.record(plan, time.monotonic() - started)
        picked = [sequence for sequence, span in zip(plan, spans, strict=True) if span.wants_logits]
        activations = dict(zip(picked, output.activations, strict=True))
        endings = self._advance(dict(zip(picked, output.results, strict=True)))
        for sequence, span in zip(plan, spans, strict=True):
            sequence.computed = span.end
            if span.end == sequence.prompt_length and span.wants_logits:
                running[sequence].commit(sequence.tokens, span.end, activations[sequence].astype("<f4").tobytes())
            elif not span.wants_logits or span.end % PAGE_SIZE == 0:
                running[sequence].commit(sequence.tokens, span.end)
            if span.end in sequence.cuts:
                self.scheduler.keep_state(sequence, running[sequence])
        self._end_all(endings)

    def _advance(self, results: dict[EngineSequence, Floats | int]) -> _Endings:
        """A first token leaves at once. The others wait for the next step to be under way, or for an end."""
        endings: _Endings = {}
        has_first = any(len(sequence.tokens) == sequence.prompt_length for sequence in results)
        for sequence, result in results.items():
            try:
                sequence.tokens.append(sequence.reply.advance(result, sequence.prefilled))
            except RequestError as error:
                endings[sequence] = error
            if sequence.reply.ending:
                endings[sequence] = sequence.reply.ending
        if has_first:
            self.outbox.flush(urgent=True)
        return endings

    def _end_all(self, endings: _Endings) -> None:
        for sequence, last in endings.items():
            self._end(sequence, last)
        if endings:
            self.outbox.flush()

    def _end(self, sequence: EngineSequence, last: SequenceFinished | RequestError, *, used: bool = True) -> None:
        try:
            self.scheduler.remove(sequence, used=used, is_sound=used)
        finally:
            sequence.reply.emit(last)
