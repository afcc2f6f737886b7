"""The GPU's weights, and its operations that treat every row alike."""

import numpy as np

from preheat.devices.base import (
    Activation,
    AnyStore,
    Device,
    Floats,
    MatrixWeights,
    Norm,
    PendingRead,
    Routing,
    Stages,
    Weights,
)
from preheat.devices.webgpu.arena import Arena
from preheat.devices.webgpu.context import WORD_BYTES, Buffer, Context, KernelCache
from preheat.devices.webgpu.experts import ExpertMixer, GpuExperts, load_experts
from preheat.devices.webgpu.launcher import GpuLauncher
from preheat.devices.webgpu.linear import Projector, require_gain
from preheat.devices.webgpu.matrices import GpuMatrix, load_matrix
from preheat.devices.webgpu.store import GpuStore
from preheat.devices.webgpu.tensors import Download, GpuTensor, Scratch, ceil_div, row_stride
from preheat.errors import DeviceError
from preheat.kv_spec import CacheSpec
from preheat.utils.units import MIB

_WORKGROUP_COLUMNS = 256  # in elementwise.wgsl and reorder_columns.wgsl


class GpuDevice(Device[GpuTensor, GpuMatrix, Buffer, GpuExperts]):
    """A device whose operations queue WGSL kernels. Each writes to a scratch buffer that none of its inputs is in."""

    max_sequences = 64
    weight_bytes = 2
    keeps_weights_packed = True
    kv_element_bytes = 2

    def __init__(self, context: Context) -> None:
        self.name = f"gpu ({context.name})"
        if context.is_software:
            # A software adapter is for tests. It compiles slowly, so it keeps the default warm-up.
            self.max_batch_tokens = 256
        else:
            # With 2,048 rows, a large model's activations take over 128 MiB, which is all that some adapters can bind.
            self.max_batch_tokens = 2048 if context.binding_limit >= 256 * MIB else 512
            decodes = [(sequences, 1) for sequences in (1, 2, 4, 8, 16, self.max_sequences)]
            self.warm_up_batches = (*decodes, (1, 65), (self.max_sequences, 2))
        self.context = context
        self.scratch = Scratch(context, self.max_batch_tokens)
        self._projector = Projector(context, self.scratch)
        self._mixer = ExpertMixer(context, self.scratch, self.max_batch_tokens)
        self._kernels = KernelCache(context)
        self._scalars: dict[float, Buffer] = {}
        self._weight_arena = Arena(context)

    def room_for_pages(self, weight_bytes: int) -> None:
        """Returns None, since wgpu does not report free memory."""

    def expect_weights(self, weight_bytes: int) -> None:
        self._weight_arena = Arena(self.context, weight_bytes)

    def matrix(self, weights: MatrixWeights, bias: Weights | None = None, *, gated: bool = False) -> GpuMatrix:
        return load_matrix(self._weight_arena, weights, bias, gated=gated)

    def experts(self, gate_and_up: MatrixWeights, down: MatrixWeights, count: int) -> GpuExperts:
        # Experts change kernels at more rows than any other layer does, so the warm-up needs a full batch too.
        full_batch = (self.max_sequences, self.max_batch_tokens // self.max_sequences)
        if not self.context.is_software and full_batch not in self.warm_up_batches:
            self.warm_up_batches = (*self.warm_up_batches, full_batch)
        return load_experts(self._weight_arena, gate_and_up, down, count)

    def vector(self, weights: Weights) -> Buffer:
        return self.context.constant(weights.astype(np.float32))

    def store(self, spec: CacheSpec, pages: int, states: int = 0, window_pages: int = 0) -> GpuStore:
        return GpuStore(
            self.context, self.scratch, spec, pages, states, window_pages, self.max_batch_tokens, self.max_sequences
        )

    def launcher(self, model: Stages, store: AnyStore) -> GpuLauncher:
        assert isinstance(store, GpuStore)
        return GpuLauncher(model, store)

    def linear(
        self,
        x: GpuTensor,
        matrix: GpuMatrix,
        norm: Norm[Buffer] | None = None,
        activation: Activation | None = None,
        residual: GpuTensor | None = None,
    ) -> GpuTensor:
        return self._projector.launch(x, matrix, norm, activation, residual)

    def mix_experts(
        self, x: GpuTensor, router_logits: GpuTensor, experts: GpuExperts, routing: Routing, residual: GpuTensor
    ) -> GpuTensor:
        return self._mixer.launch(x, router_logits, experts, routing, residual)

    def rms_norm(self, x: GpuTensor, norm: Norm[Buffer]) -> GpuTensor:
        if x.width % 4:
            raise DeviceError(f"a norm is {x.width} wide, and the GPU kernel needs a multiple of 4")
        require_gain(norm, x.width)
        result = self.scratch.tensor(x.rows, x.width)
        if x.rows:
            constants = {"WIDTH": x.width, "EPSILON": norm.epsilon}
            kernel = self._kernels.get("rms_norm", constants, x.buffer, norm.gain, result.buffer)
            self.context.enqueue(kernel.over(x.rows))
        return result

    def add(self, left: GpuTensor, right: GpuTensor) -> GpuTensor:
        right.require_shape(left.rows, left.width)
        return self._elementwise("ADD", left, right.buffer, right.width)

    def multiply(self, left: GpuTensor, right: GpuTensor) -> GpuTensor:
        right.require_shape(left.rows, 1 if right.width == 1 else left.width)
        return self._elementwise("MULTIPLY", left, right.buffer, right.width)

    def scale(self, x: GpuTensor, factor: float) -> GpuTensor:
        return self._elementwise("MULTIPLY", x, self._scalar(factor), 0)

    def soft_cap(self, x: GpuTensor, cap: float) -> GpuTensor:
        return self._elementwise("SOFT_CAP", x, self._scalar(cap), 0)

    def _scalar(self, value: float) -> Buffer:
        """Returns a buffer that holds the value. As a shader's parameter, each layer's would cost a compilation."""
        if value not in self._scalars:
            self._scalars[value] = self.context.constant(np.full(4, value, np.float32))
        return self._scalars[value]

    def _elementwise(self, operation: str, left: GpuTensor, right: Buffer, right_width: int) -> GpuTensor:
        """Launches an operation of elementwise.wgsl. A `right_width` of 0 stands for one value for all rows."""
        result = self.scratch.tensor(left.rows, left.width)
        if left.rows:
            constants = {
                operation: True,
                "WIDTH": row_stride(left.width),
                "RIGHT_WIDTH": row_stride(right_width),
                "BROADCAST": right_width <= 1,
            }
            kernel = self._kernels.get("elementwise", constants, left.buffer, right, result.buffer)
            self.context.enqueue(kernel.over(ceil_div(left.width, _WORKGROUP_COLUMNS), left.rows))
        return result

    def reorder_columns(self, x: GpuTensor, order: Buffer) -> GpuTensor:
        if order.size != x.width * WORD_BYTES:
            raise ValueError(f"an order has {order.size // WORD_BYTES} elements, where {x.width} are needed")
        result = self.scratch.tensor(x.rows, x.width)
        if x.rows:
            constants = {"WIDTH": x.width, "STRIDE": row_stride(x.width)}
            kernel = self._kernels.get("reorder_columns", constants, x.buffer, order, result.buffer)
            self.context.enqueue(kernel.over(ceil_div(x.width, _WORKGROUP_COLUMNS), x.rows))
        return result

    def upload(self, rows: Floats) -> GpuTensor:
        tensor = self.scratch.tensor(*rows.shape)
        if padding := row_stride(tensor.width) - tensor.width:
            rows = np.pad(rows, ((0, 0), (0, padding)))
        if tensor.rows:
            self.context.write(tensor.buffer, rows)
        return tensor

    def start_download(self, *tensors: GpuTensor) -> PendingRead:
        return Download(self.context, tensors).start()
