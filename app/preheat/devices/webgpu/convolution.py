"""Short convolutions on the GPU, and the rolling buffers that are their recurrent state."""

import numpy as np

from preheat.devices.uniform import UniformSpec
from preheat.devices.webgpu.context import WORD_BYTES, Buffer, BufferSlice, Context, KernelCache
from preheat.devices.webgpu.tensors import GpuTensor, Scratch, ceil_div
from preheat.errors import DeviceError

_CHANNELS_PER_WORKGROUP = 256


class ShortConvolutions:
    """Launches the convolution layers of one store, and holds the state of each running sequence."""

    def __init__(
        self, context: Context, scratch: Scratch, shape: UniformSpec, plan: Buffer, max_sequences: int
    ) -> None:
        past_tokens, self._width = shape.recurrent.tensors[0]
        if self._width % 4:
            raise DeviceError(f"a convolution is {self._width} wide, and the GPU kernels need a multiple of 4")
        self._context = context
        self._scratch = scratch
        self._plan = plan
        self._taps = past_tokens + 1
        self._state_bytes = shape.spec.state_bytes
        self._rolling_buffers = context.allocate(max_sequences * self._state_bytes)
        self._layer_indices = {layer: context.integer(index) for layer, index in shape.recurrent_index.items()}
        self._constants = {"WIDTH": self._width, "TAPS": self._taps, "LAYERS": len(self._layer_indices)}
        self._kernels = KernelCache(context)

    def launch(self, inputs: GpuTensor, layer: int, taps: Buffer, rows: int) -> GpuTensor:
        inputs.require_shape(rows, 3 * self._width)
        if taps.size != (self._taps + 1) * self._width * WORD_BYTES:
            raise ValueError(f"a convolution's weights do not have the shape {(self._taps + 1, self._width)}")
        result = self._scratch.tensor(rows, self._width)
        buffers = (self._plan, inputs.buffer, self._rolling_buffers, self._layer_indices[layer])
        convolve = self._kernels.get("short_conv", self._constants, *buffers, taps, result.buffer)
        roll = self._kernels.get("roll_buffers", self._constants, *buffers)
        workgroups = ceil_div(self._width, _CHANNELS_PER_WORKGROUP)
        self._context.enqueue(convolve.over(workgroups, rows), roll.over(workgroups, rows))
        return result

    def read_state(self, state_index: int) -> bytes:
        state = BufferSlice(self._rolling_buffers, self._state_bytes, state_index * self._state_bytes)
        return self._context.read([state]).tobytes()

    def write_state(self, state_index: int, state: bytes) -> None:
        self._context.write(self._rolling_buffers, np.frombuffer(state, np.uint8), state_index * self._state_bytes)
