"""The card's operations that depend on the batch. They learn all about it from the store's plan."""

import math
from typing import TYPE_CHECKING, Any

import torch
from triton import cdiv

from preheat.devices.base import Norm, Step
from preheat.devices.cuda.context import Tensor
from preheat.devices.cuda.kernels.attention import attend, merge_splits
from preheat.devices.cuda.kernels.convolution import convolve, roll_buffers
from preheat.devices.cuda.kernels.pages import rotate_and_cache
from preheat.devices.cuda.kernels.rows import gather_rows
from preheat.devices.cuda.linear import CudaMatrix, require_shape
from preheat.devices.cuda.plan import Layout

if TYPE_CHECKING:
    from preheat.devices.cuda.store import CudaStore

_MERGED_SPLITS = 16
_CONVOLVED_CHANNELS = 512


class CudaStep(Step[Tensor, CudaMatrix, Tensor]):
    """Queues kernels whose grids and arguments depend only on the layout, so that a graph can replay them."""

    def __init__(self, store: "CudaStore", layout: Layout) -> None:
        self._store = store
        self._context = store.context
        self._layout = layout

    def embed(self, table: CudaMatrix) -> Tensor:
        return self._gather(table.weights, self._layout.tokens_at, self._layout.rows, torch.float32)

    def delta_net(self, *arguments):
        raise NotImplementedError

    def select_rows(self, x: Tensor) -> Tensor:
        require_shape(x, self._layout.rows, x.shape[1])
        return self._gather(x, self._layout.logit_rows_at, self._layout.logit_rows, x.dtype)

    def attention(self, qkv: Tensor, layer: int, head_norm: Norm[Tensor] | None = None) -> Tensor:
        store, context, layout = self._store, self._context, self._layout
        shape = store.shape
        spec = shape.spec.attention_layers[layer]
        require_shape(qkv, layout.rows, spec.query_width + 2 * spec.kv_width)
        keys, values = store.kv[shape.attention_index[layer]]
        positions = store.plan[layout.positions_at :]
        queries = context.empty(layout.rows, spec.query_width, dtype=torch.float16)
        result = context.empty(layout.rows, spec.query_width, dtype=torch.float16)
        sizes = {"HEADS": spec.heads, "HEAD_SIZE": spec.head_size, "PADDED_HEAD_SIZE": store.padded_head_size}

        head_gains, epsilon = head_norm or (None, 0.0)
        heads_per_program = context.elements_per_program // store.padded_head_size
        context.launch(
            rotate_and_cache,
            (cdiv(layout.rows * (spec.heads + 2 * spec.kv_heads), heads_per_program),),
            *(qkv, positions, store.plan[layout.slots_at :], store.frequencies, head_gains),
            *(queries, keys, values, epsilon, layout.rows),
            **sizes,
            KV_HEADS=spec.kv_heads,
            HEADS_PER_PROGRAM=heads_per_program,
        )
        context.launch(
            attend,
            (spec.kv_heads, layout.programs),
            *(store.plan, positions, queries, keys, values),
            *(result, store.splits, store.split_weights, spec.score_scale * math.log2(math.e)),
            **sizes,
            KV_HEADS=spec.kv_heads,
            WINDOW=spec.window,
            QUERIES=layout.tiles.queries,
            KEYS=layout.tiles.keys,
            num_warps=layout.tiles.warps,
            num_stages=layout.tiles.stages,
            maxnreg=layout.tiles.registers,
        )
        context.launch(
            merge_splits,
            (spec.heads, min(layout.rows, context.card.multiprocessors // 2)),
            *(store.plan, store.splits, store.split_weights, result),
            **sizes,
            SPLITS=_MERGED_SPLITS,
            num_warps=2,
        )
        return result

    def short_conv(self, inputs: Tensor, layer: int, taps: Tensor) -> Tensor:
        store, layout = self._store, self._layout
        _, layers, past_tokens, width = store.rolling_buffers.shape
        require_shape(inputs, layout.rows, 3 * width)
        require_shape(taps, past_tokens + 2, width)
        result = self._context.empty(layout.rows, width, dtype=torch.float16)
        buffers = store.rolling_buffers[0, store.shape.recurrent_index[layer]]
        arguments = (inputs, store.plan[layout.convolution_at :], buffers)
        constants = {"WIDTH": width, "TAPS": past_tokens + 1, "LAYERS": layers, "CHANNELS": _CONVOLVED_CHANNELS}
        grid = (layout.rows, cdiv(width, _CONVOLVED_CHANNELS))
        self._context.launch(convolve, grid, *arguments, taps, result, **constants)
        self._context.launch(roll_buffers, grid, *arguments, **constants)
        return result

    def _gather(self, source: Tensor, indices_at: int, rows: int, dtype: Any) -> Tensor:
        """Returns the rows of `source` that a section of the plan names."""
        store = self._store
        result = self._context.empty(rows, source.shape[1], dtype=dtype)
        arguments = (source, store.plan[indices_at:], store.sampled_tokens, result, len(source))
        self._context.launch_on_rows(gather_rows, result, *arguments)
        return result
