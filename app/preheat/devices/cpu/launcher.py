"""Runs a model on the CPU, on the caller's thread."""

from functools import partial

from preheat.devices.all_rows import forward_all_rows
from preheat.devices.base import AnyStore, Launcher, PendingRead, Stages
from preheat.devices.batch import Batch, ModelOutput, PendingOutput


class CpuLauncher(Launcher):
    """Computes a step only when its result is wanted, so that what the caller first hands to other threads overlaps."""

    def __init__(self, model: Stages, store: AnyStore) -> None:
        self._model = model
        self._store = store

    def submit(self, batch: Batch) -> PendingOutput:
        return PendingOutput(partial(self._compute, batch))

    def submit_all_rows(self, batch: Batch) -> PendingRead:
        return lambda: [forward_all_rows(self._model, self._store.begin_step(batch))]

    def _compute(self, batch: Batch) -> ModelOutput:
        model = self._model
        step = self._store.begin_step(batch)
        last_hidden_states = model.forward(model.embed(step), step)
        return ModelOutput(list(last_hidden_states), list(model.logits(last_hidden_states)))
