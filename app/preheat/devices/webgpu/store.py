"""The GPU's pool of KV pages and recurrent states, with the kernels that are bound to it."""

from collections.abc import Callable, Sequence

from preheat.devices.base import Bytes, KVStore
from preheat.devices.batch import Batch
from preheat.devices.uniform import UniformSpec
from preheat.devices.webgpu.attention import PagedAttention, prefill_tiling, require_head_size
from preheat.devices.webgpu.context import WORD_BYTES, Buffer, Context, KernelCache
from preheat.devices.webgpu.convolution import ShortConvolutions
from preheat.devices.webgpu.delta_net import DeltaNets
from preheat.devices.webgpu.matrices import GpuMatrix
from preheat.devices.webgpu.mover import PageMover
from preheat.devices.webgpu.pages import PagedKV
from preheat.devices.webgpu.plan import Planner
from preheat.devices.webgpu.states import RecurrentStates
from preheat.devices.webgpu.step import GpuStep
from preheat.devices.webgpu.tensors import GpuTensor, Scratch
from preheat.kv_spec import CacheSpec, ConvolutionSpec, DeltaNetSpec


class GpuStore(KVStore[GpuTensor, GpuMatrix, Buffer]):
    """Owns every kernel that is bound to its buffers, so that dropping the store frees them all."""

    windows: "GpuStore | None"

    def __init__(
        self,
        context: Context,
        scratch: Scratch,
        spec: CacheSpec,
        pages: int,
        states: int,
        window_pages: int,
        max_batch_tokens: int,
        max_sequences: int,
    ) -> None:
        shape = UniformSpec(spec)
        require_head_size(shape.head_size)
        self.spec = spec
        self.context = context
        self.scratch = scratch
        self.kv = PagedKV(context, shape, pages)
        self.pages = self.kv.pages
        tiling = prefill_tiling(shape.head_size, context.binding_limit)
        self.planner = Planner(shape, tiling, max_batch_tokens, max_sequences, self.pages)
        self.plan_buffer = context.allocate(self.planner.max_words * WORD_BYTES)
        """This buffer holds the present step's plan, from which kernels learn all about the batch."""
        self.kernels = KernelCache(context)
        self.attention = PagedAttention(context, scratch, shape, self.kv, self.plan_buffer, self.planner.max_splits)
        self._mover = PageMover(context, shape, self.kv)

        self.recurrent_layers: ShortConvolutions | DeltaNets | None = None
        if isinstance(shape.recurrent, ConvolutionSpec):
            self.recurrent_layers = ShortConvolutions(context, scratch, shape.recurrent, self.plan_buffer)
        elif isinstance(shape.recurrent, DeltaNetSpec):
            self.recurrent_layers = DeltaNets(context, scratch, shape.recurrent, self.plan_buffer)
        self.recurrent_states = RecurrentStates(context, shape, states)
        self.states = self.recurrent_states.count

        self.windows = None
        if spec.windows:
            self.windows = GpuStore(context, scratch, spec.windows, window_pages, 0, 0, max_batch_tokens, max_sequences)

    def begin_step(self, batch: Batch) -> GpuStep:
        return GpuStep(self, batch)

    def copy_page(self, source: int, target: int) -> None:
        self._mover.copy(source, target)

    def read_pages(self, pages: Sequence[int], widths: Sequence[int]) -> Callable[[], list[Bytes]]:
        return self._mover.read(pages, widths)

    def write_pages(self, pages: Sequence[int], rows: Sequence[Bytes]) -> None:
        self._mover.write(pages, rows)

    def zero_state(self, state_index: int) -> None:
        self.recurrent_states.zero(state_index)

    def copy_state(self, source: int, target: int) -> None:
        self.recurrent_states.copy(source, target)

    def read_state(self, state_index: int, start: int, stop: int) -> Callable[[], Bytes]:
        return self.recurrent_states.read(state_index, start, stop)

    def write_state(self, state_index: int, start: int, data: Bytes) -> None:
        self.recurrent_states.write(state_index, start, data)
