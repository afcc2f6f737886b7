"""Activations on the GPU, and the scratch buffers that hold them."""

import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from preheat.devices.base import Floats, PendingRead
from preheat.devices.webgpu.context import WORD_BYTES, Buffer, BufferSlice, Context, MappedBytes

TILE_ROWS = 64
"""matmul.wgsl computes this many rows in each workgroup."""


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def row_stride(width: int) -> int:
    """Returns how many floats lie between the starts of two rows. Kernels move floats in quads of four."""
    return ceil_div(width, 4) * 4


class GpuTensor:
    """Float32 values of the shape [rows, width]. The tensor owns its buffer for as long as it is alive.

    The buffer has room for whole tiles of rows and whole quads of columns. That padding may hold anything.
    """

    __slots__ = ("__weakref__", "buffer", "rows", "width")

    def __init__(self, buffer: Buffer, rows: int, width: int) -> None:
        self.buffer = buffer
        self.rows = rows
        self.width = width

    def require_shape(self, rows: int, width: int) -> None:
        """Raises unless the tensor has this shape. A kernel would read a wrong one without complaint."""
        if self.rows != rows or self.width != width:
            raise ValueError(f"a tensor has the shape {(self.rows, self.width)}, where {(rows, width)} is needed")


class Scratch:
    """Gives each new tensor a buffer that no living tensor owns.

    A buffer is free again as soon as Python drops its tensor, even if kernels that read it are still queued: the GPU
    runs them before any later kernel that writes to it. The first free buffer is always taken, so the same code gets
    the same buffers in every step, and finds its kernels bound already.
    """

    def __init__(self, context: Context, max_rows: int) -> None:
        self._context = context
        self._max_rows = ceil_div(max_rows, TILE_ROWS) * TILE_ROWS
        # For each width and capacity in rows: every buffer, and the tensor that had it last.
        self._owners: defaultdict[tuple[int, int], dict[Buffer, weakref.ref[GpuTensor]]] = defaultdict(dict)

    def tensor(self, rows: int, width: int) -> GpuTensor:
        """Returns a tensor whose contents are undefined."""
        if rows > self._max_rows:
            raise ValueError(f"a tensor has {rows} rows, and this device takes at most {self._max_rows}")
        # Logits are very wide, but have only a row for each sequence, so few rows get a small buffer.
        capacity = TILE_ROWS if rows <= TILE_ROWS else self._max_rows
        owners = self._owners[width, capacity]
        for buffer in owners:
            if owners[buffer]() is None:
                break
        else:
            buffer = self._context.allocate(capacity * row_stride(width) * WORD_BYTES)
        tensor = GpuTensor(buffer, rows, width)
        owners[buffer] = weakref.ref(tensor)
        return tensor

    @property
    def is_idle(self) -> bool:
        """This is true when no tensor is alive, so that every buffer may be overwritten."""
        for owners in self._owners.values():
            for owner in owners.values():
                if owner() is not None:
                    return False
        return True

    @property
    def allocated_bytes(self) -> int:
        return sum(buffer.size for owners in self._owners.values() for buffer in owners)


class Download:
    """Copies some tensors' buffers to the host. It does not keep the tensors alive, and can be started again."""

    def __init__(self, context: Context, tensors: Sequence[GpuTensor]) -> None:
        self._context = context
        self._shapes = [(tensor.rows, tensor.width) for tensor in tensors]
        self._sources = [
            BufferSlice(tensor.buffer, tensor.rows * row_stride(tensor.width) * WORD_BYTES)
            for tensor in tensors
            if tensor.rows
        ]

    def start(self) -> PendingRead:
        return partial(self._collect, self._context.start_read(self._sources))

    def _collect(self, wait: Callable[[], MappedBytes]) -> list[Floats]:
        with wait() as mapped:
            values = mapped.view(np.float32).copy()
        arrays = []
        start = 0
        for rows, width in self._shapes:
            stride = row_stride(width)
            arrays.append(values[start : start + rows * stride].reshape(rows, stride)[:, :width])
            start += rows * stride
        return arrays
