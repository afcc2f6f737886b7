"""Takes batches through a model on a device, and warms both up."""

import time
from collections.abc import Iterator, Sequence
from functools import partial

from preheat.backends.embedded.models.base import Model
from preheat.cache import PagePool
from preheat.devices.base import AnyDevice, AnyStore, Floats, PendingRead
from preheat.devices.batch import Batch, ModelOutput, PendingOutput, SamplingStep, ScoredToken, SequenceChunk
from preheat.kv_layout import PAGE_SIZE, pages_for

_MAX_SCORED_ROWS = 64  # Scoring holds the logits of only so many rows at a time.


class Runner:
    """Runs one model on its store, through the device's launcher."""

    def __init__(self, model: Model, device: AnyDevice, store: AnyStore) -> None:
        self.store = store
        self._model = model
        self._device = device
        self._launcher = device.launcher(model, store)
        self.runs_ahead = self._launcher.runs_ahead
        """If true, a step may be submitted before the last one's result is read."""
        self.measured_prefill: tuple[int, float] | None = None
        """The warm-up computed so many tokens of a prompt in so many seconds, on a device that warms up with one."""

    def submit(self, batch: Batch) -> PendingOutput:
        """Starts a step. Whatever the caller does before it asks for the result overlaps with the device's work."""
        if batch.is_scored:
            return PendingOutput(partial(self._collect_all_rows, batch, self._launcher.submit_all_rows(batch)))
        return self._launcher.submit(batch)

    def run(self, batch: Batch) -> ModelOutput:
        """Computes a step, for a caller that has nothing to do meanwhile."""
        return self.submit(batch).result()

    def logits(self, last_hidden_states: Floats) -> Floats:
        """Returns the logits that follow these rows, without running a layer."""
        [logits] = self._device.download(self._model.logits(self._device.upload(last_hidden_states)))
        return logits

    def score(
        self, last_hidden_states: Floats, tokens: Sequence[int], vocabulary: int, top_count: int
    ) -> Iterator[ScoredToken]:
        """Yields each token with the logprobs that follow its row, without running a layer."""
        device = self._device
        block_rows = min(_MAX_SCORED_ROWS, device.max_sequences)
        for start in range(0, len(tokens), block_rows):
            block = slice(start, start + block_rows)
            logits = self._model.logits(device.upload(last_hidden_states[block]))
            yield from device.score(logits, tokens[block], vocabulary, top_count)

    def _collect_all_rows(self, batch: Batch, pending_read: PendingRead) -> ModelOutput:
        """Finishes a step that ran only the layers. Its chunks get their logits, and are sampled on the host."""
        [all_hidden_states] = pending_read()
        last_hidden_states = all_hidden_states[batch.logit_rows]
        logits = list(self.logits(last_hidden_states)) if batch.logit_rows else []
        return ModelOutput(list(last_hidden_states), logits, all_hidden_states)

    def warm_up(self) -> None:
        """Compiles kernels, and allocates scratch and staging memory, so that the first requests need not."""
        device = self._device
        greedy = SamplingStep(self._model.vocabulary)
        for sequences, tokens in device.warm_up_batches:
            self.run(_batch_to_discard(sequences, tokens, greedy))
        self.run(_batch_to_discard(max(device.warm_up_batches)[0], 1, greedy._replace(top_logprobs=1)))
        if (1, device.max_batch_tokens) in device.warm_up_batches:
            started = time.monotonic()
            self.run(_batch_to_discard(1, device.max_batch_tokens, greedy))
            self.measured_prefill = (device.max_batch_tokens, time.monotonic() - started)

        self.store.copy_page(0, 1)
        pages = range(min(self._model.cache_spec.row_layout.run_pages, self.store.pages))
        reads = [self.store.read_pages(pages, [PAGE_SIZE] * len(pages)) for _ in range(PagePool.COPIES_AHEAD)]
        for collect in reads:
            self.store.write_pages(pages, collect())


def _batch_to_discard(sequences: int, tokens: int, sampling: SamplingStep) -> Batch:
    """Returns a batch whose results nothing reads, so that all its rows may share one page and one state."""
    table = [1] * pages_for(tokens)
    chunk = SequenceChunk([0] * tokens, 0, table, wants_logits=True, sampling=sampling, window_table=table)
    return Batch([chunk] * sequences)
