"""Launches the kernels of a Gated DeltaNet layer.

`convolve_heads` prepares every row. `scan_tokens` then computes the short chunks, which include all that decode, and
that is all for a step of few rows. In a larger one, chunked prefill takes the long chunks in blocks, on tensor cores:
`solve_blocks` and `gate_blocks` work on all blocks at once, and only `scan_blocks`, between them, goes in order.
"""

from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from preheat.devices.base import DeltaNetWeights
from preheat.devices.cuda.context import Context, Tensor
from preheat.devices.cuda.kernels.delta_net import convolve_heads, gate_blocks, scan_blocks, scan_tokens, solve_blocks
from preheat.devices.cuda.linear import require_shape
from preheat.devices.cuda.plan import Layout
from preheat.devices.cuda.tiling import DELTA_NET_BLOCK, MAX_SHORT_CHUNK, delta_net_tiles
from preheat.devices.uniform import UnsupportedSpec
from preheat.kv_spec import DeltaNetSpec

_HEAD_SIZES = (16, 32, 64, 128)
_MAX_CONVOLVED_ROWS = 128


class _Layer(NamedTuple):
    """The tensors of one layer in one step, under the names that kernels/delta_net.py describes."""

    inputs: Tensor
    gates: Tensor
    weights: DeltaNetWeights[Tensor]
    states: Tensor
    mixed: Tensor
    result: Tensor


class DeltaNet:
    """Runs the DeltaNet layers of one store, with grids and arguments that depend only on a step's layout."""

    def __init__(self, context: Context, spec: DeltaNetSpec, plan: Tensor, state_stride: int) -> None:
        if spec.key_size not in _HEAD_SIZES or spec.value_size not in _HEAD_SIZES:
            raise UnsupportedSpec(
                f"its DeltaNet heads have keys of {spec.key_size} and values of {spec.value_size} dimensions, "
                f"and the kernels need one of {', '.join(map(str, _HEAD_SIZES))}"
            )
        self._context = context
        self._spec = spec
        self._plan = plan
        self._tiles = delta_net_tiles(context.card)
        self._head_sizes = {
            "KEY_HEADS": spec.key_heads,
            "HEADS": spec.value_heads,
            "KEY_SIZE": spec.key_size,
            "VALUE_SIZE": spec.value_size,
        }
        self._state_sizes = {**self._head_sizes, "TAPS": spec.taps, "STATE_STRIDE": state_stride}

    def launch(
        self, layout: Layout, inputs: Tensor, gates: Tensor, weights: DeltaNetWeights[Tensor], states: Tensor
    ) -> Tensor:
        """Returns a layer's result in float16. `states` is that layer's part of the first state."""
        spec = self._spec
        require_shape(inputs, layout.rows, spec.convolved_width + spec.value_width)
        require_shape(gates, layout.rows, 2 * spec.value_heads)
        require_shape(weights.taps, spec.taps, spec.convolved_width)
        require_shape(weights.decay, 2, spec.value_heads)
        require_shape(weights.norm.gain, spec.value_size)
        may_have_long_chunks = layout.rows > MAX_SHORT_CHUNK
        mixed_type = torch.float16 if may_have_long_chunks else torch.float32  # Only tensor cores need the rounding.
        mixed = self._context.empty(layout.rows, spec.convolved_width, dtype=mixed_type)
        result = self._context.empty(layout.rows, spec.value_width, dtype=torch.float16)
        layer = _Layer(inputs, gates, weights, states, mixed, result)
        self._convolve(layout, layer)
        self._compute_short_chunks(layout, layer)
        if may_have_long_chunks:
            self._compute_long_chunks(layout, layer)
        return result

    def _convolve(self, layout: Layout, layer: _Layer) -> None:
        spec = self._spec
        rows_per_program = min(self._context.elements_per_program // spec.key_size, _MAX_CONVOLVED_ROWS)
        self._context.launch(
            convolve_heads,
            (cdiv(spec.convolved_width, spec.key_size), cdiv(layout.rows, rows_per_program)),
            *(layer.inputs, self._plan[layout.convolution_at :], layer.states, layer.weights.taps),
            *(layer.mixed, layout.rows),
            **self._state_sizes,
            ROWS=rows_per_program,
        )

    def _compute_short_chunks(self, layout: Layout, layer: _Layer) -> None:
        spec, tiles, norm = self._spec, self._tiles, layer.weights.norm
        self._context.launch(
            scan_tokens,
            (spec.value_heads, min(layout.rows, tiles.short_chunks_at_once)),
            *(self._plan[layout.chunks_at :], layer.inputs, layer.mixed, layer.gates, layer.weights.decay, norm.gain),
            *(layer.states, layer.result, norm.epsilon),
            **self._state_sizes,
            PADDED_TAPS=next_power_of_2(spec.taps),
            ROLLED_CHANNELS=next_power_of_2(cdiv(spec.convolved_width, spec.value_heads)),
            MAX_TOKENS=MAX_SHORT_CHUNK,
            num_warps=tiles.token_warps,
            maxnreg=tiles.token_registers,
            num_stages=1,
        )

    def _compute_long_chunks(self, layout: Layout, layer: _Layer) -> None:
        context, spec, tiles, norm = self._context, self._spec, self._tiles, layer.weights.norm
        rows = layout.rows
        blocks = self._plan[layout.blocks_at :]
        block_grid = (spec.value_heads, cdiv(rows, DELTA_NET_BLOCK))
        solutions = context.empty(spec.value_heads, rows, DELTA_NET_BLOCK, dtype=torch.float16)
        scores = context.empty(spec.value_heads, rows, DELTA_NET_BLOCK, dtype=torch.float16)
        log_kept = context.empty(spec.value_heads, rows)
        recalled = context.empty(rows, spec.value_width, dtype=torch.float16)
        context.launch(
            solve_blocks,
            block_grid,
            *(blocks, layer.mixed, layer.gates, layer.weights.decay, solutions, scores, log_kept, rows),
            **self._head_sizes,
            BLOCK=DELTA_NET_BLOCK,
            num_warps=tiles.solve_warps,
            num_stages=1,
        )
        values = min(tiles.scan_values, spec.value_size)
        context.launch(
            scan_blocks,
            (spec.value_width // values, min(cdiv(rows, DELTA_NET_BLOCK), tiles.long_chunks_at_once)),
            *(self._plan[layout.long_chunks_at :], layer.mixed, solutions, scores, log_kept),
            *(layer.states, recalled, rows),
            **self._state_sizes,
            BLOCK=DELTA_NET_BLOCK,
            VALUES=values,
            num_warps=tiles.scan_warps,
            num_stages=tiles.scan_stages,
        )
        context.launch(
            gate_blocks,
            block_grid,
            *(blocks, layer.inputs, recalled, norm.gain, layer.result, norm.epsilon),
            **self._head_sizes,
            BLOCK=DELTA_NET_BLOCK,
            num_warps=8,
            num_stages=1,
        )
