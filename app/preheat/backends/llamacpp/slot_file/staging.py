"""Manages the temporary files through which a slot's state passes between llama-server and preheat.

The files hold prompts, so their folders are private, and each file lasts only as long as its transfer. A file goes in
shared memory where there is room for it, and otherwise on a disk. llama-server reads and writes in one folder only, so
a file that lies elsewhere gets a symbolic link from there.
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

_SHARED_MEMORY = "/dev/shm"
_MEMORY_MARGIN_BYTES = 512 * MIB  # a large file in shared memory must leave this much of the host's memory free
_SMALL_FILE_BYTES = 64 * MIB  # a smaller file ignores that margin, and is not worth keeping as the spare
_HEADROOM = 1.1  # sizes are estimates, and a spare file should fit its conversation's next turn
_SPARE_SECONDS = 30
_END_MARK_BYTES = 8  # as long as the tag of a slot file's appendix


class StagedFile:
    """One temporary slot file."""

    def __init__(self, link: Path, path: Path, *, is_in_memory: bool) -> None:
        """The file will lie at `path`. `link` is its place in llama-server's folder, which may be the same."""
        self.name = link.name
        """The name by which llama-server knows the file."""
        self.path = path
        self.is_in_memory = is_in_memory
        self.buffer: Rows = np.empty(0, np.uint8)
        """The file's bytes, mapped for writing, once `allocate` has been called."""
        self._link = link
        if link != path:
            link.symlink_to(path)

    def read(self) -> Rows:
        """Maps the file for reading, so that only the bytes which are used are read."""
        with self.path.open("rb") as file:
            return np.frombuffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), np.uint8)

    def allocate(self, size: int) -> None:
        """Creates the file, and maps it as `buffer`.

        Its room is claimed first, since a write to a mapping that finds no room would kill the process.
        """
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
    """The private folders of one llama-server. Making or removing a large file is slow, so use a worker thread.

    After a restore, one large file is kept for a moment as the spare, for the next restore to fill again. Filling
    fresh memory takes four times as long.
    """

    def __init__(self) -> None:
        self.folders: list[Path] = []
        """The folders, fastest first. llama-server is given the first."""
        for parent in dict.fromkeys([_SHARED_MEMORY, tempfile.gettempdir(), "/var/tmp"]):
            with suppress(OSError):
                self.folders.append(Path(tempfile.mkdtemp(prefix="preheat-", dir=parent)))
        self._spare: StagedFile | None = None
        self._spare_since = 0.0
        self._spare_lock = threading.Lock()

    def for_saving(self, size: int, *, is_durable: bool = True) -> StagedFile:
        """Names a file that llama-server will write. Raises `OSError` if no folder has room for it.

        A file that is not durable holds a prompt with `in_memory` retention, and never goes on a disk.
        """
        folder = self._folder_with_room(size, is_durable)
        if folder != self.folders[0] and self._spare:  # the spare may be what fills the fastest folder
            self.drop_spare()
            folder = self._folder_with_room(size, is_durable)
        if folder is None:
            allowed = ", ".join(str(tried.parent) for tried in self.folders) if is_durable else _SHARED_MEMORY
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
        file.buffer[size : size + _END_MARK_BYTES] = 0  # so that a spare's old bytes cannot pass for an appendix
        return file

    def release(self, file: StagedFile) -> None:
        """Takes back a file that has been restored. It becomes the spare if it is large, or else is removed."""
        if not (file.is_in_memory and len(file.buffer) >= _SMALL_FILE_BYTES):
            file.remove()
            return
        with self._spare_lock:
            replaced = self._spare
            self._spare = file
            self._spare_since = time.monotonic()
        if replaced:
            replaced.remove()

    @property
    def has_stale_spare(self) -> bool:
        """True if the spare has gone unused for so long that its memory should be given back."""
        return self._spare is not None and time.monotonic() - self._spare_since > _SPARE_SECONDS

    def drop_spare(self) -> None:
        if spare := self._take_spare():
            spare.remove()

    def _take_spare(self) -> StagedFile | None:
        with self._spare_lock:
            spare = self._spare
            self._spare = None
        return spare

    def _folder_with_room(self, size: int, is_durable: bool) -> Path | None:
        for folder in self.folders:
            room = shutil.disk_usage(folder).free
            if _is_in_memory(folder):
                room = min(room, max(available_memory() - _MEMORY_MARGIN_BYTES, _SMALL_FILE_BYTES))
            if size * _HEADROOM <= room and (is_durable or _is_in_memory(folder)):
                return folder
        return None


def _is_in_memory(folder: Path) -> bool:
    return folder.parent == Path(_SHARED_MEMORY)
