"""The GPU's operations that depend on the batch."""

from typing import TYPE_CHECKING

import numpy as np

from preheat.devices.base import DeltaNetWeights, Norm, Step
from preheat.devices.batch import Batch
from preheat.devices.webgpu.context import Buffer
from preheat.devices.webgpu.convolution import ShortConvolutions
from preheat.devices.webgpu.delta_net import DeltaNets
from preheat.devices.webgpu.matrices import GpuMatrix
from preheat.devices.webgpu.tensors import GpuTensor, row_stride

if TYPE_CHECKING:
    from preheat.devices.webgpu.store import GpuStore


class GpuStep(Step[GpuTensor, GpuMatrix, Buffer]):
    """Uploads the batch's plan, and then queues kernels that read it."""

    def __init__(self, store: "GpuStore", batch: Batch) -> None:
        self.context = store.context
        self.scratch = store.scratch
        self._store = store
        self._rows = len(batch.tokens)
        self._logit_rows = len(batch.logit_rows)
        self._plan = plan = store.planner.plan(batch)
        self.samples = plan.samples
        self._in_windows = store.windows.begin_step(batch.in_windows) if store.windows else None
        self.shape_key: tuple[object, ...] = (
            (plan.rows, plan.chunks, self._logit_rows, plan.samples, plan.prefill, plan.decode),
            self._in_windows.shape_key if self._in_windows else None,
        )
        """Two steps of one model with equal keys have the same launches. All else about a batch is in its plan."""
        self.context.write(store.plan_buffer, np.frombuffer(plan.words, np.uint8))
        # That write has submitted any page moves from between the steps, which a recording must not repeat.
        self.context.submitted = []

    def embed(self, table: GpuMatrix) -> GpuTensor:
        store = self._store
        result = self.scratch.tensor(self._rows, table.inputs)
        for slab in table.slabs:
            constants = {**table.constants, "TOKENS": slab.outputs, "FIRST_TOKEN": slab.first_output}
            kernel = store.kernels.get("embed", constants, store.plan_buffer, None, result.buffer, *slab.bindings)
            self.context.enqueue(kernel.over(self._rows))
        return result

    def attention(
        self, qkv: GpuTensor, layer: int, head_norm: Norm[Buffer] | None = None, *, queries_only: bool = False
    ) -> GpuTensor:
        if self._in_windows and layer not in self._store.spec.attention_layers:
            return self._in_windows.attention(qkv, layer, head_norm, queries_only=queries_only)
        return self._store.attention.launch(qkv, layer, head_norm, self._plan, queries_only=queries_only)

    def short_conv(self, inputs: GpuTensor, layer: int, taps: Buffer) -> GpuTensor:
        store = self._store
        assert isinstance(store.recurrent_layers, ShortConvolutions)
        return store.recurrent_layers.launch(inputs, store.recurrent_states.by_layer[layer], taps, self._rows)

    def delta_net(self, inputs: GpuTensor, gates: GpuTensor, layer: int, weights: DeltaNetWeights[Buffer]) -> GpuTensor:
        store = self._store
        assert isinstance(store.recurrent_layers, DeltaNets)
        return store.recurrent_layers.launch(inputs, gates, store.recurrent_states.by_layer[layer], weights, self._plan)

    def select_rows(self, x: GpuTensor) -> GpuTensor:
        x.require_shape(self._rows, x.width)
        if self._logit_rows == self._rows:
            return x
        return self._launch_for_logit_rows("select_rows", x, x.width)

    def sample(self, logits: GpuTensor) -> GpuTensor:
        """Overwrites the logits, and returns one column whose bits are the uint32 token of each row."""
        logits.require_shape(self._logit_rows, logits.width)
        return self._launch_for_logit_rows("sample", logits, 1)

    def _launch_for_logit_rows(self, shader: str, source: GpuTensor, result_width: int) -> GpuTensor:
        """Launches a kernel in which each workgroup makes one row of the result from the plan and the source."""
        store = self._store
        result = self.scratch.tensor(self._logit_rows, result_width)
        if result.rows:
            constants = {"WIDTH": row_stride(source.width)}
            kernel = store.kernels.get(shader, constants, store.plan_buffer, source.buffer, result.buffer)
            self.context.enqueue(kernel.over(result.rows))
        return result
