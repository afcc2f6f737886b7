"""`SnapshotTier` is the base of the disk tier and the shared tier, which both store runs of pages as snapshots."""

import logging
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import TypeVar

from preheat.cache.context import CacheContext
from preheat.cache.index.tree import Node
from preheat.cache.snapshot.codec import Snapshot, SnapshotEncoder
from preheat.cache.snapshot.header import PageRun
from preheat.cache.tiers.base import Tier, TierRead, completed_read
from preheat.cache.tiers.read_rate import ReadRate
from preheat.cache.write_options import Retention
from preheat.kv_layout import PAGE_SIZE, RowLayout, Rows
from preheat.utils.executor import DaemonExecutor

logger = logging.getLogger(__name__)


@dataclass(eq=False, kw_only=True)
class StoredSnapshot:
    """This is a tier's record of one snapshot. It is the location of each of the snapshot's pages in the table."""

    run: PageRun
    size: int
    nodes: list[Node] = field(default_factory=list)
    """The table finds these of the run's pages in this snapshot."""
    unwritten: Snapshot | None = None
    """This holds the snapshot's content while its write is queued."""


Stored = TypeVar("Stored", bound=StoredSnapshot)


class SnapshotTier(Tier[Stored]):
    """Such a tier lies outside the process, so one thread writes to it in order, and several threads read from it.

    A snapshot's pages enter the table when its write is queued, and are read from memory until that write is done.
    They leave the table one by one.
    """

    description: str
    """Log lines about the tier start with these words."""
    flush_timeout_seconds: int

    def __init__(self, context: CacheContext, capacity: int, max_queued_bytes: int, reader_threads: int) -> None:
        super().__init__(context, capacity)
        self.read_rate = ReadRate(reader_threads)
        self._max_queued_bytes = max_queued_bytes
        self._queued_bytes = 0
        self._reader_count = reader_threads
        self._encoder = SnapshotEncoder()
        self._writer = DaemonExecutor(f"{self.name}-write", 1)
        self._readers = DaemonExecutor(f"{self.name}-read", reader_threads)

    @property
    @abstractmethod
    def is_writable(self) -> bool:
        """Says whether the tier can take snapshots at present."""

    @property
    def is_queue_full(self) -> bool:
        return self._queued_bytes >= self._max_queued_bytes

    @property
    def is_queue_half_full(self) -> bool:
        return 2 * self._queued_bytes >= self._max_queued_bytes

    def lacks(self, node: Node) -> bool:
        """Counts a page as lacking only if the tier could take it now, and its retention lets it leave memory."""
        return self.is_writable and node.retention is not None and node.retention.durable and super().lacks(node)

    def write(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> None:
        if self.is_queue_full:
            message = f"{self.description} cannot keep up, so some pages are not written to it"
            self.faults.report("dropped_writes", message)
        else:
            super().write(nodes, rows, layout)

    def reads(self, nodes: Sequence[Node], layout: RowLayout) -> list[TierRead]:
        """Returns one read for each snapshot that holds some of these pages."""
        reads = []
        for stored, group in groupby(nodes, self.table.locations.__getitem__):
            wanted = list(group)
            first_page = wanted[0].depth - stored.run.token_start // PAGE_SIZE
            pages = slice(first_page, first_page + len(wanted))
            if stored.unwritten:
                reads.append(TierRead(self, wanted, 0.0, partial(completed_read, stored.unwritten.rows[pages])))
            else:
                start = partial(self._readers.submit, partial(self._read_pages, stored, pages, layout))
                seconds = self._read_rate_of(stored).seconds_for(stored.size) or 0.0
                reads.append(TierRead(self, wanted, seconds, start, stored.size, seconds * self._reader_count))
        return reads

    def note_declined(self, reads: Sequence[TierRead]) -> None:
        for rate, same_rate in groupby(reads, lambda read: self._read_rate_of(self.table.locations[read.nodes[0]])):
            rate.probe(list(same_rate))

    def drop(self, node: Node) -> None:
        stored = self.table.remove(node)
        stored.nodes.remove(node)
        if not stored.nodes:
            self._remove_snapshot(stored)

    def flush(self) -> bool:
        """Waits for the writes that are queued so far, and returns whether they ended in time. Hold no lock."""
        return self._writer.drain(self.flush_timeout_seconds)

    @abstractmethod
    def _remove_snapshot(self, stored: Stored) -> None:
        """Removes the record of a snapshot that has no page in the table."""

    @abstractmethod
    def _fetch(self, stored: Stored, layout: RowLayout) -> Snapshot | None:
        """Reads and checks a snapshot, on a reader thread and without the lock.

        If the snapshot is lost or damaged, it reports the fault, drops the pages, and returns None.
        """

    def _read_rate_of(self, stored: Stored) -> ReadRate:
        return self.read_rate

    def _index_pages(self, stored: Stored, parent: Node, last_used: float, retention: Retention) -> list[Node]:
        """Adds a snapshot's pages to the index under `parent`, and returns them. The table gets those that it lacks."""
        nodes = self.context.index.add_pages(parent, stored.run.tokens)
        for node in nodes:
            node.last_used = max(node.last_used, last_used)
            node.retention = retention.widened(node.retention)
        for is_held, group in groupby(nodes, self.table.locations.__contains__):
            if not is_held:
                run = list(group)
                self.table.add_run(run, [stored] * len(run))
                stored.nodes += run
        return nodes

    def _drop_pages_of(self, stored: Stored) -> None:
        """Drops all of a snapshot's pages, the last first. It takes the lock."""
        with self.context.lock:
            for node in stored.nodes[::-1]:
                self.drop(node)

    def _queue_write(self, stored: Stored, snapshot: Snapshot, write: Callable[[], None]) -> None:
        """Has the writer thread call `write`, and serves the snapshot from memory until then."""
        size = stored.size
        stored.unwritten = snapshot
        self._queued_bytes += size

        def write_and_dequeue() -> None:
            try:
                write()
            finally:
                with self.context.lock:
                    self._queued_bytes -= size
                    stored.unwritten = None

        self._writer.submit(write_and_dequeue)

    def _read_pages(self, stored: Stored, pages: slice, layout: RowLayout) -> Sequence[Rows] | None:
        """Carries out one read, on a reader thread."""
        snapshot = self._fetch(stored, layout)
        if snapshot is None:
            return None
        with self.context.lock:
            snapshot.restore_last_hidden_states(stored.nodes)
        return snapshot.pages()[pages]

    def _flush_or_warn(self) -> None:
        if not self.flush():
            logger.warning("%s did not finish its writes in %d s", self.description, self.flush_timeout_seconds)

    def _stop_threads(self) -> None:
        self._writer.shutdown(wait=False)
        self._readers.shutdown(wait=False)
