"""The device operations, on NumPy."""

import numpy as np

from preheat.devices.base import AttentionShape, Device, Floats, Norm, Weights
from preheat.devices.cpu.cores import Cores
from preheat.devices.cpu.linear import CpuMatrix, rms_norm
from preheat.devices.cpu.store import CpuStore
from preheat.errors import OutOfDeviceMemory
from preheat.utils.memory import available_memory


class CpuDevice(Device[Floats, CpuMatrix, Floats]):
    name = "cpu"
    max_rows = 512
    kv_element_bytes = 4  # widening float16 at every step would cost more than the whole model

    def __init__(self) -> None:
        self._cores = Cores()

    def room_for_pages(self, parameters: int) -> int:
        return (available_memory() - parameters * 4) // 2

    def matrix(self, weights: Weights, bias: Weights | None = None) -> CpuMatrix:
        return CpuMatrix(self.vector(weights), None if bias is None else self.vector(bias))

    def gated_matrix(self, weights: Weights, bias: Weights | None = None) -> CpuMatrix:
        plain = self.matrix(weights, bias)
        return CpuMatrix(plain.weights, plain.bias, gated=True)

    def vector(self, weights: Weights) -> Floats:
        return weights.astype(np.float32)

    def store(self, shape: AttentionShape, pages: int) -> CpuStore:
        try:
            return CpuStore(shape, pages, self._cores)
        except MemoryError as error:
            raise OutOfDeviceMemory(str(error)) from error

    def linear(self, x: Floats, matrix: CpuMatrix, norm: Norm[Floats]) -> Floats:
        normed = rms_norm(x, norm.gain, norm.epsilon)
        result = np.empty((len(x), matrix.width), np.float32)

        def fill(own: slice) -> None:
            result[:, own] = matrix.columns(normed, own)

        self._cores.run(fill, self._cores.split(matrix.width))
        return result

    def add_linear(self, residual: Floats, x: Floats, matrix: CpuMatrix) -> None:
        def add(own: slice) -> None:
            residual[:, own] += matrix.columns(x, own)

        self._cores.run(add, self._cores.split(matrix.width))

    def upload(self, rows: Floats) -> Floats:
        return rows

    def download(self, *tensors: Floats) -> list[Floats]:
        return list(tensors)
