"""The disk tier keeps pages in snapshot files, which outlive the process.

A file is deleted when its last page leaves the table. One thread writes and deletes, in the order of the table's
changes, so the folder is never larger than the table says.
"""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from heapq import nlargest
from itertools import accumulate
from math import ceil, inf
from operator import attrgetter
from typing import Any

from preheat.cache.context import CacheContext
from preheat.cache.index.tree import Node
from preheat.cache.snapshot.codec import Snapshot
from preheat.cache.snapshot.folder import FolderInUse, SnapshotFolder, is_uncached, load
from preheat.cache.snapshot.header import DamagedSnapshot, NewerSnapshot
from preheat.cache.tiers.base import TierRead
from preheat.cache.tiers.pin_files import PinFiles
from preheat.cache.tiers.read_rate import ReadRate
from preheat.cache.tiers.scan import scan_folder
from preheat.cache.tiers.snapshot_tier import SnapshotTier, StoredSnapshot
from preheat.cache.write_options import Retention
from preheat.identity import Key
from preheat.kv_layout import PAGE_SIZE, RowLayout, Rows
from preheat.utils.buffers import BufferPool
from preheat.utils.units import MIB

logger = logging.getLogger(__name__)

_READER_THREADS = min(os.cpu_count() or 1, 16)
_MEASURING_SECONDS = 2
_MEASURED_FILES = 256
_MEASURED_BYTES = 1024 * MIB
_PAGE_CACHE_CHECKS = 8
"""Of the files of one load, at most so many are looked for in the page cache. Each stands for its neighbours."""
# After a restart, a file's modification time is its pages' last use. It may lag by the smaller of these two.
_MAX_MTIME_LAG_SECONDS = 60
_MAX_MTIME_LAG_OF_MAX_AGE = 1 / 100


@dataclass(eq=False, kw_only=True)
class _SnapshotFile(StoredSnapshot):
    """This is the record of one file. Until the file is written, its `size` is an upper bound."""

    path: str
    last_used: float
    is_deleted: bool = False
    is_uncached: bool = False
    """It is set if the file was not in the operating system's page cache when a read of it was last planned."""


class DiskTier(SnapshotTier[_SnapshotFile]):
    """One process at a time writes to a folder. Any other only reads it, and keeps trying to become the writer."""

    name = "disk"
    description = "The disk"
    flush_timeout_seconds = 30

    def __init__(
        self,
        context: CacheContext,
        capacity: int,
        folder: SnapshotFolder,
        max_queued_bytes: int,
        model_tags: Collection[int],
    ) -> None:
        """Indexes the folder, which takes a moment. `model_tags` are those of the models that are being served."""
        super().__init__(context, capacity, max_queued_bytes, _READER_THREADS)
        self.folder = folder
        self.uncached_read_rate = ReadRate(_READER_THREADS)
        """This is the disk's own speed. `read_rate` is that of the page cache, which can be ten times as high."""
        self._read_buffers = BufferPool(3 * _READER_THREADS)  # Some are being read, and others copied out.
        self._owns_folder = False
        self._model_tags = model_tags
        self._files: dict[str, _SnapshotFile] = {}
        # An orphan is a file whose earlier pages are gone. It waits under its parent's key until that page is back.
        self._orphans: dict[Key, list[_SnapshotFile]] = {}
        self._pin_files = PinFiles(context, folder, self.faults)
        self._pins_written_at: tuple[int, int] | None = None
        try:
            folder.acquire()
            self._owns_folder = True
        except OSError as error:
            self.faults.report(
                "folder_in_use" if isinstance(error, FolderInUse) else "write_errors",
                f"Cannot write to {folder.path}: {error.strerror or error}. Its snapshots are used, but none "
                "is added until that changes. --cache-dir chooses another folder",
            )
        self._index_folder()

    @property
    def details(self) -> Mapping[str, object]:
        return {
            "files": len(self._files),
            "queued_bytes": self._queued_bytes,
            "writable": self.is_writable,
            "faults": dict(self.faults.counts),
        }

    @property
    def is_writable(self) -> bool:
        return self._owns_folder

    @property
    def is_behind(self) -> bool:
        return self.is_queue_full

    def make_room(self, tenant: str, size: int, newcomer: Node | None = None) -> bool:
        """Deletes orphans, the oldest first, before it evicts any page that could hit."""
        table = self.table
        if self._orphans and (table.used_bytes + size > table.capacity or table.over_quota(tenant, size)):
            for file in sorted(self._all_orphans(), key=lambda file: file.last_used):
                frees_quota = file.run.namespace.tenant == tenant and table.over_quota(tenant, size)
                if frees_quota or table.used_bytes + size > table.capacity:
                    self._remove_snapshot(file)
        return super().make_room(tenant, size, newcomer)

    def reads(self, nodes: Sequence[Node], layout: RowLayout) -> list[TierRead]:
        _check_page_cache(list(dict.fromkeys(map(self.table.locations.__getitem__, nodes))))
        return super().reads(nodes, layout)

    def touch(self, nodes: Sequence[Node]) -> None:
        """Renews the modification times of the pages' files, so that their age survives a restart."""
        now = self.context.clock()
        max_lag = min(_MAX_MTIME_LAG_SECONDS, self.context.max_age * _MAX_MTIME_LAG_OF_MAX_AGE)
        for file in dict.fromkeys(map(self.table.locations.get, nodes)):
            if file and self._owns_folder and now - file.last_used > max_lag:
                file.last_used = now
                self._writer.submit(partial(os.utime, file.path, (now, now)))

    def purge(self, tenant: str | None) -> Future[Any]:
        for file in self._all_orphans():
            if tenant in (None, file.run.namespace.tenant):
                self._remove_snapshot(file)
        self._write_pins()
        # Files that the table never knew must go too: a newer release's, or another process's.
        return self._writer.submit(partial(self.folder.purge, tenant))

    def maintain(self) -> None:
        """Tries to become the folder's writer, deletes expired orphans, saves the pins, and frees idle buffers."""
        self._read_buffers.trim()
        if not self._owns_folder:
            with suppress(OSError):
                self.folder.acquire()
                logger.info("%s can now be written to", self.folder.path)
                self._owns_folder = True
                self._index_folder()
        with self.context.lock:
            for file in self._all_orphans():
                if self._is_expired(file):
                    self._remove_snapshot(file)
            self._write_pins()

    def measure_reads(self) -> None:
        """Times the files that were used last, in three rounds, of which a later replaces an earlier of its kind.

        The first also pays for the buffers. The last reads the second's files again, which are then in the page cache.
        """
        with self.context.lock:
            written = (file for file in self._files.values() if not file.unwritten)
            files = nlargest(_MEASURED_FILES, written, attrgetter("last_used"))
        files = files[: 1 + sum(total < _MEASURED_BYTES for total in accumulate(file.size for file in files))]

        def read(file: _SnapshotFile) -> bool:
            return bool(load(file.path, self._read_buffers))

        half = len(files) // 2
        for sample in filter(None, (files[:half], files[half:], files[half:])):
            _check_page_cache(sample)
            rate = self.uncached_read_rate if any(file.is_uncached for file in sample) else self.read_rate
            starts = [partial(self._readers.submit, read, file) for file in sample]
            rate.time_reads(starts, sum(file.size for file in sample), _MEASURING_SECONDS)

    def close(self) -> None:
        with self.context.lock:
            self._write_pins()
        self._flush_or_warn()
        self._stop_threads()
        self.folder.release()

    def _read_rate_of(self, stored: _SnapshotFile) -> ReadRate:
        return self.uncached_read_rate if stored.is_uncached else self.read_rate

    def _size_bound(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> int:
        return Snapshot.of(nodes, rows, layout).size_bound

    def _store(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> None:
        assert nodes[0].parent
        snapshot = Snapshot.of(nodes, rows, layout)
        path = self.folder.new_path(snapshot.run.namespace.tenant)
        file = _SnapshotFile(run=snapshot.run, size=snapshot.size_bound, path=path, last_used=self.context.clock())
        self._add_file(file)
        self._queue_write(file, snapshot, partial(self._write_file, file, snapshot))
        self._attach(file, nodes[0].parent)

    def _add_file(self, file: _SnapshotFile) -> None:
        self._files[file.path] = file
        self.table.charge(file.run.namespace.tenant, file.size)

    def _remove_snapshot(self, file: _SnapshotFile) -> None:
        """Forgets a file, and queues its deletion if this process owns the folder."""
        file.is_deleted = True
        del self._files[file.path]
        self.table.charge(file.run.namespace.tenant, -file.size)
        orphans = self._orphans.get(file.run.parent_key, [])
        if file in orphans:
            orphans.remove(file)
            if not orphans:
                del self._orphans[file.run.parent_key]
        if self._owns_folder:
            self._writer.submit(partial(self._unlink, file.path))

    def _attach(self, file: _SnapshotFile, parent: Node) -> None:
        """Puts a file's pages in the index under `parent`, and then those of the orphans that follow on from them."""
        pending = [(file, parent)]
        while pending:
            file, parent = pending.pop()
            retention = Retention(max_age=file.run.max_age or inf)
            for node in self._index_pages(file, parent, file.last_used, retention):
                if node.key in self._orphans:
                    pending += [(orphan, node) for orphan in self._orphans.pop(node.key)]
            if not file.nodes:  # Other files hold all of its pages.
                self._remove_snapshot(file)

    def _all_orphans(self) -> list[_SnapshotFile]:
        return [file for files in self._orphans.values() for file in files]

    def _is_expired(self, file: _SnapshotFile) -> bool:
        return self.context.clock() - file.last_used > min(self.context.max_age, file.run.max_age or inf)

    def _write_pins(self) -> None:
        """Queues a write of the pin files, if the pins or the pages on disk have changed since the last one."""
        version = (self.context.pins.version, self.table.used_bytes)
        if self._owns_folder and version != self._pins_written_at:
            self._pins_written_at = version
            self._writer.submit(partial(self._pin_files.write, self._pin_files.take_changes(self.table.locations)))

    def _index_folder(self) -> None:
        """Adds the folder's files that are not known yet to the index. It reads their headers without the lock."""
        scanned = scan_folder(self.folder, self._files, self._model_tags, self.faults, may_delete=self._owns_folder)
        deadlines = self._pin_files.read()
        files = [
            _SnapshotFile(run=run, size=size, path=path, last_used=last_used) for path, run, size, last_used in scanned
        ]
        with self.context.lock:
            # The files come in any order, so each starts as an orphan, and is attached once its parent page is.
            for file in files:
                self._add_file(file)
                self._orphans.setdefault(file.run.parent_key, []).append(file)
                if self._is_expired(file):
                    self._remove_snapshot(file)
            first_files = [file for file in self._all_orphans() if file.run.token_start == 0]
            roots = [self.context.index.root(file.run.namespace) for file in first_files]
            for parent in [*roots, *self.table.locations]:
                for file in self._orphans.pop(parent.key, ()):
                    self._attach(file, parent)
            self._pin_files.apply(deadlines, self.table.locations)
            self._drop_superseded_tails(files)
            for tenant in list(self.table.bytes_by_tenant):  # The budgets may be smaller than they were.
                self.make_room(tenant, 0)

    def _drop_superseded_tails(self, files: list[_SnapshotFile]) -> None:
        """Drops each file's partial last page if the tier also has a longer page that starts with the same tokens."""
        tails = [file.nodes[-1] for file in files if file.nodes and file.run.length % PAGE_SIZE]
        for tail in tails:
            assert tail.parent
            held = [page for page in tail.parent.extensions(tail.tokens) if page in self.table.locations]
            if len(held) > 1:  # One of them is the tail itself.
                self.drop(tail)

    # The methods below run on the tier's threads, without the lock.

    def _write_file(self, file: _SnapshotFile, snapshot: Snapshot) -> None:
        """Writes a file unless it was evicted while it waited, and corrects its size from the bound to the truth."""
        if file.is_deleted:
            return
        try:
            header, body = self._encoder.encode(snapshot)
            self.folder.write(file.path, (header, body))
        except (OSError, MemoryError) as error:
            self.faults.report("write_errors", f"Cannot write {file.path}: {error}. Its pages stay off the disk")
            self._drop_pages_of(file)
            return
        size = len(header) + len(body)
        with self.context.lock:
            if not file.is_deleted:
                self.table.charge(file.run.namespace.tenant, size - file.size)
                file.size = size

    def _unlink(self, path: str) -> None:
        try:
            os.unlink(path)
        except FileNotFoundError:
            pass
        except OSError as error:
            self.faults.report("write_errors", f"Cannot delete {path}: {error.strerror}")

    def _fetch(self, file: _SnapshotFile, layout: RowLayout) -> Snapshot | None:
        try:
            with self._read_rate_of(file).measuring(file.size):
                snapshot = load(file.path, self._read_buffers)
            if snapshot.run != file.run or snapshot.layout != layout:
                raise DamagedSnapshot("it holds other tokens or rows than it did")
        except FileNotFoundError:
            if not file.is_deleted:  # An eviction between the look-up and the read is no fault.
                self.faults.report("missing", f"{file.path} has disappeared, so its tokens are computed again")
                self._drop_missing_files()
        except (DamagedSnapshot, NewerSnapshot) as error:
            self.faults.report("damaged", f"{file.path} is damaged, so its tokens are computed again: {error}")
        except (OSError, MemoryError) as error:
            self.faults.report("read_errors", f"Cannot read {file.path}, so its tokens are computed again: {error}")
            raise  # The file may be intact, so it stays.
        else:
            return snapshot
        self._drop_pages_of(file)
        return None

    def _drop_missing_files(self) -> None:
        """Drops the pages of every file that has disappeared.

        Files seldom disappear alone, and pages that the table still listed would not be written again.
        """
        with self.context.lock:
            written = [file for file in self._files.values() if not file.unwritten]
        present = set(self.folder.scan().snapshots)
        for file in written:
            if file.path not in present:
                self._drop_pages_of(file)


def _check_page_cache(files: Sequence[_SnapshotFile]) -> None:
    """Notes which of these files would have to come from the disk itself."""
    group_size = ceil(len(files) / _PAGE_CACHE_CHECKS) or 1
    for start in range(0, len(files), group_size):
        neighbours = files[start : start + group_size]
        largest = max(neighbours, key=attrgetter("size"))
        are_uncached = is_uncached(largest.path, largest.size)
        for file in neighbours:
            file.is_uncached = are_uncached
