"""Pages in snapshot files.

A file's pages enter the ledger when its write is queued, and are read from memory until that is done. They leave
one by one, and the file goes with the last. One thread writes and deletes, in the order of the ledger's changes,
so the folder is never larger than the ledger says.
"""

import logging
import os
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from math import inf
from typing import Any

from preheat.cache.context import CacheContext
from preheat.cache.index.tree import Node
from preheat.cache.snapshot.codec import Encoder, Snapshot
from preheat.cache.snapshot.folder import FolderInUse, SnapshotFolder, load
from preheat.cache.snapshot.header import DamagedSnapshot, NewerSnapshot, Run
from preheat.cache.tiers.base import Read, Tier, ready
from preheat.cache.tiers.pin_files import PinFiles
from preheat.cache.tiers.scan import scan_folder
from preheat.cache.write_options import Retention
from preheat.identity import Key
from preheat.kv_layout import PAGE_SIZE, RowLayout, Rows
from preheat.utils.executor import DaemonExecutor
from preheat.utils.throughput import Throughput
from preheat.utils.units import MIB

logger = logging.getLogger(__name__)

_READERS = min(os.cpu_count() or 1, 8)
_TOUCH_SECONDS = 60  # a file's time is its pages' age after a restart; it may lag by this much
_CLOSE_SECONDS = 30


@dataclass(eq=False)
class _File:
    path: str
    run: Run
    size: int
    used: float
    nodes: list[Node]
    """Those of its pages that the ledger finds here."""
    unwritten: Snapshot | None = None
    deleted: bool = False


class DiskTier(Tier[_File]):
    name = "disk"

    def __init__(
        self, context: CacheContext, capacity: int, folder: SnapshotFolder, queue_bytes: int, models: Collection[int]
    ) -> None:
        """Indexes the folder, which takes a moment. `models` are the fingerprints that are being served."""
        super().__init__(context, capacity)
        self.folder = folder
        self.writable = False
        self.read_rate = Throughput(16 * MIB, 0.016)
        self._queue_bytes = queue_bytes
        self._queued = 0
        self._models = models
        self._files: dict[str, _File] = {}
        # Files whose earlier pages are gone, by the key of the last of those. They return when it does.
        self._orphans: dict[Key, list[_File]] = {}
        self._pin_files = PinFiles(context, folder, self.faults)
        self._pins_written: object = None
        self._encoder = Encoder()
        self._writer, self._readers = DaemonExecutor("disk-write", 1), DaemonExecutor("disk-read", _READERS)
        try:
            folder.acquire()
            self.writable = True
        except OSError as error:
            self.faults.report(
                "folder_in_use" if isinstance(error, FolderInUse) else "write_errors",
                f"Cannot write to {folder.path}: {error.strerror or error}. Its snapshots are used, but none "
                "is added until that changes. --cache-dir chooses another folder",
            )
        self._index_folder()

    @property
    def details(self) -> Mapping[str, object]:
        state = {"files": len(self._files), "queued_bytes": self._queued, "writable": self.writable}
        return state | {"faults": dict(self.faults.counts)}

    @property
    def is_behind(self) -> bool:
        return self._queued >= self._queue_bytes

    def reads(self, nodes: Sequence[Node], layout: RowLayout) -> list[Read]:
        reads = []
        for file, group in groupby(nodes, self.table.locations.__getitem__):
            own = list(group)
            first = own[0].depth - file.run.token_start // PAGE_SIZE
            pages = slice(first, first + len(own))
            if file.unwritten:
                reads.append(Read(self, own, 0.0, partial(ready, file.unwritten.rows[pages])))
            else:
                start = partial(self._readers.submit, partial(self._load, file, pages, layout))
                reads.append(Read(self, own, self.read_rate.seconds_for(file.size) or 0.0, start))
        return reads

    def write(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> None:
        if self.is_behind:
            self.faults.report("dropped_writes", "The disk cannot keep up, so some pages are not written to it")
        else:
            super().write(nodes, rows, layout)

    def lacks(self, node: Node) -> bool:
        return self.writable and node.retention is not None and node.retention.durable and super().lacks(node)

    def make_room(self, tenant: str, size: int) -> bool:
        table = self.table
        if self._orphans and (table.used + size > table.capacity or table.over_quota(tenant, size)):
            for file in sorted(self._orphaned(), key=lambda file: file.used):
                is_own_excess = file.run.namespace.tenant == tenant and table.over_quota(tenant, size)
                if is_own_excess or table.used + size > table.capacity:
                    self._delete(file)
        return super().make_room(tenant, size)

    def drop(self, node: Node) -> None:
        file = self.table.remove(node)
        file.nodes.remove(node)
        if not file.nodes:
            self._delete(file)

    def touch(self, nodes: Sequence[Node]) -> None:
        now = self.context.clock()
        for file in dict.fromkeys(map(self.table.locations.get, nodes)):
            if file and self.writable and now - file.used > min(_TOUCH_SECONDS, self.context.max_age / 100):
                file.used = now
                self._writer.submit(partial(os.utime, file.path, (now, now)))

    def purge(self, tenant: str | None) -> Future[Any]:
        for file in self._orphaned():
            if tenant in (None, file.run.namespace.tenant):
                self._delete(file)
        self._write_pins()
        # Files that the ledger never knew must go too: a newer release's, or another process's.
        return self._writer.submit(partial(self.folder.purge, tenant))

    def maintain(self) -> None:
        if not self.writable:
            with suppress(OSError):
                self.folder.acquire()
                logger.info("%s can now be written to", self.folder.path)
                self.writable = True
                self._index_folder()
        with self.context.lock:
            for file in self._orphaned():
                if self._is_expired(file):
                    self._delete(file)
            self._write_pins()

    def flush(self) -> bool:
        """Wait, without the lock, for the writes so far. Returns whether they ended in time."""
        return self._writer.drain(_CLOSE_SECONDS)

    def close(self) -> None:
        with self.context.lock:
            self._write_pins()
        if not self.flush():
            logger.warning("The disk did not finish its writes in %d s", _CLOSE_SECONDS)
        self._writer.stop()
        self._readers.stop()
        self.folder.release()

    def _write_pins(self) -> None:
        if self.writable and (state := (self.context.pins.changes, self.table.used)) != self._pins_written:
            self._pins_written = state
            self._writer.submit(partial(self._pin_files.write, self._pin_files.changes(self.table.locations)))

    def _is_expired(self, file: _File) -> bool:
        return self.context.clock() - file.used > min(self.context.max_age, file.run.max_age or inf)

    def _size(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> int:
        return Snapshot.of(nodes, rows, layout).size_bound

    def _keep(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> None:
        snapshot = Snapshot.of(nodes, rows, layout)
        run = snapshot.run
        file = _File(self.folder.new_path(run.namespace.tenant), run, snapshot.size_bound, self.context.clock(), [])
        file.unwritten = snapshot
        self._queued += file.size
        self._enter(file)
        self._writer.submit(partial(self._save, file, snapshot))
        self._attach(file, nodes[0].parent or nodes[0])

    def _enter(self, file: _File) -> None:
        self._files[file.path] = file
        self.table.charge(file.run.namespace.tenant, file.size)

    def _attach(self, first: _File, its_parent: Node) -> None:
        """Put a file's pages in the index, and then those of the orphans that follow on from them."""
        pending = [(first, its_parent)]
        while pending:
            file, parent = pending.pop()
            retention = Retention(max_age=file.run.max_age or inf)
            for node in self._enter_pages(parent, file.run.tokens, file, file.nodes, file.used, retention):
                if node.key in self._orphans:
                    pending += [(orphan, node) for orphan in self._orphans.pop(node.key)]
            if not file.nodes:  # a duplicate
                self._delete(file)

    def _orphaned(self) -> list[_File]:
        return [file for files in self._orphans.values() for file in files]

    def _delete(self, file: _File) -> None:
        file.deleted = True
        del self._files[file.path]
        self.table.charge(file.run.namespace.tenant, -file.size)
        if file in (waiting := self._orphans.get(file.run.parent_key, [])):
            waiting.remove(file)
            if not waiting:
                del self._orphans[file.run.parent_key]
        if self.writable:
            self._writer.submit(partial(self._unlink, file.path))

    def _discard(self, file: _File) -> None:
        with self.context.lock:
            for node in file.nodes[::-1]:
                self.drop(node)

    def _index_folder(self) -> None:
        found = scan_folder(self.folder, self._files, self._models, self.faults, tidy=self.writable)
        deadlines = self._pin_files.read()
        with self.context.lock:
            files = [_File(path, run, size, used, []) for path, run, size, used in found]
            for file in files:
                self._enter(file)
                self._orphans.setdefault(file.run.parent_key, []).append(file)
                if self._is_expired(file):
                    self._delete(file)
            roots = [self.context.index.root(f.run.namespace) for f in self._orphaned() if not f.run.token_start]
            for parent in [*roots, *self.table.locations]:
                for file in self._orphans.pop(parent.key, ()):
                    self._attach(file, parent)
            self._pin_files.apply(deadlines, self.table.locations)
            self._drop_superseded(files)
            for tenant in list(self.table.usage):  # budgets may be smaller than they were
                self.make_room(tenant, 0)

    def _drop_superseded(self, files: list[_File]) -> None:
        for tail in [file.nodes[-1] for file in files if file.nodes and file.run.length % PAGE_SIZE]:
            if tail.parent and sum(n in self.table.locations for n in tail.parent.extensions(tail.tokens)) > 1:
                self.drop(tail)

    # What follows runs on the tier's threads, without the lock.

    def _save(self, file: _File, snapshot: Snapshot) -> None:
        size = None
        try:
            if not file.deleted:
                header, body = self._encoder.encode(snapshot)
                self.folder.write(file.path, (header, body))
                size = len(header) + len(body)
        except (OSError, MemoryError) as error:
            self.faults.report("write_errors", f"Cannot write {file.path}: {error}. Its pages stay off the disk")
            self._discard(file)
        finally:
            with self.context.lock:
                self._queued -= file.size
                file.unwritten = None
                if size is not None and not file.deleted:
                    self.table.charge(file.run.namespace.tenant, size - file.size)
                    file.size = size

    def _unlink(self, path: str) -> None:
        try:
            os.unlink(path)
        except FileNotFoundError:
            pass
        except OSError as error:
            self.faults.report("write_errors", f"Cannot delete {path}: {error.strerror}")

    def _discard_missing(self) -> None:
        """Files seldom go alone. Those that the ledger still claimed would not be written again."""
        with self.context.lock:
            written = [file for file in self._files.values() if not file.unwritten]
        present = set(self.folder.scan()[0])
        for file in written:
            if file.path not in present:
                self._discard(file)

    def _load(self, file: _File, pages: slice, layout: RowLayout) -> Sequence[Rows] | None:
        try:
            with self.read_rate.measuring(file.size):
                snapshot = load(file.path)
            if (snapshot.run, snapshot.layout) != (file.run, layout):
                raise DamagedSnapshot("it holds other tokens or rows than it did")
        except FileNotFoundError:
            if not file.deleted:
                self.faults.report("missing", f"{file.path} has disappeared, so its tokens are computed again")
                self._discard_missing()
        except (DamagedSnapshot, NewerSnapshot) as error:
            self.faults.report("damaged", f"{file.path} is damaged, so its tokens are computed again: {error}")
        except (OSError, MemoryError) as error:
            self.faults.report("read_errors", f"Cannot read {file.path}, so its tokens are computed again: {error}")
            raise  # the file may be intact, so it stays
        else:
            with self.context.lock:
                snapshot.restore_activations(file.nodes)
            return snapshot.pages()[pages]
        self._discard(file)
        return None
