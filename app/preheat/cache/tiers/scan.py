"""`scan_folder` reads the headers in a snapshot folder for the disk tier, and reports the files that are of no use."""

import os
from collections.abc import Collection, Container
from contextlib import suppress
from typing import NamedTuple

from preheat.cache.snapshot.folder import PARTIAL_SUFFIX, SnapshotFolder, inspect
from preheat.cache.snapshot.header import DamagedSnapshot, NewerSnapshot, PageRun
from preheat.cache.tiers.faults import FaultCounter


class ScannedSnapshot(NamedTuple):
    """This is a file whose header and length are sound. Its body is checked when it is loaded."""

    path: str
    run: PageRun
    size: int
    last_used: float


def scan_folder(
    folder: SnapshotFolder,
    known_paths: Container[str],
    model_tags: Collection[int],
    faults: FaultCounter,
    *,
    may_delete: bool,
) -> list[ScannedSnapshot]:
    """Returns the usable snapshots that are not known yet. With `may_delete`, damaged and unfinished files go."""
    try:
        paths, foreign = folder.scan()
    except OSError as error:
        faults.report("read_errors", f"Cannot list {folder.path}: {error}")
        return []
    snapshots = []
    useless_paths = []
    for path in paths:
        if path in known_paths:
            continue
        if path.endswith(PARTIAL_SUFFIX):
            if may_delete:  # Otherwise another process owns the folder, and may still be writing the file.
                faults.report("unfinished_writes", f"{path} was cut short, and is deleted")
                useless_paths.append(path)
            continue
        try:
            header, status = inspect(path)
            snapshots.append(ScannedSnapshot(path, header.run, status.st_size, status.st_mtime))
        except DamagedSnapshot as error:
            faults.report("damaged", f"{path} is damaged, so its tokens will be computed again: {error}")
            useless_paths.append(path)
        except NewerSnapshot as error:
            faults.report("newer_format", f"{path} is left alone: {error}")
        except OSError as error:
            faults.report("read_errors", f"Cannot read {path}: {error.strerror}")
    if may_delete:
        for path in useless_paths:
            with suppress(OSError):
                os.unlink(path)

    if foreign:
        faults.report("foreign_files", f"{foreign[0]!r} is not a snapshot, and is left alone", len(foreign))
    unserved_count = sum(snapshot.run.namespace.model not in model_tags for snapshot in snapshots)
    if unserved_count:
        message = "Some snapshots are of weights that are not being served. They stay until they are evicted or expire"
        faults.report("other_weights", message, unserved_count)
    return snapshots
