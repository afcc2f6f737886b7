"""These protocols are what the cache asks of a device's memory. Only the thread that owns the device calls a store."""

from collections.abc import Callable, Sequence
from typing import Protocol

from preheat.kv_layout import Rows


class PageStore(Protocol):
    """This is the memory behind a pool of pages."""

    pages: int
    """The store has room for this many pages, which are numbered from 0."""

    def copy_page(self, source: int, target: int) -> None:
        """Copies one page's KV over another's, on the device."""

    def read_pages(self, pages: Sequence[int], widths: Sequence[int], /) -> Callable[[], list[Rows]]:
        """Starts to copy so many tokens of each page to the host. Any thread may call the result, to wait for them."""

    def write_pages(self, pages: Sequence[int], rows: Sequence[Rows]) -> None:
        """Uploads rows to the start of each page."""


class StateStore(Protocol):
    """This is the memory behind a model's recurrent states."""

    states: int
    """The store has room for this many states, which are numbered from 0."""

    def zero_state(self, state_index: int) -> None: ...

    def copy_state(self, source: int, target: int) -> None: ...

    def read_state(self, state_index: int, start: int, stop: int) -> Callable[[], Rows]:
        """Starts to copy a range of a state's bytes to the host. Any thread may call the result, to wait for them."""

    def write_state(self, state_index: int, start: int, data: Rows) -> None: ...
