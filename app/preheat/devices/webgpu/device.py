"""The device operations, on wgpu."""

import numpy as np

from preheat.devices.base import MAX_SEQUENCES, AttentionShape, Device, Floats, Norm, Weights
from preheat.devices.webgpu.context import Buffer, Context
from preheat.devices.webgpu.linear import GpuMatrix, Projector, load_matrix
from preheat.devices.webgpu.store import GpuStore
from preheat.devices.webgpu.tensors import GpuTensor, Scratch, download


class GpuDevice(Device[GpuTensor, GpuMatrix, Buffer]):
    kv_element_bytes = 2

    def __init__(self, context: Context) -> None:
        self.name = f"gpu ({context.name})"
        self.max_rows = 256 if context.is_software else 2048
        if not context.is_software:  # which compiles slowly, and is for tests
            self.warm_up_batches = (
                (1, 1),
                (2, 1),
                (4, 1),
                (8, 1),
                (16, 1),
                (MAX_SEQUENCES, 1),
                (1, 65),
                (MAX_SEQUENCES, 2),
            )
        self.context = context
        self.scratch = Scratch(context, self.max_rows)
        self._projector = Projector(context, self.scratch)

    def room_for_pages(self, parameters: int) -> None:
        """wgpu does not report free memory."""

    def matrix(self, weights: Weights, bias: Weights | None = None) -> GpuMatrix:
        return load_matrix(self.context, weights, bias, gated=False)

    def gated_matrix(self, weights: Weights, bias: Weights | None = None) -> GpuMatrix:
        return load_matrix(self.context, weights, bias, gated=True)

    def vector(self, weights: Weights) -> Buffer:
        return self.context.constant(weights.astype(np.float32))

    def store(self, shape: AttentionShape, pages: int) -> GpuStore:
        return GpuStore(self.context, self.scratch, shape, pages, self.max_rows)

    def linear(self, x: GpuTensor, matrix: GpuMatrix, norm: Norm[Buffer]) -> GpuTensor:
        role = "gated" if matrix.gated else "linear"
        result = self.scratch.tensor(role, x.rows, matrix.width, is_pick=x.is_pick)
        self._projector.project(result, x, matrix, norm)
        return result

    def add_linear(self, residual: GpuTensor, x: GpuTensor, matrix: GpuMatrix) -> None:
        self._projector.project(residual, x, matrix, None)

    def upload(self, rows: Floats) -> GpuTensor:
        tensor = self.scratch.tensor("picked", len(rows), rows.shape[1], is_pick=True)
        self.context.write(tensor.buffer, rows)
        return tensor

    def download(self, *tensors: GpuTensor) -> list[Floats]:
        return download(self.context, tensors)
