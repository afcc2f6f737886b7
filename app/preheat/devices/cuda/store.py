"""The card's pool of KV pages and recurrent states, and the memory that its steps share."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from triton import next_power_of_2

from preheat.devices.base import Bytes, KVStore
from preheat.devices.batch import Batch
from preheat.devices.cuda.context import Context, Tensor, cuda_errors
from preheat.devices.cuda.delta_net import DeltaNet
from preheat.devices.cuda.mover import PageMover
from preheat.devices.cuda.plan import Layout, Planner
from preheat.devices.cuda.states import RecurrentStates
from preheat.devices.cuda.step import CudaStep
from preheat.devices.cuda.weights import CudaMatrix, load_weights
from preheat.devices.uniform import UniformSpec, UnsupportedSpec
from preheat.kv_layout import PAGE_SIZE
from preheat.kv_spec import CacheSpec, DeltaNetSpec

_MAX_HEAD_SIZE = 512
_HEAD_ALIGNMENT = 8
_MIN_PADDED_HEAD_SIZE = 16  # Tensor cores take no less.
_MAX_LAYER_ELEMENTS = 2**31 - 1  # Kernels address a layer's keys with 32-bit offsets.


class CudaStore(KVStore[Tensor, CudaMatrix, Tensor]):
    """Holds all KV in one tensor of the shape [layers, 2, pages, kv_heads, PAGE_SIZE, head_size]."""

    windows: "CudaStore | None"

    def __init__(
        self,
        context: Context,
        spec: CacheSpec,
        pages: int,
        states: int,
        window_pages: int,
        max_rows: int,
        max_sequences: int,
    ) -> None:
        self.context = context
        self.shape = shape = UniformSpec(spec)
        if shape.head_size > _MAX_HEAD_SIZE or shape.head_size % _HEAD_ALIGNMENT:
            raise UnsupportedSpec(
                f"head_dim is {shape.head_size}, and the kernels need a multiple of {_HEAD_ALIGNMENT} "
                f"up to {_MAX_HEAD_SIZE}"
            )
        self.padded_head_size = max(next_power_of_2(shape.head_size), _MIN_PADDED_HEAD_SIZE)
        page_shape = (shape.kv_heads, PAGE_SIZE, shape.head_size)
        self.pages = min(pages, _MAX_LAYER_ELEMENTS // int(np.prod(page_shape)))
        self.kv = context.zeros(len(spec.attention_layers), 2, self.pages, *page_shape, dtype=torch.float16)
        self.states = states
        self.recurrent_states = RecurrentStates(context, spec, states)
        self.windows = None
        if spec.windows:
            self.windows = CudaStore(context, spec.windows, window_pages, 0, 0, max_rows, max_sequences)
        self.frequencies = load_weights(context, shape.frequencies)

        self.planner = Planner(context.card, shape, max_rows, max_sequences, self.pages)
        self.plan = context.zeros(self.planner.max_words, dtype=torch.int32)
        """This holds the present step's plan."""
        self.splits = context.empty(self.planner.max_splits, shape.heads, shape.head_size)
        self.split_weights = context.empty(self.planner.max_splits, shape.heads)
        self.sampled_tokens = context.zeros(max_sequences, dtype=torch.int32)
        """The latest step that sampled has left its tokens here, where the next can take them from."""
        self.delta_net = None
        if isinstance(shape.recurrent, DeltaNetSpec):
            self.delta_net = DeltaNet(context, shape.recurrent, self.plan, self.recurrent_states.stride)
        self._mover = PageMover(context, self.kv, spec.row_layout, self.padded_head_size)

    def begin_step(self, batch: Batch) -> CudaStep:
        layout = self.planner.layout(len(batch.tokens), len(batch.logit_rows))
        self.upload_plan(batch, layout)
        return CudaStep(self, layout)

    def upload_plan(self, batch: Batch, layout: Layout) -> None:
        """Makes this the batch that any step of this layout computes from now on."""
        self.context.upload_words(self.planner.plan(batch, layout), self.plan)
        self.recurrent_states.await_writes(chunk.state_index for chunk in batch.chunks)
        if self.windows:
            self.windows.upload_plan(batch.in_windows, self.windows.planner.layout(layout.rows, layout.logit_rows))

    @cuda_errors
    def copy_page(self, source: int, target: int) -> None:
        self.kv[:, :, target] = self.kv[:, :, source]

    @cuda_errors
    def read_pages(self, pages: Sequence[int], widths: Sequence[int]) -> Callable[[], list[Bytes]]:
        return self._mover.read(pages, widths)

    @cuda_errors
    def write_pages(self, pages: Sequence[int], rows: Sequence[Bytes]) -> None:
        self._mover.write(pages, rows)

    @cuda_errors
    def zero_state(self, state_index: int) -> None:
        self.recurrent_states.zero(state_index)

    @cuda_errors
    def copy_state(self, source: int, target: int) -> None:
        self.recurrent_states.copy(source, target)

    @cuda_errors
    def read_state(self, state_index: int, start: int, stop: int) -> Callable[[], Bytes]:
        return self.recurrent_states.read(state_index, start, stop)

    @cuda_errors
    def write_state(self, state_index: int, start: int, data: Bytes) -> None:
        self.recurrent_states.write(state_index, start, data)
