"""A fault is something that went wrong with stored snapshots. It costs hits, but never fails a request."""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterable
from typing import Literal, get_args

logger = logging.getLogger(__name__)

DiskFault = Literal[
    "damaged",
    "missing",
    "read_errors",
    "slow_reads",
    "write_errors",
    "dropped_writes",
    "unfinished_writes",
    "newer_format",
    "foreign_files",
    "other_weights",
    "folder_in_use",
]
SharedFault = Literal["outages", "refusals", "damaged", "missing", "slow_reads", "dropped_writes", "evicted_pins"]
Fault = DiskFault | SharedFault

DISK_FAULTS: tuple[Fault, ...] = get_args(DiskFault)
SHARED_FAULTS: tuple[Fault, ...] = get_args(SharedFault)

_LOG_INTERVAL_SECONDS = 60


class FaultCounter:
    """The counter counts one tier's faults, and logs each kind at most once a minute. Any thread may call it."""

    def __init__(self, faults: Iterable[Fault] = DISK_FAULTS) -> None:
        """The named faults start at zero, so that `/cache/stats` lists them before they happen."""
        self.counts: Counter[Fault] = Counter(dict.fromkeys(faults, 0))
        self._last_logged: dict[Fault, float] = {}
        self._lock = threading.Lock()

    def report(self, fault: Fault, message: str, count: int = 1) -> None:
        with self._lock:
            self.counts[fault] += count
            now = time.monotonic()
            if fault not in self._last_logged or now - self._last_logged[fault] > _LOG_INTERVAL_SECONDS:
                self._last_logged[fault] = now
                logger.warning("%s (%s: %d)", message, fault, self.counts[fault])
