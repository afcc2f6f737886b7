"""Takes batches through a model on a device. It owns replay, sampling, warm-up and the overlap with the host."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from preheat.backends.embedded.models.base import Model
from preheat.cache import PagePool
from preheat.devices.base import AnyDevice, AnyStep, AnyStore, AnyTensor, Floats, PendingRead, Recording
from preheat.devices.batch import Batch, SamplingStep, SequenceChunk
from preheat.kv_layout import PAGE_SIZE, pages_for


class ModelOutput(NamedTuple):
    """The output of a step. Each field has an entry for every chunk that wanted logits, in the batch's order."""

    last_hidden_states: Sequence[Floats]
    results: Sequence[Floats | int]
    """Each is the chunk's logits, or its next token if the device has sampled that."""


class PendingOutput(NamedTuple):
    """A step that has been submitted."""

    result: Callable[[], ModelOutput]
    """Calling it waits until the step's KV is in its pages, and returns the output. Call it once."""


class Runner:
    """Runs one model on its store, one step at a time.

    Launching a decode step takes the host longer than a GPU needs to run it for a small model. So each decode step is
    recorded while it runs, and the next one is replayed from that recording if its batch has the same shape.
    """

    def __init__(self, model: Model, device: AnyDevice, store: AnyStore) -> None:
        self.store = store
        self._model = model
        self._device = device
        self._recording: Recording | None = None

    def submit(self, batch: Batch) -> PendingOutput:
        """Starts a step. Whatever the caller does before it asks for the result overlaps with the device's work."""
        if self._device.is_asynchronous:
            return self._launch(batch)
        # This device computes on the caller's thread. The caller goes first, so that what it hands to other threads
        # still overlaps with the step.
        return PendingOutput(lambda: self._launch(batch).result())

    def run(self, batch: Batch) -> ModelOutput:
        """Computes a step, for a caller that has nothing to do meanwhile."""
        return self.submit(batch).result()

    def logits(self, last_hidden_states: Floats) -> Floats:
        """Returns the logits that follow these rows, without running a layer."""
        [logits] = self._device.download(self._model.logits(self._device.upload(last_hidden_states)))
        return logits

    def warm_up(self) -> None:
        """Compiles kernels, and allocates scratch and staging memory, so that the first requests need not."""
        greedy = SamplingStep(self._model.vocabulary)
        for sequences, tokens in self._device.warm_up_batches:
            # Nothing reads these results, so all the rows may share one page.
            chunk = SequenceChunk([0] * tokens, 0, [0] * pages_for(tokens), wants_logits=True, sampling=greedy)
            self.run(Batch([chunk] * sequences))

        pages = range(min(self._model.cache_spec.row_layout.run_pages, self.store.pages))
        reads = [self.store.read_pages(pages, [PAGE_SIZE] * len(pages)) for _ in range(PagePool.COPIES_AHEAD)]
        for collect in reads:
            self.store.write_pages(pages, collect())

    def _launch(self, batch: Batch) -> PendingOutput:
        """Starts a step's operations: from the last step's recording if that fits, or else from the model's code."""
        step = self.store.begin_step(batch)
        samples = self._device.can_sample and bool(batch.sampling_steps)
        # A step that fails must leave no recording behind, so this one is put back only in `_collect`.
        recording, self._recording = self._recording, None
        if recording and recording.fits(step):
            pending_read = recording.replay()
        else:
            results = self._run_model(step, samples)
            pending_read = self._device.start_download(*results)
            recording = step.record(results) if batch.is_decode else None
        return PendingOutput(partial(self._collect, pending_read, recording, samples))

    def _run_model(self, step: AnyStep, samples: bool) -> tuple[AnyTensor, AnyTensor]:
        """Returns the tensors of the last hidden state, and of either the sampled tokens or the logits."""
        model = self._model
        last_hidden_state = model.forward(model.embed(step), step)
        logits = model.logits(last_hidden_state)
        return last_hidden_state, step.sample(logits) if samples else logits

    def _collect(self, pending_read: PendingRead, recording: Recording | None, samples: bool) -> ModelOutput:
        """Prepares the next replay while the device still works, and then waits for this step's output."""
        if recording:
            recording.finish()
        last_hidden_states, results = pending_read()
        self._recording = recording
        if samples:
            return ModelOutput(list(last_hidden_states), results[:, 0].view(np.uint32).tolist())
        return ModelOutput(list(last_hidden_states), list(results))
