"""Moves pages between the store and the host.

A kernel converts between the store's layout and the lower tiers' rows, in the steps' own stream, so it needs no other
ordering. The slow part, the copy over the bus, has a stream for each direction, and overlaps with the steps.
"""

from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch

from preheat.devices.base import Bytes
from preheat.devices.cuda.context import Context, Tensor, cuda_errors
from preheat.devices.cuda.kernels.pages import move_pages
from preheat.devices.cuda.pinned import PinnedPage, PinnedPages
from preheat.kv_layout import PAGE_SIZE, RowLayout

_UPLOADS_AHEAD = 4
_RUNS_PER_SLAB = 2

_HostPage = tuple[Tensor, int]
"""This is a page of pinned memory: a tensor of the shape [pages, page_bytes], and an index into it."""


class _UploadBuffer:
    """Room for one run of pages on its way to the store."""

    def __init__(self, context: Context, pages: int, page_bytes: int) -> None:
        self.on_card = context.empty(pages, page_bytes, dtype=torch.uint8)
        self.on_host = context.staging(pages, page_bytes, dtype=torch.uint8)
        """Rows that are not in pinned memory are copied here first."""
        self.sources: Sequence[Bytes] = ()
        """These rows must stay where they are until they have `arrived`."""
        self.arrived = context.runtime.Event()
        self.stored = context.runtime.Event()


class PageMover:
    """Reads and writes the pages of one store."""

    def __init__(self, context: Context, kv: Tensor, layout: RowLayout, padded_head_size: int) -> None:
        self._context = context
        self._kv = kv
        self._padded_head_size = padded_head_size
        self._page_bytes = layout.token_bytes * PAGE_SIZE
        self._run_pages = layout.run_pages
        self._pinned = PinnedPages(context, self._page_bytes, _RUNS_PER_SLAB * layout.run_pages)
        self._buffers = deque(_UploadBuffer(context, layout.run_pages, self._page_bytes) for _ in range(_UPLOADS_AHEAD))
        self._upload_stream = context.runtime.Stream()
        self._download_stream = context.runtime.Stream()
        # The buffers' memory may have belonged to tensors that queued kernels still use.
        self._upload_stream.wait_stream(context.runtime.current_stream())

    def read(self, pages: Sequence[int], widths: Sequence[int]) -> Callable[[], list[Bytes]]:
        """Gathers the pages on the card, and returns a function that brings them to the host."""
        runtime = self._context.runtime
        on_card = self._context.empty(len(pages), self._page_bytes, dtype=torch.uint8)
        self._convert(pages, on_card, to_rows=True)
        gathered = runtime.Event()
        gathered.record()

        @cuda_errors
        def collect() -> list[Bytes]:
            targets = self._pinned.take(len(pages))
            arrived = runtime.Event()
            with runtime.stream(self._download_stream):
                gathered.wait()
                for span, on_host in _consecutive([(page.slab.pages, page.index) for page in targets]):
                    on_host.copy_(on_card[span], non_blocking=True)
                arrived.record()
            arrived.synchronize()
            # A part of a page would hold on to all of its place.
            return [
                page.rows() if width == PAGE_SIZE else page.rows()[:width].copy()
                for page, width in zip(targets, widths, strict=True)
            ]

        return collect

    def write(self, pages: Sequence[int], rows: Sequence[Bytes]) -> None:
        """Queues the copies and the conversion. It waits only if the bus is several runs behind."""
        for first in range(0, len(pages), self._run_pages):
            run = slice(first, first + self._run_pages)
            self._write_run(pages[run], rows[run])

    def _write_run(self, pages: Sequence[int], rows: Sequence[Bytes]) -> None:
        self._buffers.rotate()
        buffer = self._buffers[0]
        buffer.arrived.synchronize()
        buffer.sources = rows
        staging = buffer.on_host.numpy()
        sources: list[_HostPage] = []
        for index, page_rows in enumerate(rows):
            if isinstance(page_rows.base, PinnedPage):
                sources.append((page_rows.base.slab.pages, page_rows.base.index))
            else:
                staging[index, : page_rows.size].reshape(page_rows.shape)[:] = page_rows
                sources.append((buffer.on_host, index))

        with self._context.runtime.stream(self._upload_stream):
            buffer.stored.wait()
            for span, on_host in _consecutive(sources):
                buffer.on_card[span].copy_(on_host, non_blocking=True)
            buffer.arrived.record()
        buffer.arrived.wait()
        self._convert(pages, buffer.on_card, to_rows=False)
        buffer.stored.record()

    def _convert(self, pages: Sequence[int], rows: Tensor, *, to_rows: bool) -> None:
        layers, _, store_pages, kv_heads, _, head_size = self._kv.shape
        page_numbers = self._context.upload_words(array("i", pages).tobytes())
        self._context.launch(
            move_pages,
            (kv_heads, layers * 2, len(pages)),
            *(self._kv, rows.view(torch.float16), page_numbers, store_pages),
            TO_ROWS=to_rows,
            HEAD_SIZE=head_size,
            PADDED_HEAD_SIZE=self._padded_head_size,
        )


def _consecutive(pages: Sequence[_HostPage]) -> Iterator[tuple[slice, Tensor]]:
    """Yields each stretch of the list whose pages follow one another in memory, with that memory."""
    start = 0
    for end, (memory, index) in enumerate(pages, 1):
        if end == len(pages) or pages[end][0] is not memory or pages[end][1] != index + 1:
            yield slice(start, end), memory[index + 1 - (end - start) : index + 1]
            start = end
