"""Activations on the GPU, in buffers that every step reuses."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from preheat.devices.base import MAX_SEQUENCES, Floats
from preheat.devices.webgpu.context import Buffer, Context, Source

TILE_ROWS = 64  # matmul.wgsl's


class GpuTensor(NamedTuple):
    """[rows, width] float32. The buffer has room for whole tiles; rows past `rows` hold anything."""

    buffer: Buffer
    rows: int
    width: int
    is_pick: bool = False
    """Whether it has a row for each sequence at most, rather than for each token."""

    @property
    def stride(self) -> int:
        return -(-self.width // 4) * 4


def download(
    context: Context, tensors: Sequence[GpuTensor], meanwhile: Callable[[], None] | None = None
) -> list[Floats]:
    data = context.read([Source(own.buffer, own.rows * own.stride * 4) for own in tensors], meanwhile).view(np.float32)
    results = []
    for own in tensors:
        results.append(data[: own.rows * own.stride].reshape(own.rows, own.stride)[:, : own.width])
        data = data[own.rows * own.stride :]
    return results


class Scratch:
    def __init__(self, context: Context, max_rows: int) -> None:
        self._context = context
        self._max_rows = max_rows
        self._buffers: dict[tuple[str, int, bool], Buffer] = {}

    def tensor(self, role: str, rows: int, width: int, *, is_pick: bool = False) -> GpuTensor:
        """The same role and width always get the same buffer, so kernels can stay bound to it."""
        key = (role, width, is_pick)
        if key not in self._buffers:
            capacity = -(-(MAX_SEQUENCES if is_pick else self._max_rows) // TILE_ROWS) * TILE_ROWS
            self._buffers[key] = self._context.allocate(capacity * GpuTensor(None, rows, width).stride * 4)
        return GpuTensor(self._buffers[key], rows, width, is_pick)
