"""The CPU's weights, and its operations that treat every row alike."""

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
from preheat.devices.cpu.cores import Cores
from preheat.devices.cpu.experts import CpuExpert, mix_experts
from preheat.devices.cpu.launcher import CpuLauncher
from preheat.devices.cpu.linear import CpuMatrix, rms_norm
from preheat.devices.cpu.store import CpuStore
from preheat.devices.quantized import QuantizedWeights
from preheat.errors import OutOfDeviceMemory
from preheat.kv_spec import CacheSpec
from preheat.utils.memory import available_memory

_FLOAT32_BYTES = 4


class CpuDevice(Device[Floats, CpuMatrix, Floats, list[CpuExpert]]):
    """A device whose tensors are NumPy arrays, and whose operations return when they are done."""

    name = "cpu"
    max_batch_tokens = 512
    max_sequences = 64
    weight_bytes = _FLOAT32_BYTES
    keeps_weights_packed = False  # NumPy has no fast product of packed weights.
    kv_element_bytes = _FLOAT32_BYTES  # Widening float16 at every step would cost more than the whole model.

    def __init__(self) -> None:
        self._cores = Cores()

    def room_for_pages(self, weight_bytes: int) -> int:
        """Offers half of the memory that is free beside the weights."""
        return (available_memory() - weight_bytes) // 2

    def matrix(self, weights: MatrixWeights, bias: Weights | None = None, *, gated: bool = False) -> CpuMatrix:
        return CpuMatrix(_widened(weights), None if bias is None else self.vector(bias), gated)

    def experts(self, gate_and_up: MatrixWeights, down: MatrixWeights, count: int) -> list[CpuExpert]:
        pairs = zip(np.split(_widened(gate_and_up), count), np.split(_widened(down), count), strict=True)
        return [CpuExpert(CpuMatrix(first, None, gated=True), second) for first, second in pairs]

    def vector(self, weights: Weights) -> Floats:
        return weights.astype(np.float32)

    def store(self, spec: CacheSpec, pages: int, states: int = 0, window_pages: int = 0) -> CpuStore:
        try:
            return CpuStore(spec, pages, states, window_pages, self._cores)
        except MemoryError as error:
            raise OutOfDeviceMemory(str(error)) from error

    def launcher(self, model: Stages, store: AnyStore) -> CpuLauncher:
        return CpuLauncher(model, store)

    def linear(
        self,
        x: Floats,
        matrix: CpuMatrix,
        norm: Norm[Floats] | None = None,
        activation: Activation | None = None,
        residual: Floats | None = None,
    ) -> Floats:
        inputs = self.rms_norm(x, norm) if norm else x
        result = np.empty((len(x), matrix.result_width), np.float32)
        if residual is not None:
            _require_one_shape(result, residual)

        def fill(columns: slice) -> None:
            values = matrix.result_columns(inputs, columns, activation)
            if residual is None:
                result[:, columns] = values
            else:
                np.add(residual[:, columns], values, out=result[:, columns])

        self._cores.run(fill, self._cores.split(matrix.result_width))
        return result

    def mix_experts(
        self, x: Floats, router_logits: Floats, experts: list[CpuExpert], routing: Routing, residual: Floats
    ) -> Floats:
        _require_one_shape(x, residual)
        if router_logits.shape != (len(x), len(experts)):
            raise ValueError(f"router logits of the shape {router_logits.shape} do not fit {len(experts)} experts")
        return residual + mix_experts(x, router_logits, experts, routing)

    def rms_norm(self, x: Floats, norm: Norm[Floats]) -> Floats:
        return rms_norm(x, norm.gain, norm.epsilon)

    def add(self, left: Floats, right: Floats) -> Floats:
        _require_one_shape(left, right)
        return left + right

    def multiply(self, left: Floats, right: Floats) -> Floats:
        if right.shape != (len(left), 1):
            _require_one_shape(left, right)
        return left * right

    def scale(self, x: Floats, factor: float) -> Floats:
        return x * np.float32(factor)

    def soft_cap(self, x: Floats, cap: float) -> Floats:
        capped: Floats = np.tanh(x / cap) * cap
        return capped

    def reorder_columns(self, x: Floats, order: Floats) -> Floats:
        if order.shape != x.shape[1:]:
            raise ValueError(f"an order of the shape {order.shape} does not fit {x.shape[1]} columns")
        return x[:, order.astype(np.intp)]

    def upload(self, rows: Floats) -> Floats:
        return rows.copy()

    def start_download(self, *tensors: Floats) -> PendingRead:
        return lambda: list(tensors)


def _widened(weights: MatrixWeights) -> Floats:
    return weights.dequantized() if isinstance(weights, QuantizedWeights) else weights.astype(np.float32)


def _require_one_shape(left: Floats, right: Floats) -> None:
    """NumPy would broadcast where other devices cannot, and so hide a model's mistake."""
    if left.shape != right.shape:
        raise ValueError(f"tensors of the shapes {left.shape} and {right.shape} cannot be combined")
