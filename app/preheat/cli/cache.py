"""`preheat cache` lists, verifies and purges the disk tier's folder, without a server."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from functools import wraps
from pathlib import Path
from typing import Any

import click

from preheat.cache import FolderInUse, SnapshotFolder
from preheat.cli.terminal import print_table
from preheat.config.sources import configured_cache_dir
from preheat.utils.units import format_size


@click.group()
def cache() -> None:
    """List, verify or purge a folder of snapshots."""


def _with_snapshot_folder(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options that name a folder, opens that for it, and turns its failures into messages."""

    @click.argument("folder", required=False)
    @click.option("--cache-dir", metavar="DIR", help="The same as FOLDER. [default: the folder that `serve` uses]")
    @click.option("--config", metavar="FILE", help="The TOML file that names the folder.")
    @wraps(command)
    def run(folder: str | None, cache_dir: str | None, config: str | None, **options: Any) -> None:
        given_folder = folder or cache_dir
        path = Path(given_folder).expanduser() if given_folder else configured_cache_dir(config)
        if not path.is_dir():
            raise click.ClickException(f"There is no folder {path}.")
        try:
            command(SnapshotFolder(path), **options)
        except FolderInUse as error:
            raise click.ClickException(
                f"A server is using {path}, and has its pages in memory too. Send it DELETE /cache instead."
            ) from error
        except OSError as error:
            raise click.ClickException(str(error)) from error

    return run


@dataclass
class _Totals:
    """These are the sums over one tenant's snapshots for one model."""

    files: int = 0
    tokens: int = 0
    size_bytes: int = 0
    last_used: float = 0.0


@cache.command()
@_with_snapshot_folder
def ls(folder: SnapshotFolder) -> None:
    """Show what each tenant has, for each model's fingerprint."""
    totals_by_owner: defaultdict[tuple[str, int], _Totals] = defaultdict(_Totals)
    unreadable = 0
    for snapshot in folder.headers():
        if snapshot is None:
            unreadable += 1
            continue
        header, file_status = snapshot
        namespace = header.run.namespace
        totals = totals_by_owner[namespace.tenant, namespace.model]
        totals.files += 1
        totals.tokens += header.run.length
        totals.size_bytes += file_status.st_size
        totals.last_used = max(totals.last_used, file_status.st_mtime)

    rows = [("TENANT", "MODEL", "FILES", "TOKENS", "SIZE", "LAST USED")]
    for (tenant, model), totals in sorted(totals_by_owner.items()):
        size = format_size(totals.size_bytes)
        last_used = f"{datetime.fromtimestamp(totals.last_used):%Y-%m-%d %H:%M}"
        rows.append((tenant, f"{model:016x}", str(totals.files), str(totals.tokens), size, last_used))
    print_table(rows)
    if unreadable:
        click.echo(f"Files that cannot be read: {unreadable}. `preheat cache verify` says why.")


@cache.command()
@_with_snapshot_folder
def verify(folder: SnapshotFolder) -> None:
    """Read every snapshot whole, and check it. Changes nothing; exits with 1 if any is damaged."""
    intact = damaged = newer = 0
    for problem in folder.verify():
        if problem is None:
            intact += 1
            continue
        click.echo(f"{problem.path}: {problem.reason}")
        if problem.is_newer:
            newer += 1
        else:
            damaged += 1
    click.echo(f"{intact} intact, {damaged} damaged, {newer} of a newer format")
    if damaged:
        raise SystemExit(1)


@cache.command()
@_with_snapshot_folder
@click.option("--tenant", metavar="NAME", help="Only this tenant's, by the name that `ls` shows.")
def purge(folder: SnapshotFolder, tenant: str | None) -> None:
    """Delete snapshots. Other files in the folder stay."""
    folder.acquire()  # this fails while a server is using the folder
    try:
        deleted_files, deleted_bytes = folder.purge(tenant)
    finally:
        folder.release()
    click.echo(f"Snapshots deleted: {deleted_files} ({format_size(deleted_bytes)})")
