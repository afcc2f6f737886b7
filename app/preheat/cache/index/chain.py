"""A `Chain` keeps the tokens of consecutive pages side by side, so that one comparison matches thousands of pages.

a ── a ── a ─┬─ a ── a      Each whole page of the index is in one chain. It joins that of the page before it,
             └─ b ── b      unless that chain already goes on. So a look-up takes a step for each branch.
"""

from bisect import bisect_left
from typing import Generic, TypeVar

from preheat.kv_layout import PAGE_SIZE
from preheat.utils.tokens import TOKEN_BYTES

PACKED_PAGE_BYTES = PAGE_SIZE * TOKEN_BYTES
"""A whole page's tokens take this many bytes when they are packed."""

Page = TypeVar("Page")


class Chain(Generic[Page]):
    """A chain grows and shrinks only at its end, since only a leaf enters or leaves the index."""

    __slots__ = ("_first_depth", "_tokens", "pages")

    def __init__(self, first_depth: int) -> None:
        self.pages: list[Page] = []
        self._first_depth = first_depth
        self._tokens = bytearray()

    def append(self, page: Page, tokens: bytes) -> None:
        self.pages.append(page)
        self._tokens += tokens

    def pop(self) -> None:
        self.pages.pop()
        del self._tokens[-PACKED_PAGE_BYTES:]

    def matching(self, depth: int, tokens: memoryview) -> list[Page]:
        """Returns the pages from this depth on, for as long as they spell out the start of these packed tokens."""
        first = depth - self._first_depth

        def differs_within(num_pages: int) -> bool:
            return not self._tokens.startswith(tokens[: num_pages * PACKED_PAGE_BYTES], first * PACKED_PAGE_BYTES)

        count = min(len(self.pages) - first, len(tokens) // PACKED_PAGE_BYTES)
        if differs_within(count):
            count = bisect_left(range(1, count), True, key=differs_within)
        return self.pages[first : first + count]
