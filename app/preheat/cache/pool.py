"""The device tier. Each page is free, private to one lease, or held for a node of the index."""

import heapq
import time
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence
from typing import Protocol

from preheat.cache.books import Books
from preheat.cache.index import Node
from preheat.cache.ledger import Ledger
from preheat.cache.promotion import Speeds
from preheat.cache.rows import RowLayout, Rows
from preheat.cache.tiers.base import AnyTier

_WAIT_FOR_TIER = 5.0  # seconds that pages wait on the device for a tier that is behind


class PageStore(Protocol):
    """The memory behind a pool. Only the thread that owns the device calls it."""

    pages: int

    def copy_page(self, source: int, target: int) -> None: ...

    def read_pages(self, pages: Sequence[int], widths: Sequence[int]) -> list[Rows]: ...

    def write_pages(self, pages: Sequence[int], rows: Sequence[Rows]) -> None: ...


class PagePool:
    def __init__(
        self, books: Books, tiers: Sequence[AnyTier], store: PageStore, page_bytes: int, layout: RowLayout
    ) -> None:
        self.books = books
        self.tiers = tiers
        self.store = store
        self.page_bytes = page_bytes
        self.layout = layout
        self.speeds = Speeds()
        self.ledger: Ledger[int] = Ledger(books, store.pages * page_bytes)
        self.in_use: Counter[str] = Counter()
        """For each tenant, the pages that its leases hold, shared or private."""
        # A heap: handing out the lowest first keeps a sequence's pages in runs, which the CPU reads in place.
        self.free = list(range(store.pages))
        self.unsaved: OrderedDict[Node, float] = OrderedDict()
        """Pages that a lower tier still lacks, parents first, with the time since when."""

    def allocate(self, tenant: str, count: int) -> list[int] | None:
        """Private pages, evicting cached ones for them. None, with nothing evicted, if leases hold too many."""
        if count > self.store.pages - self.in_use.total():
            return None
        self._charge_private(tenant, count)
        try:
            victims = self.ledger.victims(tenant, must_fit=True)
            while len(self.free) < count:
                self._evict(next(victims))
        except BaseException:  # saving a victim reads the device, which may be lost
            self._charge_private(tenant, -count)
            raise
        return [heapq.heappop(self.free) for _ in range(count)]

    def give_back(self, tenant: str, pages: Sequence[int]) -> None:
        self._charge_private(tenant, -len(pages))
        for page in pages:
            heapq.heappush(self.free, page)

    def publish(self, node: Node, page: int) -> None:
        """Turn a private page into the node's."""
        self.in_use[node.namespace.tenant] -= 1
        self.ledger.add(node, page)

    def withdraw(self, node: Node) -> int:
        """Make a node's page private again."""
        self.in_use[node.namespace.tenant] += 1
        self.unsaved.pop(node, None)
        return self.ledger.remove(node)

    def drop(self, node: Node) -> None:
        self.give_back(node.namespace.tenant, [self.withdraw(node)])

    def move_pin(self, old: Node | None, new: Node | None) -> None:
        if new:
            self.in_use[new.namespace.tenant] += self.ledger.pin(new)
        if old:
            self.in_use[old.namespace.tenant] -= self.ledger.unpin(old)

    def enforce_quota(self, tenant: str) -> None:
        while self.ledger.over_quota(tenant) and (node := self.ledger.victim(tenant)):
            self._evict(node)

    def save_later(self, path: Iterable[Node]) -> None:
        now = time.monotonic()
        for node in path:
            if node not in self.unsaved and any(tier.lacks(node) for tier in self.tiers):
                self.unsaved[node] = now

    def save_some(self, *, hurry: bool = False) -> bool:
        """Write the oldest run of unsaved pages to the lower tiers. Returns whether it did."""
        with self.books.lock:
            run: list[Node] = []
            for node, since in self.unsaved.items():
                if run and (node.parent is not run[-1] or len(run) == self.layout.run_pages):
                    break
                is_held_up = any(tier.is_behind for tier in self.tiers) and time.monotonic() - since < _WAIT_FOR_TIER
                if is_held_up and not hurry:
                    return False
                run.append(node)
            pages = [self.ledger.places[node] for node in run]
            tiers = [tier for tier in self.tiers if any(map(tier.wants, run))]
        if not run:
            return False
        # Another thread can drop these pages meanwhile, but only this one can overwrite them.
        rows = self.store.read_pages(pages, [node.width for node in run]) if tiers else []
        with self.books.lock:
            kept = next((at for at, node in enumerate(run) if node not in self.unsaved), len(run))
            for node in run[:kept]:
                del self.unsaved[node]
            for tier in tiers if kept else ():
                tier.write(run[:kept], rows[:kept], self.layout)
        return True

    def forgo_saving(self) -> None:
        with self.books.lock:
            self.unsaved.clear()

    def _evict(self, node: Node) -> None:
        while node in self.unsaved:
            self.save_some(hurry=True)
        self.drop(node)

    def _charge_private(self, tenant: str, pages: int) -> None:
        self.in_use[tenant] += pages
        self.ledger.charge(tenant, pages * self.page_bytes)
