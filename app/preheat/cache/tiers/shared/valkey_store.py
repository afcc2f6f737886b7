"""The `ValkeyStore` reads and writes snapshots in Valkey, and the catalog that lists each tenant's snapshots.

`catalog.lua` changes the catalogs atomically. The keys are a stored format, which docs/snapshot-format.md describes.
"""

import hashlib
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from typing import Any, NamedTuple

import valkey
from valkey.exceptions import ResponseError, ValkeyClusterException, ValkeyError

from preheat.cache.purge_marks import EVERYONE
from preheat.cache.snapshot.folder import tenant_digest
from preheat.cache.snapshot.header import PageRun
from preheat.identity import Key, Namespace
from preheat.utils.units import MIB, format_size

_KEY_PREFIX = "preheat:1"
_TENANTS_KEY = f"{_KEY_PREFIX}:tenants"
_PURGES_KEY = f"{_KEY_PREFIX}:purges"
_CATALOG_PARTS = ("runs", "facts", "used", "ends")
_FACTS = struct.Struct("<III32s")
"""A snapshot's facts are its size, first position, lifetime in seconds and parent's key. Its tokens follow them."""
_CATALOG_SCRIPT = files(__package__).joinpath("catalog.lua").read_text()

_COMMAND_TIMEOUT_SECONDS = 5
"""This frees a thread from a frozen server. Requests have a shorter timeout of their own."""
_MAX_VALUE_SETTING = "proto-max-bulk-len"
_SHARE_OF_MAXMEMORY = 2 / 3
"""Snapshots may take this much of a node's `maxmemory`. Its allocator rounds a value up by as much as a quarter."""
_SHARE_OF_SYSTEM_MEMORY = 1 / 4
"""Snapshots may take this much of the memory of a node that has no `maxmemory`."""
_FULL_FRACTION = 0.95
"""A node counts as full when it uses this much of its `maxmemory`."""


class CommandRefused(OSError):
    """The server is reachable but will not carry out a command, so this is no outage."""


@dataclass(frozen=True)
class CatalogEntry:
    """An entry describes one snapshot in its tenant's catalog."""

    run: PageRun
    size: int

    @cached_property
    def id(self) -> str:
        """Returns the snapshot's name. It uses SHA-1 because the script can, and every load checks the tokens."""
        return hashlib.sha1(self.run.parent_key + self.run.tokens).hexdigest()


class TrimResult(NamedTuple):
    """This is what trimming one tenant's catalog did."""

    bytes_left: int
    removed_ids: list[str]
    evicted_ranks: list[float]
    """These are the ranks of those removed snapshots that had to go for lack of room."""


class ValkeyStore:
    """Every method waits for the server, and raises `OSError` if that fails. The server may be a cluster."""

    def __init__(self, url: str) -> None:
        self.is_cluster = False
        self._url = url
        self._client: Any = None
        self._max_value_bytes = 512 * MIB

    def connect(self) -> None:
        """Makes a new client, since another kind of server may answer at the address after an outage."""
        options = {"socket_timeout": _COMMAND_TIMEOUT_SECONDS, "socket_connect_timeout": _COMMAND_TIMEOUT_SECONDS}
        with _as_os_errors():
            client: Any = valkey.Valkey.from_url(self._url, **options)
            self.is_cluster = bool(client.info("cluster").get("cluster_enabled"))
            if self.is_cluster:
                client.close()
                cluster_class: Any = valkey.ValkeyCluster
                client = cluster_class.from_url(self._url, cluster_error_retry_attempts=1, **options)
            self._client = client
            with suppress(ResponseError):  # Hosted servers often have no CONFIG command.
                config = client.config_get(_MAX_VALUE_SETTING)
                self._max_value_bytes = int(config.get(_MAX_VALUE_SETTING, self._max_value_bytes))

    def capacity(self, snapshot_bytes: int) -> int:
        """Returns how many bytes snapshots may take beside whatever else is there, given how many they take now."""
        with _as_os_errors():
            nodes = [self._client]
            if self.is_cluster:
                nodes = [self._client.get_valkey_connection(node) for node in self._client.get_primaries()]
            memories = [node.info("memory") for node in nodes]
        allowed_bytes = sum(map(_allowed_bytes, memories))
        if not all(memory["maxmemory"] for memory in memories):
            return int(allowed_bytes)
        free_bytes = sum(memory["maxmemory"] * _FULL_FRACTION - memory["used_memory"] for memory in memories)
        return int(max(min(allowed_bytes, snapshot_bytes + free_bytes), 0))

    def find(
        self, namespace: Namespace, parent_keys: Sequence[Key], tokens: bytes, label_prefix: bytes | None, now: float
    ) -> list[tuple[CatalogEntry, float]]:
        """Returns the snapshots along a prompt in order, each with its rank, in one command.

        `parent_keys` are those of consecutive pages, and `tokens` are all that follow the first of those pages.
        """
        arguments = [b"".join(parent_keys), tokens]
        if label_prefix is not None:
            arguments.append(label_prefix)
        found = []
        for facts, rank in self._run_script(namespace.tenant, "find", now, *arguments):
            size, token_start, max_age, parent_key = _FACTS.unpack_from(facts)
            run = PageRun(namespace, parent_key, token_start, facts[_FACTS.size :], max_age)
            found.append((CatalogEntry(run, size), float(rank)))
        return found

    def get(self, entry: CatalogEntry) -> bytes | None:
        """Returns an encoded snapshot, or None if the server no longer has it."""
        with _as_os_errors():
            data: bytes | None = self._client.get(_snapshot_key(entry.run.namespace.tenant, entry.id))
        return data

    def add(self, entry: CatalogEntry, data: bytes, rank: float, now: float) -> None:
        """Writes a snapshot and then lists it, so that the catalog never lists one that is not there yet."""
        if len(data) > self._max_value_bytes:  # The server would close the connection.
            raise CommandRefused(f"a snapshot of {format_size(len(data))} is over its {_MAX_VALUE_SETTING}")
        run = entry.run
        tenant = run.namespace.tenant
        with _as_os_errors():
            self._client.sadd(_TENANTS_KEY, tenant)
            self._client.set(_snapshot_key(tenant, entry.id), data, ex=run.max_age)
        facts = _FACTS.pack(len(data), run.token_start, run.max_age, run.parent_key)
        self._run_script(tenant, "add", now, facts + run.tokens, rank)

    def touch(self, tenant: str, ranks: Mapping[CatalogEntry, float], now: float) -> set[str]:
        """Raises these snapshots' ranks and restarts their lifetimes. Returns the ids of those that are gone."""
        arguments: list[object] = []
        for entry, rank in ranks.items():
            arguments += [entry.id, rank, entry.run.max_age]
        unlisted_ids = {snapshot_id.decode() for snapshot_id in self._run_script(tenant, "touch", now, *arguments)}
        with _as_os_errors():
            pipeline = self._client.pipeline(transaction=False)
            for entry in ranks:
                pipeline.expire(_snapshot_key(tenant, entry.id), entry.run.max_age)
            missing_ids = {entry.id for entry, exists in zip(ranks, pipeline.execute(), strict=True) if not exists}
        return unlisted_ids | missing_ids

    def trim(self, tenant: str, max_bytes: int, now: float, unwanted_ids: Sequence[str] = ()) -> TrimResult:
        """Deletes the unwanted snapshots, the expired ones, and then the lowest ranks, down to `max_bytes`."""
        bytes_left, raw_ids, raw_ranks = self._run_script(tenant, "trim", now, max_bytes, *unwanted_ids)
        removed_ids = [snapshot_id.decode() for snapshot_id in raw_ids]
        self._unlink([_snapshot_key(tenant, snapshot_id) for snapshot_id in removed_ids])
        return TrimResult(bytes_left, removed_ids, list(map(float, raw_ranks)))

    def usage(self) -> dict[str, int]:
        """Returns the bytes of each tenant that has any."""
        with _as_os_errors():
            tenants = [name.decode() for name in self._client.smembers(_TENANTS_KEY)]
            pipeline = self._client.pipeline(transaction=False)
            for tenant in tenants:
                pipeline.hget(_catalog_key(tenant_digest(tenant), "facts"), "bytes")
            sizes = [int(size or 0) for size in pipeline.execute()]
            return {tenant: size for tenant, size in zip(tenants, sizes, strict=True) if size}

    def purge_marks(self, *names: str) -> dict[str, str]:
        """Returns the mark of the latest purge of each named tenant that has had one, or of all if none is named."""
        with _as_os_errors():
            if names:
                marks = dict(zip(names, self._client.hmget(_PURGES_KEY, names), strict=True))
            else:
                marks = {name.decode(): mark for name, mark in self._client.hgetall(_PURGES_KEY).items()}
        return {name: mark.decode() for name, mark in marks.items() if mark}

    def purge(self, tenant: str | None, mark: str) -> None:
        """Deletes a tenant's catalog and snapshots, or those of all.

        The mark is set first, so that a replica which writes later sees it, and deletes its snapshot again.
        """
        digest = tenant_digest(tenant) if tenant else "*"
        with _as_os_errors():
            self._client.hset(_PURGES_KEY, tenant or EVERYONE, mark)
            for pattern in (_catalog_key(digest, "*"), f"{_KEY_PREFIX}:snapshot:{digest}:*"):
                self._unlink(list(self._client.scan_iter(match=pattern, count=1000)))

    def _unlink(self, keys: Sequence[str]) -> None:
        """Deletes keys with a command for each, since they may lie on different nodes of a cluster."""
        with _as_os_errors():
            pipeline = self._client.pipeline(transaction=False)
            for key in keys:
                pipeline.unlink(key)
            pipeline.execute()

    def _run_script(self, tenant: str, operation: str, now: float, *arguments: object) -> Any:
        """Runs one operation of `catalog.lua` on a tenant's catalog."""
        digest = tenant_digest(tenant)
        keys = [_catalog_key(digest, part) for part in _CATALOG_PARTS]
        with _as_os_errors():
            return self._client.eval(_CATALOG_SCRIPT, len(keys), *keys, operation, now, *arguments)


def _allowed_bytes(memory: Mapping[str, int]) -> float:
    """Returns how many bytes snapshots may take on one node, from its answer to `INFO memory`."""
    if memory["maxmemory"]:
        return memory["maxmemory"] * _SHARE_OF_MAXMEMORY
    return memory.get("total_system_memory", 0) * _SHARE_OF_SYSTEM_MEMORY


def _catalog_key(digest: str, part: str) -> str:
    """Returns a catalog's key. The braces are a hash tag, which keeps all its parts on one node for the script."""
    return f"{_KEY_PREFIX}:catalog:{{{digest}}}:{part}"


def _snapshot_key(tenant: str, snapshot_id: str) -> str:
    """Returns a snapshot's key. It has no hash tag, so a cluster spreads one tenant's snapshots over all its nodes."""
    return f"{_KEY_PREFIX}:snapshot:{tenant_digest(tenant)}:{snapshot_id}"


@contextmanager
def _as_os_errors() -> Iterator[None]:
    """Turns the client's errors into `CommandRefused` if the server answered, and otherwise into `OSError`."""
    try:
        yield
    except (ValkeyError, ValkeyClusterException, ValueError, TypeError, AttributeError) as error:
        # The last three are what a cluster's client raises while its nodes change under it.
        message = str(error) or type(error).__name__
        if isinstance(error, ResponseError) and "cluster" not in type(error).__name__.lower():
            raise CommandRefused(message) from error
        raise OSError(message) from error
