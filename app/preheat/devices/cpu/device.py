"""The CPU's weights, and its operations that treat every row alike."""

import numpy as np

from preheat.devices.base import Activation, AnyStore, Device, Floats, Norm, PendingRead, Stages, Weights
from preheat.devices.cpu.cores import Cores
from preheat.devices.cpu.launcher import CpuLauncher
from preheat.devices.cpu.linear import CpuMatrix, rms_norm
from preheat.devices.cpu.store import CpuStore
from preheat.errors import OutOfDeviceMemory
from preheat.kv_spec import CacheSpec
from preheat.utils.memory import available_memory

_FLOAT32_BYTES = 4


class CpuDevice(Device[Floats, CpuMatrix, Floats]):
    """A device whose tensors are NumPy arrays, and whose operations return when they are done."""

    name = "cpu"
    max_batch_tokens = 512
    max_sequences = 64
    weight_bytes = _FLOAT32_BYTES
    kv_element_bytes = _FLOAT32_BYTES  # Widening float16 at every step would cost more than the whole model.

    def __init__(self) -> None:
        self._cores = Cores()

    def room_for_pages(self, parameters: int) -> int:
        """Offers half of the memory that is free beside the weights."""
        return (available_memory() - parameters * self.weight_bytes) // 2

    def matrix(self, weights: Weights, bias: Weights | None = None, *, gated: bool = False) -> CpuMatrix:
        return CpuMatrix(self.vector(weights), None if bias is None else self.vector(bias), gated)

    def vector(self, weights: Weights) -> Floats:
        return weights.astype(np.float32)

    def store(self, spec: CacheSpec, pages: int) -> CpuStore:
        try:
            return CpuStore(spec, pages, self.max_sequences, self._cores)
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

    def rms_norm(self, x: Floats, norm: Norm[Floats]) -> Floats:
        return rms_norm(x, norm.gain, norm.epsilon)

    def add(self, left: Floats, right: Floats) -> Floats:
        _require_one_shape(left, right)
        return left + right

    def multiply(self, left: Floats, right: Floats) -> Floats:
        _require_one_shape(left, right)
        return left * right

    def upload(self, rows: Floats) -> Floats:
        return rows.copy()

    def start_download(self, *tensors: Floats) -> PendingRead:
        return lambda: list(tensors)


def _require_one_shape(left: Floats, right: Floats) -> None:
    """NumPy would broadcast where other devices cannot, and so hide a model's mistake."""
    if left.shape != right.shape:
        raise ValueError(f"tensors of the shapes {left.shape} and {right.shape} cannot be combined")
