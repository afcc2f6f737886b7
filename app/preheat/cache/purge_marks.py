"""The mark of each tenant's last purge that this server has carried out, and of the last purge of all.

The marks are kept in a file. They show which purges were made while it was off, and upstreams' salts depend on them.
"""

import json
import logging
import threading
from collections.abc import Mapping
from contextlib import suppress

from preheat.cache.snapshot.folder import PARTIAL, PURGES_FILE, SnapshotFolder

logger = logging.getLogger(__name__)


class PurgeMarks:
    """Safe to share between threads. If the file is lost, the shared tier's purges are carried out again."""

    def __init__(self, folder: SnapshotFolder | None) -> None:
        self._folder = folder
        self._marks: dict[str, str] = {}
        self._lock = threading.Lock()
        if folder:
            with suppress(OSError, ValueError, TypeError):
                self._marks = dict(json.loads((folder.path / PURGES_FILE).read_bytes()))

    @property
    def marks(self) -> Mapping[str, str]:
        """Later purges do not change what it returns."""
        return self._marks

    def record(self, name: str, mark: str) -> None:
        with self._lock:
            self._marks = self._marks | {name: mark}
            if self._folder:
                path = self._folder.path / PURGES_FILE
                try:
                    path.parent.mkdir(0o700, parents=True, exist_ok=True)
                    path.with_name(path.name + PARTIAL).unlink(missing_ok=True)
                    self._folder.write(str(path), [json.dumps(self._marks).encode()])
                except OSError as error:
                    logger.warning("Cannot write %s: %s. A restart will forget this purge", path, error.strerror)


def unseen(marks: Mapping[str, str], seen: Mapping[str, str]) -> dict[str, str]:
    return {name: mark for name, mark in marks.items() if seen.get(name) != mark}
