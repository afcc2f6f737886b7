"""Gated DeltaNet layers on the GPU.

delta_net_convolve.wgsl makes the queries, keys and values of all rows at once. delta_rule.wgsl then takes each chunk's
tokens through its sequence's memory. In decode, a workgroup of it has a whole head, and finishes the layer. A prefill
is bound by the time of one token after another, so it spreads each head over several workgroups, and leaves the norm
to delta_net_norm.wgsl.
"""

from typing import NamedTuple

from preheat.devices.base import DeltaNetWeights
from preheat.devices.uniform import UnsupportedSpec
from preheat.devices.webgpu.context import WORD_BYTES, Buffer, BufferSlice, Context, KernelCache
from preheat.devices.webgpu.plan import Plan
from preheat.devices.webgpu.shaders import Constants
from preheat.devices.webgpu.tensors import GpuTensor, Scratch, ceil_div, row_stride
from preheat.kv_spec import DeltaNetSpec

_MAX_HEAD_SIZE = 128
_MAX_CONVOLUTION_LANES = 64


class _Tiling(NamedTuple):
    """How delta_rule.wgsl cuts up its work. Each number is lowered until it suits the heads' sizes."""

    column_quads: int
    """A workgroup has so many quads of the columns of a head's memory."""
    parts: int
    """So many lanes share each of those quads."""
    block: int
    """So many tokens are staged at once."""


_DECODE_TILING = _Tiling(column_quads=32, parts=8, block=1)
_PREFILL_TILING = _Tiling(column_quads=8, parts=8, block=8)


class _Rule(NamedTuple):
    """One variant of delta_rule.wgsl."""

    constants: Constants
    workgroups_per_head: int


class DeltaNets:
    """Launches the Gated DeltaNet layers of one store."""

    def __init__(self, context: Context, scratch: Scratch, spec: DeltaNetSpec, plan: Buffer) -> None:
        for size in (spec.key_size, spec.value_size):
            if size % 4 or size > _MAX_HEAD_SIZE:
                raise UnsupportedSpec(
                    f"a DeltaNet head has {size} dimensions, and the GPU kernels need a multiple of 4, "
                    f"up to {_MAX_HEAD_SIZE}"
                )
        self._context = context
        self._scratch = scratch
        self._spec = spec
        self._plan = plan
        self._kernels = KernelCache(context)
        key_quads = spec.key_size // 4
        lanes = _MAX_CONVOLUTION_LANES // key_quads * key_quads
        self._convolution_workgroups = ceil_div(spec.convolved_width // 4, lanes)
        self._convolution_constants = {
            **_key_and_state_constants(spec),
            "WIDTH": spec.convolved_width,
            "INPUT_WIDTH": spec.convolved_width + spec.value_width,
            "TAPS": spec.taps,
            "LANES": lanes,
        }
        self._decode_rule = _rule(spec, _DECODE_TILING)
        self._prefill_rule = _rule(spec, _PREFILL_TILING)

    def launch(
        self, inputs: GpuTensor, gates: GpuTensor, states: BufferSlice, weights: DeltaNetWeights[Buffer], plan: Plan
    ) -> GpuTensor:
        """`states` is the layer's buffer of recurrent states."""
        spec = self._spec
        inputs.require_shape(plan.rows, spec.convolved_width + spec.value_width)
        gates.require_shape(plan.rows, 2 * spec.value_heads)
        self._require_shapes(weights)
        convolved = self._scratch.tensor(plan.rows, spec.convolved_width)
        result = self._scratch.tensor(plan.rows, spec.value_width)

        buffers = (self._plan, states, weights.taps, inputs.buffer, convolved.buffer)
        convolve = self._kernels.get("delta_net_convolve", self._convolution_constants, *buffers)
        self._context.enqueue(convolve.over(self._convolution_workgroups, plan.rows))

        rule = self._decode_rule if plan.rows == plan.chunks else self._prefill_rule
        has_whole_heads = rule.workgroups_per_head == 1
        norm_constants = {
            "CONVOLVED_WIDTH": spec.convolved_width,
            "VALUE_HEADS": spec.value_heads,
            "VALUE_SIZE": spec.value_size,
            "EPSILON": weights.norm.epsilon,
        }
        norm_buffers = (inputs.buffer, weights.norm.gain)
        recur = self._kernels.get(
            "delta_rule",
            {**rule.constants, **norm_constants},
            self._plan,
            *(norm_buffers if has_whole_heads else (None, None)),
            result.buffer,
            convolved.buffer,
            gates.buffer,
            weights.decay,
            states,
        )
        self._context.enqueue(recur.over(rule.workgroups_per_head, spec.value_heads, plan.chunks))
        if not has_whole_heads:
            norm = self._kernels.get("delta_net_norm", norm_constants, None, *norm_buffers, result.buffer)
            self._context.enqueue(norm.over(spec.value_heads, plan.rows))
        return result

    def _require_shapes(self, weights: DeltaNetWeights[Buffer]) -> None:
        spec = self._spec
        for name, buffer, needed in (
            ("convolution", weights.taps, spec.taps * spec.convolved_width),
            ("decay", weights.decay, 2 * spec.value_heads),
            ("gain", weights.norm.gain, spec.value_size),
        ):
            elements = buffer.size // WORD_BYTES
            if elements != needed:
                raise ValueError(f"a DeltaNet layer's {name} has {elements} elements, where {needed} are needed")


def _key_and_state_constants(spec: DeltaNetSpec) -> Constants:
    return {"KEY_HEADS": spec.key_heads, "KEY_SIZE": spec.key_size, "STATE_QUADS": spec.state_bytes // (4 * WORD_BYTES)}


def _rule(spec: DeltaNetSpec, tiling: _Tiling) -> _Rule:
    """Fits a tiling to the heads' sizes."""
    key_quads = spec.key_size // 4
    value_quads = spec.value_size // 4
    column_quads = _largest_divisor(value_quads, tiling.column_quads)
    parts = _largest_divisor(key_quads, tiling.parts)
    lanes = parts * column_quads
    block = min(tiling.block, lanes)  # Each token's gate takes a lane.
    constants = {
        **_key_and_state_constants(spec),
        "GATES_STRIDE": row_stride(2 * spec.value_heads),
        "COLUMN_QUADS": column_quads,
        "WHOLE_HEAD": column_quads == value_quads,
        "LANE_QUADS": key_quads // parts,
        "PARTS": parts,
        "BLOCK": block,
        "FETCHES": ceil_div(block * (2 * key_quads + column_quads), lanes),
    }
    return _Rule(constants, value_quads // column_quads)


def _largest_divisor(number: int, limit: int) -> int:
    return max(divisor for divisor in range(1, limit + 1) if number % divisor == 0)
