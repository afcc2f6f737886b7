"""What can go wrong with stored snapshots. Each fault is a counter, and a log line that does not flood."""

import logging
import threading
import time
from collections import Counter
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

_QUIET_SECONDS = 60


class Faults:
    """Safe to share between threads."""

    def __init__(self, kinds: object = DiskFault) -> None:
        self.counts: Counter[Fault] = Counter(dict.fromkeys(get_args(kinds), 0))
        self._logged: dict[Fault, float] = {}
        self._lock = threading.Lock()

    def report(self, fault: Fault, message: str, count: int = 1) -> None:
        with self._lock:
            self.counts[fault] += count
            if fault not in self._logged or time.monotonic() - self._logged[fault] > _QUIET_SECONDS:
                self._logged[fault] = time.monotonic()
                logger.warning("%s (%s: %d)", message, fault, self.counts[fault])
