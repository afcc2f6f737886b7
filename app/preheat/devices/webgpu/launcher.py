"""Runs a model on the GPU, and replays decode steps from recordings."""

from functools import partial

import numpy as np

from preheat.devices.all_rows import forward_all_rows
from preheat.devices.base import Launcher, PendingRead, Stages
from preheat.devices.batch import Batch, ModelOutput, PendingOutput
from preheat.devices.webgpu.step import GpuStep
from preheat.devices.webgpu.store import GpuStore
from preheat.devices.webgpu.tensors import Download


class _Recording:
    """A step's launches, encoded again while the GPU runs them. wgpu can submit a command buffer only once."""

    def __init__(self, step: GpuStep, download: Download) -> None:
        self._context = step.context
        self._scratch = step.scratch
        self._shape_key = step.shape_key
        self._download = download
        self._context.submit()
        self._launches = tuple(self._context.submitted)
        self._commands = self._context.record(self._launches)

    def finish(self) -> None:
        """Does the slow part of preparing a replay, during which other threads can run. Call it once before each."""
        self._commands = self._context.finish(self._commands)

    def fits(self, step: GpuStep) -> bool:
        """Returns whether the launches would compute this step."""
        # The launches write to scratch buffers, which must not belong to a tensor by now.
        return step.shape_key == self._shape_key and self._scratch.is_idle

    def replay(self) -> PendingRead:
        """Launches the kernels for the step that has just begun, and starts to download the same results."""
        self._context.run(self._commands)
        pending_read = self._download.start()
        self._commands = self._context.record(self._launches)
        return pending_read


class GpuLauncher(Launcher):
    """Records each decode step while it runs, and replays the next from that recording if its batch has the same shape.

    Launching a decode step takes the host longer than a GPU needs to run it for a small model.
    """

    def __init__(self, model: Stages, store: GpuStore) -> None:
        self._model = model
        self._store = store
        self._recording: _Recording | None = None

    def submit(self, batch: Batch) -> PendingOutput:
        step = self._store.begin_step(batch)
        # A step that fails must leave no recording behind, so this one is put back only in `_collect`.
        recording, self._recording = self._recording, None
        if recording and recording.fits(step):
            pending_read = recording.replay()
        else:
            model = self._model
            last_hidden_states = model.forward(model.embed(step), step)
            logits = model.logits(last_hidden_states)
            download = Download(step.context, (last_hidden_states, step.sample(logits) if step.samples else logits))
            pending_read = download.start()
            recording = _Recording(step, download) if batch.is_decode else None
        return PendingOutput(partial(self._collect, pending_read, recording, step.samples))

    def submit_all_rows(self, batch: Batch) -> PendingRead:
        self._recording = None
        step = self._store.begin_step(batch)
        return Download(step.context, (forward_all_rows(self._model, step),)).start()

    def _collect(self, pending_read: PendingRead, recording: _Recording | None, samples: bool) -> ModelOutput:
        """Prepares the next replay while the device still works, and then waits for this step's output."""
        if recording:
            recording.finish()
        last_hidden_states, results = pending_read()
        self._recording = recording
        if samples:
            return ModelOutput(list(last_hidden_states), results[:, 0].view(np.uint32).tolist())
        return ModelOutput(list(last_hidden_states), list(results))
