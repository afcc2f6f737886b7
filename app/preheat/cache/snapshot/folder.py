"""A `SnapshotFolder` is the cache's folder on disk. It never touches a file that is not one of these:

preheat.lock                                   is held by the one process that may write
preheat.key                                    holds the secret from which upstreams' salts are derived
purges.json                                    holds the purge marks
tenant-<hash of its name>/pins.json            holds one tenant's pins
tenant-<hash of its name>/<random>.snapshot    holds one run of pages
"""

import json
import os
import random
import re
import secrets
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from blake3 import blake3
from filelock import FileLock, Timeout

from preheat.cache.snapshot.codec import Snapshot, decode
from preheat.cache.snapshot.header import DamagedSnapshot, Header, NewerSnapshot, read_header
from preheat.utils.buffers import BufferPool

PURGES_FILE = "purges.json"
PARTIAL_SUFFIX = ".partial"
"""A file's name ends with this while the file is being written."""

_LOCK_FILE = "preheat.lock"
_SECRET_FILE = "preheat.key"
_PINS_FILE = "pins.json"
_TENANT_FOLDER_NAME = re.compile(r"tenant-[0-9a-f]{32}")
_SNAPSHOT_NAME = re.compile(r"[0-9a-f]{32}\.snapshot(\.partial)?")
_READ_ERRORS = (DamagedSnapshot, NewerSnapshot, OSError)


class FolderInUse(OSError):
    """Another process is the folder's writer."""


class FolderListing(NamedTuple):
    """A listing sorts the paths in a folder into snapshots, finished or not, and whatever preheat did not put there."""

    snapshots: list[str]
    foreign: list[str]


class SnapshotProblem(NamedTuple):
    """A problem says why a snapshot cannot be read."""

    path: str
    reason: str
    is_newer: bool
    """It is True if a later release wrote the file, which may then be intact."""


class SnapshotFolder:
    """Only the user who runs preheat can read what it creates here, since snapshots hold the tokens of prompts."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._lock = FileLock(path / _LOCK_FILE, blocking=False, mode=0o600, thread_local=False)

    @property
    def secret_path(self) -> Path:
        """Returns the path of the secret from which upstreams' salts are derived."""
        return self.path / _SECRET_FILE

    def acquire(self) -> None:
        """Makes this process the folder's one writer until `release` or its exit, or raises `OSError`."""
        self.path.mkdir(0o700, parents=True, exist_ok=True)
        try:
            self._lock.acquire()
        except Timeout:
            raise FolderInUse("another preheat process is using it") from None

    def release(self) -> None:
        self._lock.release()

    def scan(self, tenant: str | None = None) -> FolderListing:
        """Lists the snapshots of one tenant, or of all. A symbolic link always counts as foreign."""
        listing = FolderListing([], [])
        for top_entry in _entries(self.path):
            if not _is_tenant_folder(top_entry):
                if top_entry.name not in (_LOCK_FILE, _SECRET_FILE, PURGES_FILE):
                    listing.foreign.append(top_entry.path)
            elif tenant is None or top_entry.name == _tenant_folder_name(tenant):
                for entry in _entries(top_entry.path):
                    if _SNAPSHOT_NAME.fullmatch(entry.name) and entry.is_file(follow_symlinks=False):
                        listing.snapshots.append(entry.path)
                    elif entry.name not in (_PINS_FILE, _PINS_FILE + PARTIAL_SUFFIX):
                        listing.foreign.append(entry.path)
        return listing

    def headers(self) -> Iterator[tuple[Header, os.stat_result] | None]:
        """Yields each snapshot's header and file status, or None for a file that cannot be read."""
        for path in self._finished_paths():
            try:
                yield inspect(path)
            except _READ_ERRORS:
                yield None

    def verify(self) -> Iterator[SnapshotProblem | None]:
        """Reads each snapshot whole, and yields its problem, or None if it is intact."""
        for path in self._finished_paths():
            try:
                load(path)
            except FileNotFoundError:
                pass  # A running server has evicted it.
            except _READ_ERRORS as error:
                yield SnapshotProblem(path, str(error), isinstance(error, NewerSnapshot))
            else:
                yield None

    def new_path(self, tenant: str) -> str:
        """Returns a random path for a new snapshot of this tenant's."""
        return os.path.join(self.path, _tenant_folder_name(tenant), f"{secrets.token_hex(16)}.snapshot")

    def write(self, path: str, parts: Iterable[bytes | memoryview]) -> None:
        """Writes a file so that it appears whole or not at all.

        It is not synced to the disk. If a power cut leaves a snapshot hollow, its checksums tell.
        """
        for folder in (self.path, Path(path).parent):
            folder.mkdir(0o700, exist_ok=True)
        partial_path = path + PARTIAL_SUFFIX
        try:
            with open(partial_path, "xb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                file.writelines(parts)
            os.replace(partial_path, path)
        except OSError:
            with suppress(OSError):
                os.unlink(partial_path)
            raise

    def write_json(self, path: Path, content: Mapping[str, object]) -> None:
        """Replaces a JSON file, after clearing away what an interrupted write of it may have left."""
        _partial_path(path).unlink(missing_ok=True)
        self.write(str(path), [json.dumps(content).encode()])

    def delete_json(self, path: Path) -> None:
        """Deletes a JSON file if it exists, and what an interrupted write of it may have left."""
        _partial_path(path).unlink(missing_ok=True)
        path.unlink(missing_ok=True)

    def purge(self, tenant: str | None) -> tuple[int, int]:
        """Deletes the snapshots and pins of one tenant, or of all, of any version. Returns their number and bytes."""
        paths = self.scan(tenant).snapshots
        deleted_bytes = 0
        for path in paths:
            with suppress(FileNotFoundError):
                deleted_bytes += os.stat(path).st_size
                os.unlink(path)
        for folder in self._tenant_folders():
            if tenant is None or folder.name == _tenant_folder_name(tenant):
                self.delete_json(folder / _PINS_FILE)
        return len(paths), deleted_bytes

    def pin_files(self) -> list[Path]:
        """Returns the pin files that exist."""
        paths = (folder / _PINS_FILE for folder in self._tenant_folders())
        return [path for path in paths if path.is_file()]

    def pin_file(self, tenant: str) -> Path:
        return self.path / _tenant_folder_name(tenant) / _PINS_FILE

    def _finished_paths(self) -> list[str]:
        return sorted(path for path in self.scan().snapshots if not path.endswith(PARTIAL_SUFFIX))

    def _tenant_folders(self) -> list[Path]:
        return [Path(entry.path) for entry in _entries(self.path) if _is_tenant_folder(entry)]


def inspect(path: str) -> tuple[Header, os.stat_result]:
    """Returns a snapshot file's header and status. It checks the header and the file's length, but not the body."""
    with open(path, "rb") as file:
        header = read_header(file.read)
        status = os.fstat(file.fileno())
    if status.st_size != header.size + header.body_size:
        raise DamagedSnapshot(f"it has {status.st_size} bytes, not {header.size + header.body_size}")
    return header, status


def load(path: str, buffers: BufferPool | None = None) -> Snapshot:
    """Reads, checks and decodes a whole snapshot file, through one of the `buffers` if there are any."""
    with open(path, "rb", buffering=0) as file:
        buffer = (buffers or BufferPool(0)).take(os.fstat(file.fileno()).st_size)
        bytes_read = file.readinto(buffer)
        return decode(buffer[:bytes_read])


def is_uncached(path: str, size: int) -> bool:
    """Says whether a file is known not to be in the operating system's page cache. Only Linux can tell.

    It asks for one byte without waiting. That fetches the byte in the background, so each call chooses another.
    """
    if sys.platform == "linux":
        try:
            with open(path, "rb", buffering=0) as file:
                os.preadv(file.fileno(), [bytearray(1)], random.randrange(size), os.RWF_NOWAIT)
        except OSError as error:  # Any other error is for the read itself to report.
            return isinstance(error, BlockingIOError)
    return False


def tenant_digest(tenant: str) -> str:
    """Returns what stands for a tenant in paths and in Valkey's keys, where its name might not be safe."""
    return blake3(tenant.encode()).hexdigest(16)


def _tenant_folder_name(tenant: str) -> str:
    return f"tenant-{tenant_digest(tenant)}"


def _is_tenant_folder(entry: os.DirEntry[str]) -> bool:
    return bool(_TENANT_FOLDER_NAME.fullmatch(entry.name)) and entry.is_dir(follow_symlinks=False)


def _partial_path(path: Path) -> Path:
    return path.with_name(path.name + PARTIAL_SUFFIX)


def _entries(folder: Path | str) -> Iterator[os.DirEntry[str]]:
    """Yields a folder's entries, or nothing if there is no such folder."""
    with suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as entries:
        yield from entries
