"""A purge mark is a random string that stands for the latest purge of one tenant, or of all.

This server keeps the marks of the purges that it has carried out in a file. Compared with the shared tier's marks,
they show which purges were made while it was off. The salts that go to upstreams are derived from them too.
"""

import json
import logging
import secrets
import threading
from collections.abc import Mapping
from contextlib import suppress

from preheat.cache.snapshot.folder import PURGES_FILE, SnapshotFolder

logger = logging.getLogger(__name__)

EVERYONE = ""
"""The mark of a purge of all tenants is kept under this name, which no tenant has."""


class PurgeMarks:
    """Any thread may call it. If the file is lost, the shared tier's purges are carried out again."""

    def __init__(self, folder: SnapshotFolder | None) -> None:
        """Reads the marks from the folder. Without a folder, they are kept in memory only."""
        self._folder = folder
        self._marks: dict[str, str] = {}
        self._lock = threading.Lock()
        if folder:
            with suppress(OSError, ValueError, TypeError):
                self._marks = dict(json.loads((folder.path / PURGES_FILE).read_bytes()))

    @property
    def current(self) -> Mapping[str, str]:
        """Returns the marks by tenant. A later purge makes a new mapping, and leaves this one as it is."""
        return self._marks

    def record(self, name: str, mark: str) -> None:
        """Records that this server has carried out the purge with this mark. It waits for the disk."""
        with self._lock:
            self._marks = self._marks | {name: mark}
            if self._folder:
                path = self._folder.path / PURGES_FILE
                try:
                    path.parent.mkdir(0o700, parents=True, exist_ok=True)
                    self._folder.write_json(path, self._marks)
                except OSError as error:
                    logger.warning("Cannot write %s: %s. A restart will forget this purge", path, error.strerror)


def new_mark() -> str:
    return secrets.token_hex(8)


def unseen_marks(marks: Mapping[str, str], seen: Mapping[str, str]) -> dict[str, str]:
    """Returns those of `marks` that differ from the same tenant's mark in `seen`."""
    return {name: mark for name, mark in marks.items() if seen.get(name) != mark}
