"""Hashes a checkpoint's files, while its weights are loading."""

from concurrent.futures import Future
from pathlib import Path

from blake3 import blake3

from preheat.errors import StartupError
from preheat.utils.executor import DaemonExecutor

_CHUNK_BYTES = 8 << 20


class FileHashes:
    """The hashes of some files, as they were when this was made."""

    def __init__(self, paths: list[Path]) -> None:
        self._paths = paths
        self._versions_at_open = self._versions()
        self._hashes: Future[list[bytes]] | None = None

    def start(self) -> Future[list[bytes]]:
        """Begins to hash on a thread, unless that has begun. The thread does not keep a failed start-up from exiting.

        The hashing and the loading then read the files at about the same time, so that one of them finds them in the
        system's page cache.
        """
        if self._hashes is None:
            executor = DaemonExecutor("fingerprint", 1)
            self._hashes = executor.submit(lambda: [_hash_file(path) for path in self._paths])
            executor.shutdown(wait=False)
        return self._hashes

    def result(self) -> list[bytes]:
        """Waits for the hashes. It stops start-up if a file has changed, as they would then name other weights."""
        try:
            hashes = self.start().result()
        except OSError as error:
            raise StartupError(f"Cannot read the model's files: {error}.") from error
        if self._versions() != self._versions_at_open:
            raise StartupError(f"The files in {self._paths[0].parent} changed while they were loading. Start again.")
        return hashes

    def _versions(self) -> list[tuple[int, int, int]]:
        """Returns each file's inode, size and time of modification."""
        statuses = [path.stat() for path in self._paths if path.exists()]
        return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses]


def _hash_file(path: Path) -> bytes:
    """Reads the file in chunks, since mapping it would add all of it to this process's memory."""
    hasher = blake3(max_threads=blake3.AUTO)
    chunk = memoryview(bytearray(_CHUNK_BYTES))
    with path.open("rb", buffering=0) as file:
        while length := file.readinto(chunk):
            hasher.update(chunk[:length])
    return hasher.digest()
