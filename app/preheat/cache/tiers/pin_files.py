"""Pins survive a restart in a small file for each tenant. They cannot be in its snapshots, which never change."""

import json
from collections.abc import Container, Iterable
from pathlib import Path

from preheat.cache.context import CacheContext
from preheat.cache.index.tree import Node
from preheat.cache.snapshot.folder import SnapshotFolder
from preheat.cache.tiers.faults import FaultCounter

Deadlines = dict[str, float]
"""It maps the key of each pin's last page on disk, in hexadecimal, to the time when the pin ends."""


class PinFiles:
    """This class remembers what each pin file holds, so that only those that have changed are written."""

    def __init__(self, context: CacheContext, folder: SnapshotFolder, faults: FaultCounter) -> None:
        self._context = context
        self._folder = folder
        self._faults = faults
        self._contents: dict[Path, Deadlines] = {}

    def read(self) -> Deadlines:
        """Returns the deadlines of all tenants. It waits for the disk, so call it without the lock."""
        try:
            paths = self._folder.pin_files()
        except OSError:
            return {}
        for path in paths:
            try:
                self._contents[path] = {key: float(until) for key, until in json.loads(path.read_bytes()).items()}
            except (OSError, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
                self._faults.report("damaged", f"{path} cannot be read, so its prefixes are no longer pinned: {error}")
                self._contents[path] = {"": 0}  # No page has this key, so the file will count as out of date.
        return {key: until for deadlines in self._contents.values() for key, until in deadlines.items()}

    def apply(self, deadlines: Deadlines, nodes: Iterable[Node]) -> None:
        """Pins those of `nodes` that have a deadline, but for no longer than the maximum age."""
        if not deadlines:
            return
        latest = self._context.clock() + self._context.max_age
        for node in nodes:
            if until := deadlines.get(node.key.hex()):
                self._context.pins.add(node, min(until, latest))

    def take_changes(self, on_disk: Container[Node]) -> dict[Path, Deadlines]:
        """Returns the new contents of the files that are out of date, which the caller must pass to `write`."""
        old_contents = self._contents
        self._contents = {
            self._folder.pin_file(tenant): deadlines for tenant, deadlines in self._current_pins(on_disk).items()
        }
        changes = {}
        for path in old_contents | self._contents:
            deadlines = self._contents.get(path, {})
            if deadlines != old_contents.get(path):
                changes[path] = deadlines
        return changes

    def write(self, changes: dict[Path, Deadlines]) -> None:
        """Writes these files, and deletes the empty ones. It waits for the disk, so call it without the lock."""
        for path, deadlines in changes.items():
            try:
                if deadlines:
                    self._folder.write_json(path, deadlines)
                else:
                    self._folder.delete_json(path)
            except OSError as error:
                self._faults.report("write_errors", f"Cannot write {path}: {error.strerror}")

    def _current_pins(self, on_disk: Container[Node]) -> dict[str, Deadlines]:
        """Returns each tenant's deadlines, with every pin cut back to its last page that is on disk."""
        by_tenant: dict[str, Deadlines] = {}
        for last_page in self._context.pins.last_pages(self._context.clock()):
            node = last_page
            while node.parent and node not in on_disk:
                node = node.parent
            if node.parent:
                deadlines = by_tenant.setdefault(node.namespace.tenant, {})
                key = node.key.hex()
                deadlines[key] = max(deadlines.get(key, 0), last_page.pinned_until)
        return by_tenant
