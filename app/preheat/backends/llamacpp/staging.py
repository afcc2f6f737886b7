"""The files through which a slot's state passes. They hold prompts, so their folders are private and they are brief.

A file goes in memory where there is room for it, and otherwise on a disk, with a link from llama-server's one folder.
Making and removing a large file takes a while, so call these methods from a thread.
"""

import errno
import mmap
import os
import secrets
import shutil
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

from preheat.kv_layout import Rows
from preheat.utils.memory import available_memory
from preheat.utils.units import MIB, format_size

_MEMORY_FOLDER = "/dev/shm"
_MEMORY_MARGIN = 512 * MIB
_HEADROOM = 1.1
_SPARE_SECONDS = 30
_SMALLEST_SPARE = 64 * MIB
_END_MARK_BYTES = 8


class StagedFile:
    def __init__(self, link: Path, path: Path, *, is_in_memory: bool) -> None:
        self.name = link.name
        """llama-server knows the file by this name."""
        self.path = path
        self.is_in_memory = is_in_memory
        self.buffer: Rows = np.empty(0, np.uint8)
        self._link = link
        if link != path:
            link.symlink_to(path)

    def read(self) -> Rows:
        """Maps the file, so that only the bytes which are used are read."""
        with self.path.open("rb") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)

    def allocate(self, size: int) -> None:
        """The room is claimed first, since a write to a mapping that finds none would kill the process."""
        with self.path.open("w+b") as file:
            if hasattr(os, "posix_fallocate"):  # macOS lacks it
                os.posix_fallocate(file.fileno(), 0, size)
            file.truncate(size)
            self.buffer = np.frombuffer(mmap.mmap(file.fileno(), size), np.uint8)

    def remove(self) -> None:
        self.buffer = np.empty(0, np.uint8)
        self._link.unlink(missing_ok=True)
        self.path.unlink(missing_ok=True)


class Staging:
    def __init__(self) -> None:
        self.folders: list[Path] = []
        """The fastest comes first, and is the one that llama-server is given."""
        for parent in dict.fromkeys([_MEMORY_FOLDER, tempfile.gettempdir(), "/var/tmp"]):
            with suppress(OSError):
                self.folders.append(Path(tempfile.mkdtemp(prefix="preheat-", dir=parent)))
        self._spare: StagedFile | None = None
        self._spare_since = 0.0
        self._lock = threading.Lock()

    def for_saving(self, size: int, *, is_durable: bool = True) -> StagedFile:
        """Names a file that llama-server will write. Raises `OSError` if no folder has room for it."""
        folder = self._folder_for(size, is_durable)
        if folder != self.folders[0] and self._spare:
            self.drop_spare()
            folder = self._folder_for(size, is_durable)
        if folder is None:
            allowed = ", ".join(str(each.parent) for each in self.folders) if is_durable else _MEMORY_FOLDER
            raise OSError(errno.ENOSPC, f"there is no room for its {format_size(size)} in {allowed}")
        name = f"{secrets.token_hex(8)}.slot"
        return StagedFile(self.folders[0] / name, folder / name, is_in_memory=_is_in_memory(folder))

    def for_restoring(self, size: int, *, is_durable: bool = True) -> StagedFile:
        """Returns a file whose `buffer` has at least `size` bytes. llama-server ignores what follows them."""
        file = self._take_spare()
        if file and len(file.buffer) < size + _END_MARK_BYTES:
            file.remove()
            file = None
        if file is None:
            capacity = int(size * _HEADROOM) + _END_MARK_BYTES
            file = self.for_saving(capacity, is_durable=is_durable)
            try:
                file.allocate(capacity)
            except OSError:
                file.remove()
                raise
        file.buffer[size : size + _END_MARK_BYTES] = 0  # so that no earlier bytes can pass for an appendix
        return file

    def give_back(self, file: StagedFile) -> None:
        """One large buffer is kept for a moment: filling fresh memory takes four times as long as filling it again."""
        unneeded: StagedFile | None = file
        if file.is_in_memory and len(file.buffer) >= _SMALLEST_SPARE:
            with self._lock:
                unneeded, self._spare, self._spare_since = self._spare, file, time.monotonic()
        if unneeded:
            unneeded.remove()

    @property
    def has_stale_spare(self) -> bool:
        return self._spare is not None and time.monotonic() - self._spare_since > _SPARE_SECONDS

    def drop_spare(self) -> None:
        if spare := self._take_spare():
            spare.remove()

    def _take_spare(self) -> StagedFile | None:
        with self._lock:
            spare, self._spare = self._spare, None
        return spare

    def _folder_for(self, size: int, is_durable: bool) -> Path | None:
        for folder in self.folders:
            room = shutil.disk_usage(folder).free
            if _is_in_memory(folder):
                room = min(room, max(available_memory() - _MEMORY_MARGIN, _SMALLEST_SPARE))
            if size * _HEADROOM <= room and (is_durable or _is_in_memory(folder)):
                return folder
        return None


def _is_in_memory(folder: Path) -> bool:
    return folder.parent == Path(_MEMORY_FOLDER)
