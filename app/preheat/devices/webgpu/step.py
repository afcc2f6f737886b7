"""The GPU's operations that depend on the batch, and the recording of a step for replay."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from preheat.devices.base import AnyStep, Norm, PendingRead, Recording, Step
from preheat.devices.batch import Batch
from preheat.devices.webgpu.context import Buffer
from preheat.devices.webgpu.linear import GpuMatrix
from preheat.devices.webgpu.tensors import Download, GpuTensor, row_stride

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
        self.shape_key = (self._rows, self._logit_rows, bool(batch.sampling_steps), plan.prefill, plan.decode)
        """Two steps of one model with equal keys have the same launches. All else about a batch is in its plan."""
        self.context.write(store.plan_buffer, np.frombuffer(plan.words, np.uint8))
        # That write has submitted any page moves from between the steps, which a recording must not repeat.
        self.context.submitted = []

    def embed(self, table: GpuMatrix) -> GpuTensor:
        store = self._store
        result = self.scratch.tensor(self._rows, table.inputs)
        for slab in table.slabs:
            constants = {
                "BF16": table.is_bfloat16,
                "WIDTH": table.inputs,
                "TOKENS": slab.outputs,
                "FIRST_TOKEN": slab.first_output,
            }
            kernel = store.kernels.get("embed", constants, store.plan_buffer, slab.weights, result.buffer)
            self.context.enqueue(kernel.over(self._rows))
        return result

    def attention(self, qkv: GpuTensor, layer: int, head_norm: Norm[Buffer] | None = None) -> GpuTensor:
        return self._store.attention.launch(qkv, layer, head_norm, self._plan)

    def short_conv(self, inputs: GpuTensor, layer: int, taps: Buffer) -> GpuTensor:
        assert self._store.convolutions
        return self._store.convolutions.launch(inputs, layer, taps, self._rows)

    def select_rows(self, x: GpuTensor) -> GpuTensor:
        x.require_shape(self._rows, x.width)
        if self._logit_rows == self._rows:
            return x
        return self._launch_for_logit_rows("select_rows", x, x.width)

    def sample(self, logits: GpuTensor) -> GpuTensor:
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

    def record(self, results: Sequence[GpuTensor]) -> "GpuRecording":
        return GpuRecording(self, Download(self.context, results))


class GpuRecording(Recording):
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
        self._commands = self._context.finish(self._commands)

    def fits(self, step: AnyStep) -> bool:
        # The launches write to scratch buffers, which must not belong to a tensor by now.
        return isinstance(step, GpuStep) and step.shape_key == self._shape_key and self._scratch.is_idle

    def replay(self) -> PendingRead:
        self._context.run(self._commands)
        pending_read = self._download.start()
        self._commands = self._context.record(self._launches)
        return pending_read
