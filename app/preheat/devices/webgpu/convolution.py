"""Short convolutions on the GPU."""

from preheat.devices.uniform import UnsupportedSpec
from preheat.devices.webgpu.context import WORD_BYTES, Buffer, BufferSlice, Context, KernelCache
from preheat.devices.webgpu.tensors import GpuTensor, Scratch, ceil_div
from preheat.kv_spec import ConvolutionSpec

_CHANNELS_PER_WORKGROUP = 256


class ShortConvolutions:
    """Launches the convolution layers of one store."""

    def __init__(self, context: Context, scratch: Scratch, spec: ConvolutionSpec, plan: Buffer) -> None:
        if spec.width % 4:
            raise UnsupportedSpec(f"a convolution is {spec.width} wide, and the GPU kernels need a multiple of 4")
        self._context = context
        self._scratch = scratch
        self._spec = spec
        self._plan = plan
        self._constants = {"WIDTH": spec.width, "TAPS": spec.taps, "STATE_QUADS": spec.state_bytes // (4 * WORD_BYTES)}
        self._kernels = KernelCache(context)

    def launch(self, inputs: GpuTensor, states: BufferSlice, taps: Buffer, rows: int) -> GpuTensor:
        """`states` holds the layer's part of every recurrent state."""
        spec = self._spec
        inputs.require_shape(rows, 3 * spec.width)
        if taps.size != (spec.taps + 1) * spec.width * WORD_BYTES:
            raise ValueError(f"a convolution's weights do not have the shape {(spec.taps + 1, spec.width)}")
        result = self._scratch.tensor(rows, spec.width)
        kernel = self._kernels.get(
            "short_conv", self._constants, self._plan, states, taps, inputs.buffer, result.buffer
        )
        self._context.enqueue(kernel.over(ceil_div(spec.width, _CHANNELS_PER_WORKGROUP), rows))
        return result
