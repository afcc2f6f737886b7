"""Runs one model's sequences, a step at a time."""

import time
from enum import IntEnum

import numpy as np

from preheat.backends.embedded.models.base import Model
from preheat.backends.embedded.outbox import Outbox
from preheat.backends.embedded.scheduler import Scheduler
from preheat.backends.embedded.sequence import Sequence
from preheat.backends.local.task import Ended
from preheat.devices.base import PAGE_SIZE, AnyStore, Floats, Span
from preheat.errors import RequestError

_SHARE_FOR_SAVING = 0.05
# In seconds. Saving competes for the interpreter, and an agent's next request often follows at once.
_SAVE_WHEN_QUIET_FOR, _SAVE_ANYWAY_AFTER, _SAVE_WITHIN = 0.02, 0.25, 1.0
_LONGEST_SAVE = 0.02  # seconds for which streams wait, unless their steps take longer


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
        self._last_computed = 0.0
        self._is_saving = False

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
            self._last_computed = time.monotonic()
        is_quiet = time.monotonic() - self._last_computed > _SAVE_WHEN_QUIET_FOR
        is_due = self._is_saving or is_quiet or not pool.unsaved or pool.unsaved.lag > _SAVE_ANYWAY_AFTER
        if not plan or (is_due and pool.unsaved):
            self.outbox.flush()
        saved = is_due and self._save(time.monotonic() - started)
        self._is_saving = is_due and bool(pool.unsaved)
        if worked or plan or saved:
            return Progress.WORKED
        if self._is_saving or list(scheduler):
            return Progress.WAITING
        return Progress.RESTING if pool.unsaved else Progress.IDLE

    def fail_all(self, error: RequestError, *, save: bool) -> None:
        """Without `save`, this does not touch the device."""
        for sequence in self.scheduler:
            self._end(sequence, error, used=save)
        self.outbox.flush()
        if not save:
            self.scheduler.pool.unsaved.clear()

    def _save(self, step_seconds: float) -> bool:
        """One run of pages in each step, more after a long one, and yet more when they are overdue."""
        unsaved = self.scheduler.pool.unsaved
        is_overdue = unsaved.lag > _SAVE_WITHIN
        seconds = max(step_seconds, _LONGEST_SAVE) if is_overdue else step_seconds * _SHARE_FOR_SAVING
        deadline = time.monotonic() + seconds
        moved = unsaved.advance()
        while time.monotonic() < deadline and unsaved.advance(wait=is_overdue):
            pass
        if (shelf := self.scheduler.pool.shelf) and shelf.unsaved:
            shelf.save(unsaved)
        return moved

    def _answer_repeats(self) -> None:
        """A prompt that is cached to its end gets its first token from its last activation."""
        running = self.scheduler.running
        repeats = {s: lease.activation for s, lease in running.items() if lease.activation and not s.remaining}
        if repeats:
            activations = np.stack([np.frombuffer(data, "<f4") for data in repeats.values()])
            self._advance(dict(zip(repeats, self._model.logits(activations), strict=True)))

    def _compute(self, plan: dict[Sequence, int]) -> None:
        running = self.scheduler.running
        spans = [
            Span(s.next(n), s.computed, running[s].pages, n == s.remaining, s.reply.draw, s.slot)
            for s, n in plan.items()
        ]
        started = time.monotonic()
        output = self._model.forward(spans, self._store, self.outbox.flush)
        self.scheduler.record(plan, time.monotonic() - started)
        picked = [sequence for sequence, span in zip(plan, spans, strict=True) if span.wants_logits]
        activations = dict(zip(picked, output.activations, strict=True))
        for sequence, span in zip(plan, spans, strict=True):
            sequence.computed = span.end
            if span.end == sequence.prompt_length and span.wants_logits:
                running[sequence].commit(sequence.tokens, span.end, activations[sequence].astype("<f4").tobytes())
            elif not span.wants_logits or span.end % PAGE_SIZE == 0:
                running[sequence].commit(sequence.tokens, span.end)
            if span.end in sequence.cuts:
                self.scheduler.keep_state(sequence)
        self._advance(dict(zip(picked, output.results, strict=True)))

    def _advance(self, results: dict[Sequence, Floats | int]) -> None:
        """A first token or an end leaves at once. The others wait for the next step to be under way."""
        endings: dict[Sequence, Ended | RequestError] = {}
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
        for sequence, last in endings.items():
            self._end(sequence, last)
        if endings:
            self.outbox.flush()

    def _end(self, sequence: Sequence, last: Ended | RequestError, *, used: bool = True) -> None:
        try:
            self.scheduler.remove(sequence, used=used, is_sound=used)
        finally:
            sequence.reply.emit(last)
