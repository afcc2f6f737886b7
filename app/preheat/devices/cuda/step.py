"""The card's operations that depend on the batch. They learn all about it from the store's plan."""

import math
from typing import TYPE_CHECKING, Any

import torch
from triton import cdiv

from preheat.devices.base import DeltaNetWeights, Norm, Step
from preheat.devices.cuda.context import Tensor
from preheat.devices.cuda.kernels.attention import attend, merge_splits
from preheat.devices.cuda.kernels.convolution import convolve, roll_buffers
from preheat.devices.cuda.kernels.pages import rotate_and_cache
from preheat.devices.cuda.kernels.rows import gather_rows
from preheat.devices.cuda.linear import require_shape, unpack
from preheat.devices.cuda.plan import Layout
from preheat.devices.cuda.weights import CudaMatrix
from preheat.kv_spec import ConvolutionSpec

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
        self._in_windows: CudaStep | None = None
        if store.windows:
            self._in_windows = CudaStep(store.windows, store.windows.planner.layout(layout.rows, layout.logit_rows))

    def embed(self, table: CudaMatrix) -> Tensor:
        store, layout = self._store, self._layout
        if not table.packing:
            return self._gather(table.weights, layout.tokens_at, layout.rows, torch.float32)
        result = self._context.empty(layout.rows, table.shape[1])
        unpack(self._context, table, result, store.plan[layout.tokens_at :], store.sampled_tokens)
        return result

    def select_rows(self, x: Tensor) -> Tensor:
        require_shape(x, self._layout.rows, x.shape[1])
        return self._gather(x, self._layout.logit_rows_at, self._layout.logit_rows, x.dtype)

    def attention(
        self, qkv: Tensor, layer: int, head_norm: Norm[Tensor] | None = None, *, queries_only: bool = False
    ) -> Tensor:
        store, context, layout = self._store, self._context, self._layout
        shape = store.shape
        if self._in_windows and layer not in shape.attention_index:
            return self._in_windows.attention(qkv, layer, head_norm, queries_only=queries_only)
        spec = shape.spec.attention_layers[layer]
        new_kv_heads = 0 if queries_only else spec.kv_heads
        heads_in_a_row = spec.heads + 2 * new_kv_heads
        require_shape(qkv, layout.rows, heads_in_a_row * spec.head_size)
        keys, values = store.kv[shape.attention_index[layer]]
        positions = store.plan[layout.positions_at :]
        queries = context.empty(layout.rows, spec.query_width, dtype=torch.float16)
        result = context.empty(layout.rows, spec.query_width, dtype=torch.float16)
        sizes = {"HEADS": spec.heads, "HEAD_SIZE": spec.head_size, "PADDED_HEAD_SIZE": store.padded_head_size}

        head_gains, epsilon = head_norm or (None, 0.0)
        heads_per_program = context.elements_per_program // store.padded_head_size
        context.launch(
            rotate_and_cache,
            (cdiv(layout.rows * heads_in_a_row, heads_per_program),),
            *(qkv, positions, store.plan[layout.slots_at :], store.frequencies, head_gains),
            *(queries, keys, values, epsilon, layout.rows),
            **sizes,
            KV_HEADS=new_kv_heads,
            NORMS_VALUES=head_gains is not None and len(head_gains) == 3,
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
        spec = store.shape.recurrent
        assert isinstance(spec, ConvolutionSpec)
        width = spec.width
        require_shape(inputs, layout.rows, 3 * width)
        require_shape(taps, spec.taps + 1, width)
        result = self._context.empty(layout.rows, width, dtype=torch.float16)
        buffers = store.recurrent_states.of_layer(store.shape.recurrent_index[layer])
        arguments = (inputs, store.plan[layout.convolution_at :], buffers)
        stride = store.recurrent_states.stride
        constants = {"WIDTH": width, "TAPS": spec.taps, "STATE_STRIDE": stride, "CHANNELS": _CONVOLVED_CHANNELS}
        grid = (layout.rows, cdiv(width, _CONVOLVED_CHANNELS))
        self._context.launch(convolve, grid, *arguments, taps, result, **constants)
        self._context.launch(roll_buffers, grid, *arguments, **constants)
        return result

    def delta_net(self, inputs: Tensor, gates: Tensor, layer: int, weights: DeltaNetWeights[Tensor]) -> Tensor:
        store = self._store
        assert store.delta_net
        states = store.recurrent_states.of_layer(store.shape.recurrent_index[layer])
        return store.delta_net.launch(self._layout, inputs, gates, weights, states)

    def _gather(self, source: Tensor, indices_at: int, rows: int, dtype: Any) -> Tensor:
        """Returns the rows of `source` that a section of the plan names."""
        store = self._store
        result = self._context.empty(rows, source.shape[1], dtype=dtype)
        arguments = (source, store.plan[indices_at:], store.sampled_tokens, result, len(source))
        self._context.launch_on_rows(gather_rows, result, *arguments)
        return result
