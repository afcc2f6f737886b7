"""The CPU's pool of KV pages and recurrent states."""

from collections.abc import Callable, Sequence

import numpy as np

from preheat.devices.base import Bytes, Floats, KVStore
from preheat.devices.batch import Batch
from preheat.devices.cpu.cores import Cores
from preheat.devices.cpu.linear import CpuMatrix
from preheat.devices.cpu.step import CpuStep
from preheat.devices.uniform import UniformSpec
from preheat.kv_layout import PAGE_SIZE
from preheat.kv_spec import CacheSpec


class CpuStore(KVStore[Floats, CpuMatrix, Floats]):
    """Holds all KV in one array of the shape [layers, 2, kv_heads, slots, head_size].

    Slots come second to last, so that consecutive pages make one matrix, which BLAS reads in place.
    """

    windows: "CpuStore | None"

    def __init__(self, spec: CacheSpec, pages: int, states: int, window_pages: int, cores: Cores) -> None:
        self.pages = pages
        self.states = states
        self.windows = CpuStore(spec.windows, window_pages, 0, 0, cores) if spec.windows else None
        self._cores = cores
        self._shape = shape = UniformSpec(spec)
        layers = len(spec.attention_layers)
        self._kv = np.zeros((layers, 2, shape.kv_heads, pages * PAGE_SIZE, shape.head_size), np.float32)
        layer_bytes = shape.recurrent.state_bytes if shape.recurrent else 0
        self._states = np.zeros((states, len(spec.state_layers), layer_bytes), np.uint8)

    def begin_step(self, batch: Batch) -> CpuStep:
        self._cores.prepare_for(len(batch.tokens))
        in_windows = self.windows.begin_step(batch.in_windows) if self.windows else None
        return CpuStep(batch, self._shape, self._kv, self._states, in_windows, self._cores)

    def copy_page(self, source: int, target: int) -> None:
        by_page = self._kv.reshape(-1, self.pages, PAGE_SIZE * self._shape.head_size)
        by_page[:, target] = by_page[:, source]

    def read_pages(self, pages: Sequence[int], widths: Sequence[int]) -> Callable[[], list[Bytes]]:
        copies = [self._page_by_token(page, width).copy() for page, width in zip(pages, widths, strict=True)]
        return lambda: [_as_float16_rows(copy) for copy in copies]

    def write_pages(self, pages: Sequence[int], rows: Sequence[Bytes]) -> None:
        for page, page_rows in zip(pages, rows, strict=True):
            target = self._page_by_token(page, len(page_rows))
            target[:] = page_rows.view("<f2").reshape(target.shape)

    def zero_state(self, state_index: int) -> None:
        self._states[state_index] = 0

    def copy_state(self, source: int, target: int) -> None:
        self._states[target] = self._states[source]

    def read_state(self, state_index: int, start: int, stop: int) -> Callable[[], Bytes]:
        copy = self._states[state_index].reshape(-1)[start:stop].copy()
        return lambda: copy

    def write_state(self, state_index: int, start: int, data: Bytes) -> None:
        self._states[state_index].reshape(-1)[start : start + len(data)] = data

    def _page_by_token(self, page: int, tokens: int) -> Floats:
        """Returns a view of a page's first tokens, in the shape [tokens, layers, 2, kv_heads, head_size]."""
        first_slot = page * PAGE_SIZE
        return np.moveaxis(self._kv[:, :, :, first_slot : first_slot + tokens], 3, 0)


def _as_float16_rows(by_token: Floats) -> Bytes:
    values = by_token.reshape(len(by_token), -1)
    rows = np.empty((len(values), values.shape[1] * 2), np.uint8)
    rows.view("<f2")[:] = values
    return rows
