"""Runs a model from CUDA graphs, and samples on the card."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import partial

from preheat.devices.all_rows import forward_all_rows
from preheat.devices.base import Launcher, PendingRead, Stages
from preheat.devices.batch import Batch, ModelOutput, PendingOutput, SamplingStep
from preheat.devices.cuda.context import Launches, Tensor, cuda_errors
from preheat.devices.cuda.plan import Layout
from preheat.devices.cuda.sampling import CudaSampler, read_samples
from preheat.devices.cuda.step import CudaStep
from preheat.devices.cuda.store import CudaStore


class CudaLauncher(Launcher):
    """Pads each batch to one of a few sizes, and has graphs for each, which the first batch of that size captures.

    Launching a step's kernels one by one takes the host longer than the card needs for a short step. One graph runs the
    layers, and a second the head and the sampling, so that a grammar's mask can be computed while the first runs. A
    graph's tensors are allocated when it is captured, so after the warm-up a usual step needs no further memory.
    """

    runs_ahead = True

    def __init__(self, model: Stages, store: CudaStore, graph_rows: Sequence[int], max_sequences: int) -> None:
        self._model = model
        self._store = store
        self._context = store.context
        self._graph_rows = graph_rows
        self._layouts = {rows: store.planner.layout(rows, min(rows, max_sequences)) for rows in graph_rows}
        self._sampler = CudaSampler(store.context, store.sampled_tokens)
        self._graph_memory = store.context.new_graph_memory()
        self._layer_graphs: dict[int, Launches] = {}
        self._sampling_graphs: dict[int, Launches] = {}
        self._max_sequences = max_sequences
        self._last_hidden_states: Tensor = None  # The layers leave them here, followed by padding.

    @cuda_errors
    def submit(self, batch: Batch) -> PendingOutput:
        layout = self._layouts[self._padded(len(batch.tokens))]
        self._store.upload_plan(batch, layout)
        self._replay(self._layer_graphs, layout.rows, partial(self._launch_layers, layout))

        last_hidden_states = self._last_hidden_states[: len(batch.logit_rows)]
        steps = batch.sampling_steps
        results = self._sample(steps) if steps else [self._model.logits(last_hidden_states)]
        hidden_states = [last_hidden_states] if any(chunk.wants_hidden_state for chunk in batch.chunks) else []
        pending_read = self._context.start_download(*hidden_states, *results)

        def collect() -> ModelOutput:
            arrays = pending_read()
            hidden_rows = list(arrays.pop(0)) if hidden_states else []
            return ModelOutput(hidden_rows, read_samples(steps, arrays) if steps else list(arrays[0]))

        return PendingOutput(collect)

    @cuda_errors
    def submit_all_rows(self, batch: Batch) -> PendingRead:
        """Uses no graph, but pads the batch all the same, since the kernels for those sizes are compiled already."""
        rows = len(batch.tokens)
        layout = self._layouts[self._padded(rows)]
        self._store.upload_plan(batch, layout)
        hidden_states = forward_all_rows(self._model, CudaStep(self._store, layout))
        return self._context.start_download(hidden_states[:rows].float())

    def _sample(self, steps: Sequence[SamplingStep]) -> list[Tensor]:
        """Runs the head and samples. Returns the tensors that `read_samples` needs."""
        rows = self._padded(len(steps))
        self._sampler.upload(steps, rows)
        if all(step.top_logprobs is None for step in steps):
            self._replay(self._sampling_graphs, rows, partial(self._launch_head, rows))
            return [self._store.sampled_tokens[: len(steps)]]
        # A graph keeps no logits, since each size would need memory of its own for them.
        return self._sampler.score(self._launch_head(rows), steps)

    def _launch_layers(self, layout: Layout) -> None:
        step = CudaStep(self._store, layout)
        result = self._model.forward(self._model.embed(step), step)
        if self._last_hidden_states is None:
            self._last_hidden_states = self._context.zeros(self._max_sequences, result.shape[1])
        self._last_hidden_states[: len(result)] = result

    def _launch_head(self, rows: int) -> Tensor:
        logits = self._model.logits(self._last_hidden_states[:rows])
        self._sampler.launch(logits)
        return logits

    def _replay(self, graphs: dict[int, Launches], rows: int, launch: Launches) -> None:
        """Runs the launches: from their graph if there is one, and else one by one, after which it captures them."""
        if rows in graphs:
            graphs[rows]()
        else:
            launch()  # This compiles the kernels, which cannot be done during a capture.
            graphs[rows] = self._context.capture(launch, self._graph_memory)

    def _padded(self, rows: int) -> int:
        return self._graph_rows[bisect_left(self._graph_rows, rows)]
