"""These functions look at and empty the operating system's page cache."""

import os
import sys
import tempfile


def drop_from_page_cache(paths):
    for path in paths:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def has_page_cache(folder):
    """Says whether a file in this folder can leave the page cache, and whether a reader can then tell."""
    if sys.platform != "linux":
        return False
    with tempfile.NamedTemporaryFile(dir=folder, buffering=0) as file:
        file.write(bytes(1 << 20))
        drop_from_page_cache([file.name])
        try:
            os.preadv(file.fileno(), [bytearray(1)], 0, os.RWF_NOWAIT)
        except OSError as error:
            return isinstance(error, BlockingIOError)
    return False
