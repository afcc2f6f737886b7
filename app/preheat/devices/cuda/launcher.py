"""Runs a model's layers from CUDA graphs, and samples on the card."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from preheat.devices.base import Launcher, Stages
from preheat.devices.batch import Batch, ModelOutput, PendingOutput
from preheat.devices.cuda.context import Replay, Tensor, cuda_errors
from preheat.devices.cuda.plan import Layout
from preheat.devices.cuda.sampling import launch_sampling, read_samples
from preheat.devices.cuda.step import CudaStep
from preheat.devices.cuda.store import CudaStore


class _Graph(NamedTuple):
    layout: Layout
    replay: Replay


class CudaLauncher(Launcher):
    """Pads each batch to one of a few sizes, and has a graph for each, which the first batch of that size captures.

    Launching a step's kernels one by one takes the host longer than the card needs for a short step. A graph's tensors
    are allocated when it is captured, so after the warm-up the layers need no further memory.
    """

    runs_ahead = True

    def __init__(self, model: Stages, store: CudaStore, graph_rows: Sequence[int], max_sequences: int) -> None:
        self._model = model
        self._store = store
        self._context = store.context
        self._graph_rows = graph_rows
        self._max_sequences = max_sequences
        self._graphs: dict[int, _Graph] = {}
        self._graph_memory = store.context.new_graph_memory()

    @cuda_errors
    def submit(self, batch: Batch) -> PendingOutput:
        context = self._context
        logit_rows = len(batch.logit_rows)
        last_hidden_states = self._run_layers(batch)[:logit_rows]
        logits = self._model.logits(last_hidden_states)
        steps = batch.sampling_steps
        results = launch_sampling(context, logits, steps, self._store.sampled_tokens) if steps else [logits]
        pending_read = context.start_download(last_hidden_states, *results)

        def collect() -> ModelOutput:
            hidden_rows, *arrays = pending_read()
            return ModelOutput(list(hidden_rows), read_samples(steps, arrays) if steps else list(arrays[0]))

        return PendingOutput(collect)

    def _run_layers(self, batch: Batch) -> Tensor:
        """Returns the last hidden states of the logit rows, followed by padding. The next step may overwrite them."""
        store = self._store
        rows = self._graph_rows[bisect_left(self._graph_rows, len(batch.tokens))]
        if graph := self._graphs.get(rows):
            store.upload_plan(batch, graph.layout)
            return graph.replay()

        layout = store.planner.layout(rows, min(rows, self._max_sequences))
        store.upload_plan(batch, layout)
        model, step = self._model, CudaStep(store, layout)

        def run_layers() -> Tensor:
            return model.forward(model.embed(step), step)

        last_hidden_states = run_layers()  # This compiles the kernels, which cannot be done during a capture.
        self._graphs[rows] = _Graph(layout, self._context.capture(run_layers, self._graph_memory))
        return last_hidden_states
