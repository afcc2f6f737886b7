"""Mixtures of experts on the GPU, with launches that depend only on the number of rows.

Each row makes `top_k` choices of an expert. Both of the experts' layers compute a row for each choice, and a last
kernel adds those up. shaders/include/experts.wgsl has the records that the kernels pass on.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from preheat.devices.base import MatrixWeights, Routing
from preheat.devices.webgpu.arena import Arena
from preheat.devices.webgpu.context import WORD_BYTES, Buffer, Context, KernelCache
from preheat.devices.webgpu.linear import TILE_OUTPUTS, matvec_shape
from preheat.devices.webgpu.matrices import GpuMatrix, load_matrix
from preheat.devices.webgpu.native import Launch
from preheat.devices.webgpu.tensors import TILE_ROWS, GpuTensor, Scratch, ceil_div
from preheat.errors import DeviceError

# matvec reads an expert's weights for each choice, and matmul computes a whole tile however few choices are in it.
_MAX_MATVEC_CHOICES_PER_EXPERT = 8  # on average
_MAX_EXPERTS = 1024  # group_choices.wgsl needs 12 bytes of workgroup memory for each.
_SUM_COLUMNS = 256  # in a workgroup of sum_experts.wgsl
_CHOICE_WORDS = 2
_TILE_WORDS = 2 + TILE_ROWS


@dataclass(frozen=True, eq=False)
class GpuExperts:
    """The gated MLPs of one layer, stacked."""

    gate_and_up: GpuMatrix
    down: GpuMatrix
    count: int


def load_experts(arena: Arena, gate_and_up: MatrixWeights, down: MatrixWeights, count: int) -> GpuExperts:
    """Uploads the experts. It checks that the shapes agree, since their kernels run without bounds checks."""
    width = gate_and_up.shape[1]
    inner_width = down.shape[1]
    if gate_and_up.shape[0] != count * 2 * inner_width or down.shape[0] != count * width:
        raise ValueError(f"weights of the shapes {gate_and_up.shape} and {down.shape} are not those of {count} experts")
    if count > _MAX_EXPERTS:
        raise DeviceError(f"a layer has {count} experts, and the GPU kernels take at most {_MAX_EXPERTS}")
    return GpuExperts(
        load_matrix(arena, gate_and_up, gated=True, experts=count),
        load_matrix(arena, down, gated=False, experts=count),
        count,
    )


class _Routes(NamedTuple):
    """The buffers that say where rows go. One layer is done with them before the next overwrites them."""

    choices: Buffer
    tiles: Buffer


def _max_tiles(choices: int, experts: int) -> int:
    """Returns how many tiles any routing of so many choices can need. Each expert has at most one that is not full."""
    return choices // TILE_ROWS + experts


class ExpertMixer:
    """Launches mixtures of experts."""

    def __init__(self, context: Context, scratch: Scratch, max_rows: int) -> None:
        self._context = context
        self._scratch = scratch
        self._max_rows = ceil_div(max_rows, TILE_ROWS) * TILE_ROWS
        self._kernels = KernelCache(context)
        self._routes: dict[tuple[int, int], _Routes] = {}

    def launch(
        self, x: GpuTensor, router_logits: GpuTensor, experts: GpuExperts, routing: Routing, residual: GpuTensor
    ) -> GpuTensor:
        rows = x.rows
        width = experts.gate_and_up.inputs
        top_k = routing.top_k
        x.require_shape(rows, width)
        residual.require_shape(rows, width)
        router_logits.require_shape(rows, experts.count)
        if not 1 <= top_k <= experts.count:
            raise ValueError(f"a row cannot go to {top_k} of {experts.count} experts")
        result = self._scratch.tensor(rows, width)
        if not rows:
            return result
        inner = self._scratch.tensor(rows, top_k * experts.down.inputs)
        expert_results = self._scratch.tensor(rows, top_k * width)
        routes = self._routes_for(experts.count, top_k)
        enqueue = self._context.enqueue

        constants = {"EXPERTS": experts.count, "TOP_K": top_k, "RENORMALIZES": routing.renormalizes}
        enqueue(self._kernels.get("route_experts", constants, router_logits.buffer, routes.choices).over(rows))

        choices = rows * top_k
        tiles = None
        if choices > _MAX_MATVEC_CHOICES_PER_EXPERT * experts.count:
            tiles = _max_tiles(choices, experts.count)
            enqueue(self._kernels.get("group_choices", {"EXPERTS": experts.count}, *routes).over(1))
        enqueue(*self._project(experts.gate_and_up, x, inner, routes, top_k, tiles))
        enqueue(*self._project(experts.down, inner, expert_results, routes, top_k, tiles))

        buffers = (routes.choices, expert_results.buffer, residual.buffer, result.buffer)
        total = self._kernels.get("sum_experts", {"WIDTH": width, "TOP_K": top_k}, *buffers)
        enqueue(total.over(ceil_div(width, _SUM_COLUMNS), rows))
        return result

    def _routes_for(self, experts: int, top_k: int) -> _Routes:
        if (experts, top_k) not in self._routes:
            max_choices = self._max_rows * top_k
            self._routes[experts, top_k] = _Routes(
                self._context.allocate((1 + max_choices * _CHOICE_WORDS) * WORD_BYTES),
                self._context.allocate(_max_tiles(max_choices, experts) * _TILE_WORDS * WORD_BYTES),
            )
        return self._routes[experts, top_k]

    def _project(
        self, matrix: GpuMatrix, x: GpuTensor, result: GpuTensor, routes: _Routes, top_k: int, tiles: int | None
    ) -> Iterator[Launch]:
        """Computes one of the experts' layers for every choice: by matmul over so many `tiles`, or else by matvec."""
        for slab in matrix.slabs:
            constants = {
                **matrix.constants,
                "WIDTH": matrix.result_width,
                "OUTPUTS": matrix.outputs,
                "GATED": matrix.gated,
                "SILU": matrix.gated,
                "ROUTED": True,
                "FIRST_EXPERT": slab.first_output // matrix.outputs,
                "SLAB_EXPERTS": slab.outputs // matrix.outputs,
                "CHOICES_PER_INPUT": top_k if matrix.gated else 1,
            }
            # The experts have no bias, residual, norm or split-K.
            buffers = (result.buffer, None, None, *slab.bindings, x.buffer, None)
            if tiles:
                kernel = self._kernels.get("matmul", constants, *buffers, routes.tiles, checked=False)
                yield kernel.over(ceil_div(matrix.outputs, TILE_OUTPUTS), tiles)
            else:
                shape = matvec_shape(matrix, 1, top_k * matrix.outputs)
                constants |= {"QUADS": shape.quads, "LANES": shape.lanes}
                kernel = self._kernels.get("matvec", constants, *buffers, routes.choices, checked=False)
                yield kernel.over(x.rows * top_k, ceil_div(matrix.outputs, 4 * shape.quads))
