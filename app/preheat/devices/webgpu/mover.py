"""Moves whole pages: within the store, out of it, and into it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from preheat.devices.base import PAGE_SIZE, AttentionShape, Bytes
from preheat.devices.webgpu.context import Buffer, Context, Kernel, Source
from preheat.devices.webgpu.shaders import Constants
from preheat.utils.units import MIB

_BATCH_BYTES, _BATCH_PAGES = 32 * MIB, 32


@dataclass(frozen=True)
class Shard:
    """The buffers that hold some of one layer's KV heads, for every page."""

    layout: Constants
    keys: Buffer
    values: Buffer


class PageMover:
    def __init__(self, context: Context, shape: AttentionShape, layers: Sequence[Sequence[Shard]]) -> None:
        self._context = context
        self._page_bytes = shape.page_elements * 2
        self._batch = min(max(min(_BATCH_BYTES, context.binding_limit) // self._page_bytes, 1), _BATCH_PAGES)
        self._pages = context.allocate(_BATCH_PAGES * 4)
        self._rows = context.allocate(self._batch * self._page_bytes)
        # A lane for every 16 bytes of one page's keys, in one shard.
        self._groups = -(-shape.kv_heads // len(layers[0]) * shape.head_size * PAGE_SIZE // 8 // 64)
        self._copy: list[Kernel] = []
        self._gather: list[Kernel] = []
        self._scatter: list[Kernel] = []
        for index, shards in enumerate(layers):
            layer = context.constant(np.array([index], np.uint32))
            for shard in shards:
                paged, constants = (self._pages, shard.keys, shard.values), {**shard.layout, "LAYERS": shape.layers}
                self._copy.append(context.kernel("copy_page", shard.layout, *paged))
                self._gather.append(context.kernel("gather_pages", constants, *paged, self._rows, layer))
                self._scatter.append(context.kernel("scatter_pages", constants, *paged, self._rows, layer))

    def copy(self, source: int, target: int) -> None:
        self._run(self._copy, [source, target], 1)

    def read(self, pages: Sequence[int], widths: Sequence[int]) -> Callable[[], list[Bytes]]:
        batches = []
        for at in range(0, len(pages), self._batch):
            own = pages[at : at + self._batch]
            self._run(self._gather, own, len(own))
            batches.append(self._context.stage([Source(self._rows, len(own) * self._page_bytes)]))

        def collect() -> list[Bytes]:
            rows: list[Bytes] = []
            for batch in batches:
                with batch as data:
                    by_page = data.reshape(-1, PAGE_SIZE, self._page_bytes // PAGE_SIZE)
                    rows += [page[:width].copy() for page, width in zip(by_page, widths[len(rows) :], strict=False)]
            return rows

        return collect

    def write(self, pages: Sequence[int], rows: Sequence[Bytes]) -> None:
        for at in range(0, len(pages), self._batch):
            own = pages[at : at + self._batch]
            self._context.write_parts(self._rows, rows[at : at + self._batch], self._page_bytes)
            self._run(self._scatter, own, len(own))
        self._context.submit()

    def _run(self, kernels: list[Kernel], pages: Sequence[int], count: int) -> None:
        self._context.write(self._pages, np.array(pages, np.uint32))
        self._context.enqueue(*(kernel.over(self._groups, count) for kernel in kernels))
