"""Keeps pins over a restart. Snapshots never change, so each tenant's deadlines are in a small file beside them."""

import json
from collections.abc import Container, Iterable
from pathlib import Path

from preheat.cache.context import CacheContext
from preheat.cache.index.tree import Node
from preheat.cache.snapshot.folder import PARTIAL, SnapshotFolder
from preheat.cache.tiers.faults import Faults

Deadlines = dict[str, float]
"""By the key of a pin's last page, in hexadecimal."""


class PinFiles:
    def __init__(self, context: CacheContext, folder: SnapshotFolder, faults: Faults) -> None:
        self._context = context
        self._folder = folder
        self._faults = faults
        self._written: dict[Path, Deadlines] = {}

    def read(self) -> Deadlines:
        """Without the lock."""
        try:
            paths = self._folder.pin_files()
        except OSError:
            return {}
        for path in paths:
            try:
                self._written[path] = {key: float(until) for key, until in json.loads(path.read_bytes()).items()}
            except (OSError, ValueError, TypeError, AttributeError, OverflowError, RecursionError) as error:
                self._faults.report("damaged", f"{path} cannot be read, so its prefixes are no longer pinned: {error}")
                self._written[path] = {"": 0}  # so that it is replaced
        return {key: until for own in self._written.values() for key, until in own.items()}

    def apply(self, deadlines: Deadlines, nodes: Iterable[Node]) -> None:
        latest = self._context.clock() + self._context.max_age
        for node in nodes if deadlines else ():
            if until := deadlines.get(node.key.hex()):
                self._context.pins.add(node, min(until, latest))

    def changes(self, on_disk: Container[Node]) -> dict[Path, Deadlines]:
        """The files that are out of date, and what they should hold. It takes them to be written."""
        tenants: dict[str, Deadlines] = {}
        for end in self._context.pins.ends(self._context.clock()):
            node = end
            while node.parent and node not in on_disk:
                node = node.parent
            if node.parent:
                own, key = tenants.setdefault(node.namespace.tenant, {}), node.key.hex()
                own[key] = max(own.get(key, 0), end.pinned_until)
        before, self._written = self._written, {self._folder.pin_file(name): own for name, own in tenants.items()}
        wanted = {path: self._written.get(path, {}) for path in before | self._written}
        return {path: own for path, own in wanted.items() if own != before.get(path)}

    def write(self, files: dict[Path, Deadlines]) -> None:
        """Without the lock."""
        for path, deadlines in files.items():
            try:
                path.with_name(path.name + PARTIAL).unlink(missing_ok=True)
                if deadlines:
                    self._folder.write(str(path), [json.dumps(deadlines).encode()])
                else:
                    path.unlink(missing_ok=True)
            except OSError as error:
                self._faults.report("write_errors", f"Cannot write {path}: {error.strerror}")
