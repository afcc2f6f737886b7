"""Launches a mixture of experts, with grids that depend only on the number of rows."""

from typing import NamedTuple

import torch
from triton import cdiv, next_power_of_2

from preheat.devices.base import Routing
from preheat.devices.cuda.context import Context, Tensor
from preheat.devices.cuda.kernels.experts import add_choices, choice_matmul, group_by_expert, grouped_matmul, route
from preheat.devices.cuda.tiling import MAX_UNGROUPED_ROWS, MatmulTiles, expert_tiles
from preheat.devices.cuda.weights import CudaMatrix

_SCANNED_CHOICES = 4096


class CudaExperts(NamedTuple):
    """The stacked matrices of a layer's experts."""

    gate_and_up: CudaMatrix
    down: CudaMatrix
    size: int
    """There are so many experts."""
    arrivals: Tensor
    """With these counters, the programs of a row's experts find the last of them to finish."""

    @classmethod
    def of(cls, context: Context, gate_and_up: CudaMatrix, down: CudaMatrix, size: int) -> "CudaExperts":
        width, inner_width = gate_and_up.shape[1], down.shape[1]
        if gate_and_up.shape[0] != size * 2 * inner_width or down.shape[0] != size * width:
            raise ValueError(f"matrices of the shapes {gate_and_up.shape} and {down.shape} are not {size} experts")
        # No tile has fewer than 16 outputs.
        return cls(gate_and_up, down, size, context.zeros(MAX_UNGROUPED_ROWS * cdiv(width, 16), dtype=torch.int32))


class Mixture:
    """One pass of some rows through a layer's experts."""

    def __init__(self, context: Context, experts: CudaExperts, routing: Routing, rows: int) -> None:
        if not 0 < routing.top_k <= experts.size:
            raise ValueError(f"a row cannot go to {routing.top_k} of {experts.size} experts")
        self._context = context
        self._experts = experts
        self._routing = routing
        self._rows = rows
        self._choices = rows * routing.top_k
        self._chosen = context.empty(self._choices, dtype=torch.int32)
        self._shares = context.empty(self._choices)

    def launch(self, x: Tensor, router_logits: Tensor, residual: Tensor) -> Tensor:
        """Returns the layer's result. That takes three launches for few rows, and five for many."""
        result = self._context.empty(*x.shape)
        if self._rows:
            x = self._route(x, router_logits)
            inner = self._context.empty(self._choices, self._experts.down.shape[1], dtype=torch.float16)
            if self._rows <= MAX_UNGROUPED_ROWS:
                self._multiply_each_choice(x, self._experts.gate_and_up, None, inner)
                self._multiply_each_choice(inner, self._experts.down, residual, result)
            else:
                self._mix_in_groups(x, inner, residual, result)
        return result

    def _route(self, x: Tensor, router_logits: Tensor) -> Tensor:
        """Chooses each row's experts, and returns the rows in float16."""
        context = self._context
        rounded_x = context.empty(*x.shape, dtype=torch.float16)
        rows_per_program = context.elements_per_program // Context.elements_per_program  # This is 1 on a card.
        context.launch(
            route,
            (cdiv(self._rows, rows_per_program),),
            *(router_logits, x, self._chosen, self._shares, rounded_x, self._rows),
            WIDTH=x.shape[1],
            EXPERTS=self._experts.size,
            PADDED_EXPERTS=next_power_of_2(self._experts.size),
            TOP_K=self._routing.top_k,
            RENORMALIZES=self._routing.renormalizes,
            ROWS=rows_per_program,
            num_warps=1,  # One warp finds a maximum without barriers.
        )
        return rounded_x

    def _multiply_each_choice(self, x: Tensor, matrix: CudaMatrix, residual: Tensor | None, result: Tensor) -> None:
        tiles, output_tiles, constants = self._tile(matrix)
        partial_sums = None if matrix.gated else self._context.empty(self._choices, output_tiles, tiles.outputs)
        self._context.launch(
            choice_matmul,
            (output_tiles, self._choices),
            *(x, *matrix.kernel_arguments, self._chosen, self._shares),
            *(residual, result, partial_sums, self._experts.arrivals),
            **constants,
        )

    def _mix_in_groups(self, x: Tensor, inner: Tensor, residual: Tensor, result: Tensor) -> None:
        context, experts, rows, top_k = self._context, self._experts, self._rows, self._routing.top_k
        groups = context.empty(experts.size, rows, dtype=torch.int32)
        group_sizes = context.empty(experts.size, dtype=torch.int32)
        arguments: tuple[object, ...] = (self._chosen, groups, group_sizes, rows)
        context.launch(group_by_expert, (experts.size,), *arguments, TOP_K=top_k, CHOICES=_SCANNED_CHOICES, num_warps=8)

        width = x.shape[1]
        expert_results = context.empty(self._choices, width, dtype=torch.float16)
        for source, matrix, target in [(x, experts.gate_and_up, inner), (inner, experts.down, expert_results)]:
            tiles, output_tiles, constants = self._tile(matrix)
            # Each expert has at most one tile that is not full, and no tile is empty.
            most_row_tiles = min(self._choices // tiles.rows + experts.size, self._choices)
            context.launch(
                grouped_matmul,
                (output_tiles, most_row_tiles),
                *(source, *matrix.kernel_arguments, groups, group_sizes, target, rows),
                **constants,
                PADDED_EXPERTS=next_power_of_2(experts.size),
            )

        elements = context.elements_per_program
        arguments = (expert_results, self._shares, residual, result, rows)
        context.launch(
            add_choices, (cdiv(rows * width, elements),), *arguments, WIDTH=width, TOP_K=top_k, ELEMENTS=elements
        )

    def _tile(self, matrix: CudaMatrix) -> tuple[MatmulTiles, int, dict[str, object]]:
        """Returns a product's tiles, how many of them cover an expert's outputs, and its kernel's constants."""
        size = self._experts.size
        outputs, inputs = matrix.shape[0] // size, matrix.shape[1]
        tiles = expert_tiles(self._context.card, self._rows, self._choices / size, matrix.weight_bits)
        constants = {"outputs": outputs, "inputs": inputs, "EXPERTS": size, "TOP_K": self._routing.top_k}
        constants |= {"GATED": matrix.gated}
        return tiles, cdiv(outputs, tiles.outputs), {**constants, **matrix.kernel_constants, **tiles.constants}
