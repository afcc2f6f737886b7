"""Moves whole pages on the GPU: within the store, out of it, and into it."""

from collections.abc import Callable, Sequence

import numpy as np

from preheat.devices.base import Bytes
from preheat.devices.uniform import UniformSpec
from preheat.devices.webgpu.context import WORD_BYTES, BufferSlice, Context, Kernel
from preheat.devices.webgpu.pages import PagedKV
from preheat.devices.webgpu.tensors import ceil_div
from preheat.kv_layout import PAGE_SIZE
from preheat.utils.units import MIB

# One transfer to or from the host carries at most this much.
_MAX_TRANSFER_BYTES = 32 * MIB
_MAX_TRANSFER_PAGES = 32

_ELEMENTS_PER_WORKGROUP = 64 * 8  # Each of 64 lanes moves 8 elements of the keys, and as many of the values.


class PageMover:
    """Copies pages, and converts them between the store's layout and the rows that the lower tiers hold."""

    def __init__(self, context: Context, shape: UniformSpec, kv: PagedKV) -> None:
        self._context = context
        self._page_bytes = shape.spec.page_bytes()
        pages_that_fit = min(_MAX_TRANSFER_BYTES, context.binding_limit) // self._page_bytes
        self._transfer_pages = min(max(pages_that_fit, 1), _MAX_TRANSFER_PAGES)
        self._page_numbers = context.allocate(_MAX_TRANSFER_PAGES * WORD_BYTES)
        self._rows = context.allocate(self._transfer_pages * self._page_bytes)
        self._workgroups_per_page = ceil_div(kv.heads_per_shard * shape.head_size * PAGE_SIZE, _ELEMENTS_PER_WORKGROUP)
        # Each list has a kernel for every shard of every layer.
        self._copy: list[Kernel] = []
        self._gather: list[Kernel] = []
        self._scatter: list[Kernel] = []
        for layer, shards in kv.shards.items():
            layer_index = context.integer(shape.attention_index[layer])
            for shard in shards:
                paged = (self._page_numbers, shard.keys, shard.values)
                constants = {**shard.layout, "LAYERS": len(kv.shards)}
                self._copy.append(context.kernel("copy_page", shard.layout, *paged))
                self._gather.append(context.kernel("gather_pages", constants, *paged, self._rows, layer_index))
                self._scatter.append(context.kernel("scatter_pages", constants, *paged, self._rows, layer_index))

    def copy(self, source: int, target: int) -> None:
        self._launch(self._copy, [source, target], 1)

    def read(self, pages: Sequence[int], widths: Sequence[int]) -> Callable[[], list[Bytes]]:
        """Brings the pages into staging buffers, and returns a function that copies their rows out of those."""
        transfers = []
        for first in range(0, len(pages), self._transfer_pages):
            transferred = pages[first : first + self._transfer_pages]
            self._launch(self._gather, transferred, len(transferred))
            wait = self._context.start_read([BufferSlice(self._rows, len(transferred) * self._page_bytes)])
            transfers.append(wait())

        def collect() -> list[Bytes]:
            rows: list[Bytes] = []
            for transfer in transfers:
                with transfer as data:
                    by_page = data.reshape(-1, PAGE_SIZE, self._page_bytes // PAGE_SIZE)
                    rows += [page[:width].copy() for page, width in zip(by_page, widths[len(rows) :], strict=False)]
            return rows

        return collect

    def write(self, pages: Sequence[int], rows: Sequence[Bytes]) -> None:
        for first in range(0, len(pages), self._transfer_pages):
            transferred = pages[first : first + self._transfer_pages]
            target = BufferSlice(self._rows, len(transferred) * self._page_bytes)
            self._context.write_parts([target], rows[first : first + self._transfer_pages], self._page_bytes)
            self._launch(self._scatter, transferred, len(transferred))
        self._context.submit()

    def _launch(self, kernels: list[Kernel], page_numbers: Sequence[int], pages_moved: int) -> None:
        self._context.write(self._page_numbers, np.array(page_numbers, np.uint32))
        self._context.enqueue(*(kernel.over(self._workgroups_per_page, pages_moved) for kernel in kernels))
