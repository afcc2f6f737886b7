"""Runs one model's sequences, a step at a time."""

import numpy as np

from preheat.backends.embedded.models.base import Model
from preheat.backends.embedded.scheduler import Scheduler
from preheat.backends.embedded.sequence import Sequence
from preheat.devices.base import PAGE_SIZE, AnyStore, Floats, Span
from preheat.errors import RequestError


class Engine:
    def __init__(self, model: Model, store: AnyStore, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._model = model
        self._store = store

    def step(self) -> bool:
        """Returns whether there was anything to do."""
        sequences = list(self.scheduler)
        for sequence in sequences:
            if sequence.cancelled:
                self.scheduler.remove(sequence)
        self.scheduler.admit()
        self._answer_repeats()
        if plan := self.scheduler.plan():
            self._compute(plan)
        return bool(sequences)

    def fail_all(self, error: RequestError) -> None:
        for sequence in self.scheduler:
            self._end(sequence, error)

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
        output = self._model.forward(spans, self._store)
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
            sequence.tokens.append(sequence.reply.advance(logits, sequence.usage))
        except RequestError as error:
            self._end(sequence, error)
        else:
            if sequence.reply.ending:
                self.scheduler.remove(sequence)
                sequence.reply.emit(sequence.reply.ending)

    def _end(self, sequence: Sequence, error: RequestError) -> None:
        try:
            self.scheduler.remove(sequence)
        finally:
            sequence.reply.emit(error)
