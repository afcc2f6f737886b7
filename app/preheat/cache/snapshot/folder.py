"""A folder of snapshots: `<hash of the tenant>/<random name>.snapshot`. No other file is ever touched."""

import os
import re
import secrets
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from blake3 import blake3
from filelock import FileLock, Timeout

from preheat.cache.snapshot.codec import Snapshot, decode
from preheat.cache.snapshot.header import DamagedSnapshot, Header, NewerSnapshot, read_header

_LOCK = "preheat.lock"
_SECRET_FILE = "preheat.key"
PURGES_FILE = "purges.json"
_TENANT_FOLDER = re.compile(r"tenant-[0-9a-f]{32}")
_SNAPSHOT = re.compile(r"[0-9a-f]{32}\.snapshot(\.partial)?")
PARTIAL = ".partial"
_PINS = "pins.json"
_UNREADABLE = (DamagedSnapshot, NewerSnapshot, OSError)


class FolderInUse(OSError):
    pass


class Problem(NamedTuple):
    """It says why a snapshot cannot be read."""

    path: str
    reason: str
    is_newer: bool
    """It is True if a later release wrote the file, which may then be intact."""


class SnapshotFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(path / _LOCK, blocking=False, mode=0o600, thread_local=False)

    @property
    def secret_path(self) -> Path:
        """This file holds the key from which upstreams' salts are derived."""
        return self.path / _SECRET_FILE

    def acquire(self) -> None:
        """Become the folder's one writer, or raise `OSError`. The system lets go when the process ends."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise FolderInUse("another preheat process is using it") from None

    def release(self) -> None:
        self._lock.release()

    def scan(self, tenant: str | None = None) -> tuple[list[str], list[str]]:
        """The paths of our files, unfinished ones included, and of anything else. Links are never ours."""
        ours: list[str] = []
        foreign = []
        for top in _entries(self.path):
            if not (_TENANT_FOLDER.fullmatch(top.name) and top.is_dir(follow_symlinks=False)):
                foreign += [top.path] if top.name not in (_LOCK, _SECRET_FILE, PURGES_FILE) else []
            elif tenant is None or top.name == _tenant_folder(tenant):
                for entry in _entries(top.path):
                    if entry.name in (_PINS, _PINS + PARTIAL):
                        continue
                    is_ours = _SNAPSHOT.fullmatch(entry.name) and entry.is_file(follow_symlinks=False)
                    (ours if is_ours else foreign).append(entry.path)
        return ours, foreign

    def headers(self) -> Iterator[tuple[Header, os.stat_result] | None]:
        """Yields each snapshot's header and status, or None for a file that cannot be read."""
        for path in self._finished_paths():
            try:
                yield inspect(path)
            except _UNREADABLE:
                yield None

    def verify(self) -> Iterator[Problem | None]:
        """Reads each snapshot whole, and yields its problem, or None if it is intact."""
        for path in self._finished_paths():
            try:
                load(path)
            except FileNotFoundError:
                pass  # a running server has evicted it
            except _UNREADABLE as error:
                yield Problem(path, str(error), isinstance(error, NewerSnapshot))
            else:
                yield None

    def new_path(self, tenant: str) -> str:
        return os.path.join(self.path, _tenant_folder(tenant), f"{secrets.token_hex(16)}.snapshot")

    def write(self, path: str, parts: Iterable[bytes | memoryview]) -> None:
        """The file appears whole or not at all. If a power cut leaves it hollow, its checksums tell."""
        for folder in (self.path, Path(path).parent):
            folder.mkdir(0o700, exist_ok=True)
        try:
            with open(path + PARTIAL, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.writelines(parts)
            os.replace(path + PARTIAL, path)
        except OSError:
            with suppress(OSError):
                os.unlink(path + PARTIAL)
            raise

    def purge(self, tenant: str | None) -> tuple[int, int]:
        """Delete one tenant's snapshots, or all, of any version. Returns how many, and their bytes."""
        paths, size = self.scan(tenant)[0], 0
        for path in paths:
            with suppress(FileNotFoundError):
                size += os.stat(path).st_size
                os.unlink(path)
        for folder in self._tenant_folders(tenant):
            for name in (_PINS, _PINS + PARTIAL):
                Path(folder, name).unlink(missing_ok=True)
        return len(paths), size

    def pin_files(self) -> list[Path]:
        return [path for folder in self._tenant_folders(None) if (path := Path(folder, _PINS)).is_file()]

    def pin_file(self, tenant: str) -> Path:
        return self.path / _tenant_folder(tenant) / _PINS

    def _finished_paths(self) -> list[str]:
        return sorted(path for path in self.scan()[0] if not path.endswith(PARTIAL))

    def _tenant_folders(self, tenant: str | None) -> list[str]:
        wanted = _TENANT_FOLDER if tenant is None else re.compile(_tenant_folder(tenant))
        tops = _entries(self.path)
        return [top.path for top in tops if wanted.fullmatch(top.name) and top.is_dir(follow_symlinks=False)]


def inspect(path: str) -> tuple[Header, os.stat_result]:
    """Check a file as far as its header and length tell."""
    with open(path, "rb") as file:
        header, status = read_header(file.read), os.fstat(file.fileno())
    if status.st_size != header.size + header.body_size:
        raise DamagedSnapshot(f"it has {status.st_size} bytes, not {header.size + header.body_size}")
    return header, status


def load(path: str) -> Snapshot:
    with open(path, "rb", buffering=0) as file:
        data = np.empty(os.fstat(file.fileno()).st_size, np.uint8)  # NumPy asks for huge pages, which fill faster
        return decode(data.data[: file.readinto(data.data)])


def _entries(folder: Path | str) -> Iterator[os.DirEntry[str]]:
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        yield from entries


def _tenant_folder(tenant: str) -> str:
    return f"tenant-{blake3(tenant.encode()).hexdigest(16)}"
