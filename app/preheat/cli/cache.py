"""`preheat cache`: the disk tier's folder, without a server."""

from collections import defaultdict
from collections.abc import Callable
from datetime import datetime
from functools import wraps
from pathlib import Path
from typing import Any

import click

from preheat.cache import FolderInUse, SnapshotFolder
from preheat.config.sources import configured_cache_dir
from preheat.utils.units import format_size


@click.group()
def cache() -> None:
    """List, verify or purge a folder of snapshots."""


def _on_folder(command: Callable[..., None]) -> Callable[..., None]:
    @click.argument("folder", required=False)
    @click.option("--cache-dir", metavar="DIR", help="The same as FOLDER. [default: the folder that `serve` uses]")
    @click.option("--config", metavar="FILE", help="The TOML file that names the folder.")
    @wraps(command)
    def run(folder: str | None, cache_dir: str | None, config: str | None, **options: Any) -> None:
        named = folder or cache_dir
        path = Path(named).expanduser() if named else configured_cache_dir(config)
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


@cache.command()
@_on_folder
def ls(folder: SnapshotFolder) -> None:
    """Show what each tenant has, for each model's fingerprint."""
    groups: defaultdict[tuple[str, int], list[tuple[int, int, float]]] = defaultdict(list)
    unreadable = 0
    for found in folder.headers():
        if found is None:
            unreadable += 1
        else:
            header, status = found
            space = header.run.namespace
            groups[space.tenant, space.model].append((header.run.length, status.st_size, status.st_mtime))

    table = [("TENANT", "MODEL", "FILES", "TOKENS", "SIZE", "LAST USED")]
    for (tenant, model), files in sorted(groups.items()):
        tokens, sizes, times = zip(*files, strict=True)
        used = f"{datetime.fromtimestamp(max(times)):%Y-%m-%d %H:%M}"
        table.append((tenant, f"{model:016x}", str(len(files)), str(sum(tokens)), format_size(sum(sizes)), used))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for row in table:
        click.echo("  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip())
    if unreadable:
        click.echo(f"Files that cannot be read: {unreadable}. `preheat cache verify` says why.")


@cache.command()
@_on_folder
def verify(folder: SnapshotFolder) -> None:
    """Read every snapshot whole, and check it. Changes nothing; exits with 1 if any is damaged."""
    intact = damaged = newer = 0
    for problem in folder.verify():
        if problem is None:
            intact += 1
        else:
            click.echo(f"{problem.path}: {problem.reason}")
            newer += problem.is_newer
            damaged += not problem.is_newer
    click.echo(f"{intact} intact, {damaged} damaged, {newer} of a newer format")
    if damaged:
        raise SystemExit(1)


@cache.command()
@_on_folder
@click.option("--tenant", metavar="NAME", help="Only this tenant's, by the name that `ls` shows.")
def purge(folder: SnapshotFolder, tenant: str | None) -> None:
    """Delete snapshots. Other files in the folder stay."""
    folder.acquire()
    try:
        count, size = folder.purge(tenant)
    finally:
        folder.release()
    click.echo(f"Snapshots deleted: {count} ({format_size(size)})")
