"""Looks through a snapshot folder at start-up."""

import os
from collections.abc import Collection, Container
from contextlib import suppress
from typing import NamedTuple

from preheat.cache.snapshot.folder import PARTIAL, SnapshotFolder, inspect
from preheat.cache.snapshot.header import DamagedSnapshot, NewerSnapshot, Run
from preheat.cache.tiers.faults import Faults


class Found(NamedTuple):
    path: str
    run: Run
    size: int
    used: float


def scan_folder(
    folder: SnapshotFolder, known: Container[str], models: Collection[int], faults: Faults, *, tidy: bool
) -> list[Found]:
    """The usable snapshots that are not known yet. With `tidy`, damaged and unfinished ones are deleted."""
    try:
        paths, foreign = folder.scan()
    except OSError as error:
        faults.report("read_errors", f"Cannot list {folder.path}: {error}")
        return []
    found, useless = [], []
    for path in paths:
        if path in known:
            continue
        if path.endswith(PARTIAL):
            if tidy:  # otherwise its writer may still be at work
                faults.report("unfinished_writes", f"{path} was cut short, and is deleted")
                useless.append(path)
            continue
        try:
            header, status = inspect(path)
            found.append(Found(path, header.run, status.st_size, status.st_mtime))
        except DamagedSnapshot as error:
            faults.report("damaged", f"{path} is damaged, so its tokens will be computed again: {error}")
            useless.append(path)
        except NewerSnapshot as error:
            faults.report("newer_format", f"{path} is left alone: {error}")
        except OSError as error:
            faults.report("read_errors", f"Cannot read {path}: {error.strerror}")
    for path in useless if tidy else ():
        with suppress(OSError):
            os.unlink(path)

    if foreign:
        faults.report("foreign_files", f"{foreign[0]!r} is not a snapshot, and is left alone", len(foreign))
    if others := sum(own.run.namespace.model not in models for own in found):
        message = "Some snapshots are of weights that are not being served. They stay until they are evicted or expire"
        faults.report("other_weights", message, others)
    return found
