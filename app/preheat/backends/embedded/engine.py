"""Runs one model's sequences, a step at a time."""

import time
from enum import IntEnum

import numpy as np

from preheat.backends.embedded.models.base import Model
from preheat.backends.embedded.scheduler import Scheduler
from preheat.backends.embedded.sequence import Sequence
from preheat.backends.local.task import Ended
from preheat.devices.base import PAGE_SIZE, AnyStore, Floats, Span
from preheat.errors import RequestError

_SHARE_FOR_SAVING = 0.05
_SAVE_WITHIN = 1.0  # seconds
_MEASURED_ROWS = 64  # a smaller step tells little of the speed of prefill


class Progress(IntEnum):
    IDLE = 0
    WAITING = 1
    """For a lower tier."""
    WORKED = 2


class Engine:
    def __init__(self, model: Model, store: AnyStore, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._model = model
        self._store = store

    def step(self) -> Progress:
        started = time.monotonic()
        scheduler, pool = self.scheduler, self.scheduler.pool
        for sequence in scheduler:
            if sequence.cancelled:
                scheduler.remove(sequence)
        scheduler.admit()
        worked = scheduler.promote()
        self._answer_repeats()
        if plan := scheduler.plan():
            self._compute(plan)
        saved = self._save(time.monotonic() - started)
        if worked or plan or saved:
            return Progress.WORKED
        return Progress.WAITING if pool.unsaved or list(scheduler) else Progress.IDLE

    def fail_all(self, error: RequestError, *, save: bool) -> None:
        """Without `save`, this does not touch the device."""
        for sequence in self.scheduler:
            self._end(sequence, error, used=save)
        if not save:
            self.scheduler.pool.unsaved.clear()

    def _save(self, step_seconds: float) -> bool:
        """One run of pages in each step, more after a long one, and all that are overdue."""
        unsaved = self.scheduler.pool.unsaved
        deadline = time.monotonic() + step_seconds * _SHARE_FOR_SAVING
        moved = unsaved.advance()
        while (overdue := unsaved.lag > _SAVE_WITHIN) or time.monotonic() < deadline:
            if not unsaved.advance(wait=overdue):
                break
        return moved

    def _answer_repeats(self) -> None:
        """A prompt that is cached to its end gets its first token from its last activation."""
        running = self.scheduler.running
        repeats = {s: lease.activation for s, lease in running.items() if lease.activation and not s.remaining}
        if repeats:
            activations = np.stack([np.frombuffer(data, "<f4") for data in repeats.values()])
            for sequence, logits in zip(repeats, self._model.logits(activations), strict=True):
                self._advance(sequence, logits)

    def _compute(self, plan: dict[Sequence, int]) -> None:
        running = self.scheduler.running
        spans = [
            Span(
                s.tokens[s.computed : s.computed + length],
                s.computed,
                running[s].pages,
                length == s.remaining,
            )
            for s, length in plan.items()
        ]
        started = time.monotonic()
        output = self._model.forward(spans, self._store)
        if max(plan.values()) >= _MEASURED_ROWS:
            self.scheduler.pool.speeds.compute.record(sum(plan.values()), time.monotonic() - started)
        rows = zip(output.activations, output.logits, strict=True) if output else iter(())
        for sequence, span in zip(plan, spans, strict=True):
            sequence.computed = span.end
            activation, logits = next(rows) if span.wants_logits else (None, None)
            if span.end == sequence.prompt_length and activation is not None:
                running[sequence].commit(sequence.tokens, span.end, activation.astype("<f4").tobytes())
            elif logits is None or span.end % PAGE_SIZE == 0:
                running[sequence].commit(sequence.tokens, span.end)
            if logits is not None:
                self._advance(sequence, logits)

    def _advance(self, sequence: Sequence, logits: Floats) -> None:
        try:
            sequence.tokens.append(sequence.reply.advance(logits, sequence.prefilled))
        except RequestError as error:
            self._end(sequence, error)
        else:
            if sequence.reply.ending:
                self._end(sequence, sequence.reply.ending)

    def _end(self, sequence: Sequence, last: Ended | RequestError, *, used: bool = True) -> None:
        try:
            self.scheduler.remove(sequence, used=used)
        finally:
            sequence.reply.emit(last)
