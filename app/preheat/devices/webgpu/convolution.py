"""Convolution layers on the GPU, and their rolling buffers."""

import numpy as np

from preheat.devices.base import MAX_SEQUENCES, Convolution, ConvolutionShape
from preheat.devices.webgpu.context import Buffer, Context, Kernel, Source
from preheat.devices.webgpu.tensors import GpuTensor, Scratch


class Convolver:
    def __init__(self, context: Context, scratch: Scratch, shape: ConvolutionShape, plan: Buffer) -> None:
        self._context = context
        self._shape = shape
        self._plan = plan
        self._buffers = context.allocate(MAX_SEQUENCES * shape.state_bytes)
        self._result = scratch.tensor("attended", 0, shape.width)
        self._kernels: dict[int, tuple[Kernel, Kernel]] = {}

    def run(self, inputs: GpuTensor, convolution: Convolution[Buffer]) -> GpuTensor:
        context, shape = self._context, self._shape
        if convolution.layer not in self._kernels:
            constants = {"WIDTH": shape.width, "TAPS": shape.taps, "LAYERS": shape.layers}
            common = (
                self._plan,
                inputs.buffer,
                self._buffers,
                context.constant(np.array([convolution.layer], np.uint32)),
            )
            self._kernels[convolution.layer] = (
                context.kernel("short_conv", constants, *common, convolution.taps, self._result.buffer),
                context.kernel("roll_buffers", constants, *common),
            )
        context.enqueue(*(own.over(-(-shape.width // 256), inputs.rows) for own in self._kernels[convolution.layer]))
        return self._result._replace(rows=inputs.rows)

    def read(self, slot: int) -> bytes:
        size = self._shape.state_bytes
        return self._context.read([Source(self._buffers, size, slot * size)]).tobytes()

    def write(self, slot: int, state: bytes) -> None:
        self._context.write(self._buffers, np.frombuffer(state, np.uint8), slot * self._shape.state_bytes)
