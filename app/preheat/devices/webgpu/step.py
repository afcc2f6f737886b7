"""The operations of one step that read or write the store."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from preheat.devices.base import Attention, Batch, Convolution, ModelOutput, Step
from preheat.devices.webgpu.context import Buffer, Commands
from preheat.devices.webgpu.linear import GpuMatrix
from preheat.devices.webgpu.tensors import GpuTensor, download

if TYPE_CHECKING:
    from preheat.devices.webgpu.store import GpuStore


class Recording(NamedTuple):
    """A step of streams, recorded again while it ran. Launching one takes longer than a small model does to run it."""

    outline: tuple[object, ...]
    """All that its launches depend on. The rest is in the plan, which the kernels read."""
    results: Sequence[GpuTensor]
    commands: Commands


class GpuStep(Step[GpuTensor, GpuMatrix, Buffer]):
    def __init__(self, store: "GpuStore", batch: Batch) -> None:
        self._store = store
        self._enqueue = store.context.enqueue
        self._rows = len(batch.tokens)
        self._picks = len(batch.picks)
        self._batch = batch
        self._hidden: Buffer = None
        self._plan = store.planner.plan(batch)
        self._outline = (self._rows, self._picks, bool(batch.draws), self._plan.wide, self._plan.narrow)
        store.context.write(store.plan, np.frombuffer(self._plan.words, np.uint8))
        store.context.submitted = []

    def repeat(self) -> ModelOutput | None:
        recording, self._store.recording = self._store.recording, None
        if recording is None or recording.outline != self._outline:
            return None
        self._store.context.replay(recording.commands)
        return self._collect(recording.results)

    def embed(self, table: GpuMatrix) -> GpuTensor:
        hidden = self._store.scratch.tensor("hidden", self._rows, table.inputs)
        self._hidden = hidden.buffer
        for slab in table.slabs:
            constants = {
                "BF16": table.bf16,
                "WIDTH": table.inputs,
                "TOKENS": slab.outputs,
                "FIRST_TOKEN": slab.first,
            }
            self._enqueue(self._store.planned("embed", constants, slab.weights, hidden.buffer).over(self._rows))
        return hidden

    def attend(self, qkv: GpuTensor, attention: Attention[Buffer]) -> GpuTensor:
        store, shape = self._store, self._store.shape
        lanes = store.shard_heads * (shape.group + 2) * shape.head_size // 8
        for kernels in store.attention_kernels(qkv, attention):
            self._enqueue(kernels.cache.over(-(-lanes // 64), self._rows))
            for kernel, grid in ((kernels.wide, self._plan.wide), (kernels.narrow, self._plan.narrow)):
                if grid.tiles:
                    self._enqueue(kernel.over(grid.tiles, store.shard_heads, grid.parts))
        self._enqueue(store.merge.over(shape.heads, self._rows))
        return GpuTensor(store.attended.buffer, self._rows, store.attended.width)

    def convolve(self, inputs: GpuTensor, convolution: Convolution[Buffer]) -> GpuTensor:
        assert self._store.convolver
        return self._store.convolver.run(inputs, convolution)

    def pick(self, x: GpuTensor) -> GpuTensor:
        if self._picks == self._rows:
            return x._replace(is_pick=True)
        role = "picked" if x.buffer is self._hidden else "picked mixture"
        picked = self._store.scratch.tensor(role, self._picks, x.width, is_pick=True)
        kernel = self._store.planned("select_rows", {"WIDTH": x.width}, x.buffer, picked.buffer)
        self._enqueue(kernel.over(self._picks))
        return picked

    def finish(self, picked: tuple[GpuTensor, GpuTensor] | None) -> ModelOutput:
        store = self._store
        if picked and self._batch.draws:
            last, logits = picked
            sample = store.planned("sample", {"WIDTH": logits.stride}, logits.buffer, store.tokens)
            self._enqueue(sample.over(self._picks))
            picked = (last, GpuTensor(store.tokens, 1, self._picks))
        return self._collect(picked or ())

    def _collect(self, results: Sequence[GpuTensor]) -> ModelOutput:
        store, batch = self._store, self._batch

        def record_next() -> None:
            commands = store.context.record(store.context.submitted, meanwhile=batch.meanwhile)
            store.recording = Recording(self._outline, results, commands)

        are_streams = self._picks == self._rows
        downloaded = download(store.context, results, record_next if are_streams else batch.meanwhile)
        if not batch.draws:
            return ModelOutput(*map(list, downloaded))
        activations, tokens = downloaded
        return ModelOutput(list(activations), tokens[0].view(np.uint32).tolist())
