"""Snapshots and their catalogs in Valkey. Every method waits for the server, and raises `OSError` if that fails."""

import hashlib
import struct
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from importlib.resources import files
from typing import Any, NamedTuple

import valkey
from blake3 import blake3
from valkey.exceptions import ResponseError, ValkeyClusterException, ValkeyError

from preheat.cache.snapshot.header import Run
from preheat.identity import Key, Namespace
from preheat.utils.units import MIB, format_size

_PREFIX = "preheat:1"
_TENANTS, _PURGES = f"{_PREFIX}:tenants", f"{_PREFIX}:purges"
_CATALOG = ("runs", "facts", "used", "ends")
_FACTS = struct.Struct("<III32s")
_SCRIPT = files(__package__).joinpath("catalog.lua").read_text()
_SECONDS = 5  # for one command; no request waits that long
_OF_MAXMEMORY, _OF_MEMORY = 2 / 3, 1 / 4  # its allocator rounds a value up by as much as a quarter
_FULL = 0.95
_LARGEST_VALUE = "proto-max-bulk-len"

EVERYONE = ""
"""In place of a tenant's name, among the purges."""


class Refused(OSError):
    """The server is there, and will not do it."""


@dataclass(frozen=True)
class CatalogEntry:
    """A snapshot, as its tenant's catalog has it."""

    run: Run
    size: int

    @cached_property
    def id(self) -> str:
        return hashlib.sha1(self.run.parent_key + self.run.tokens).hexdigest()  # as Lua can; a load checks the tokens


class Trimmed(NamedTuple):
    left: int
    """Bytes."""
    ids: list[str]
    evicted_ranks: list[float]


class ValkeyStore:
    def __init__(self, url: str) -> None:
        self.is_cluster = False
        self._url = url
        self._client: Any = None
        self._largest_value = 512 * MIB

    def connect(self) -> None:
        """Afresh, since what answers there may have changed."""
        options = {"socket_timeout": _SECONDS, "socket_connect_timeout": _SECONDS}
        with _errors():
            client: Any = valkey.Valkey.from_url(self._url, **options)
            self.is_cluster = bool(client.info("cluster").get("cluster_enabled"))
            if self.is_cluster:
                client.close()
                cluster: Any = valkey.ValkeyCluster
                client = cluster.from_url(self._url, cluster_error_retry_attempts=1, **options)
            self._client = client
            with suppress(ResponseError):  # hosted servers often have no CONFIG
                self._largest_value = int(client.config_get(_LARGEST_VALUE).get(_LARGEST_VALUE, self._largest_value))

    def capacity(self, held: int) -> int:
        """The bytes that snapshots may take, given that they take `held` now, beside whatever else is there."""
        with _errors():
            nodes = [self._client]
            if self.is_cluster:
                nodes = [self._client.get_valkey_connection(node) for node in self._client.get_primaries()]
            memories = [node.info("memory") for node in nodes]
        most = sum(
            own["maxmemory"] * _OF_MAXMEMORY or own.get("total_system_memory", 0) * _OF_MEMORY for own in memories
        )
        if not all(own["maxmemory"] for own in memories):
            return int(most)
        free = sum(own["maxmemory"] * _FULL - own["used_memory"] for own in memories)
        return int(max(min(most, held + free), 0))

    def find(
        self, namespace: Namespace, parents: Sequence[Key], tokens: bytes, labels: bytes | None, now: float
    ) -> list[tuple[CatalogEntry, float]]:
        """Snapshots along a prompt, each with its rank. `tokens` follow the first of the pages' `parents`."""
        found = self._call(namespace.tenant, "find", now, b"".join(parents), tokens, *[labels] * (labels is not None))
        listings = []
        for known, rank in found:
            size, start, age, parent = _FACTS.unpack_from(known)
            listings.append((CatalogEntry(Run(namespace, parent, start, known[_FACTS.size :], age), size), float(rank)))
        return listings

    def get(self, listing: CatalogEntry) -> bytes | None:
        with _errors():
            data: bytes | None = self._client.get(_blob(listing.run.namespace.tenant, listing.id))
        return data

    def add(self, listing: CatalogEntry, data: bytes, rank: float, now: float) -> None:
        """The snapshot first, so that the catalog never lists one that is not there yet."""
        if len(data) > self._largest_value:  # the server would close the connection
            raise Refused(f"a snapshot of {format_size(len(data))} is over its {_LARGEST_VALUE}")
        run, tenant = listing.run, listing.run.namespace.tenant
        with _errors():
            self._client.sadd(_TENANTS, tenant)
            self._client.set(_blob(tenant, listing.id), data, ex=run.max_age)
        facts = _FACTS.pack(len(data), run.token_start, run.max_age, run.parent_key)
        self._call(tenant, "add", now, facts + run.tokens, rank)

    def touch(self, tenant: str, ranks: Mapping[CatalogEntry, float], now: float) -> set[str]:
        """Returns the ids of those that are gone."""
        arguments = (part for listing, rank in ranks.items() for part in (listing.id, rank, listing.run.max_age))
        unlisted = {id_.decode() for id_ in self._call(tenant, "touch", now, *arguments)}
        with _errors():
            pipeline = self._client.pipeline(transaction=False)
            for listing in ranks:
                pipeline.expire(_blob(tenant, listing.id), listing.run.max_age)
            return unlisted | {own.id for own, exists in zip(ranks, pipeline.execute(), strict=True) if not exists}

    def trim(self, tenant: str, limit: int, now: float, ids: Sequence[str] = ()) -> Trimmed:
        """Delete these snapshots, the expired ones, and the least valuable of the rest, down to `limit` bytes."""
        left, gone, ranks = self._call(tenant, "trim", now, limit, *ids)
        trimmed = Trimmed(left, [id_.decode() for id_ in gone], list(map(float, ranks)))
        self._unlink([_blob(tenant, id_) for id_ in trimmed.ids])
        return trimmed

    def usage(self) -> dict[str, int]:
        with _errors():
            tenants = [name.decode() for name in self._client.smembers(_TENANTS)]
            pipeline = self._client.pipeline(transaction=False)
            for tenant in tenants:
                pipeline.hget(_catalog(tenant)[1], "bytes")
            return {name: int(size) for name, size in zip(tenants, pipeline.execute(), strict=True) if int(size or 0)}

    def purges(self, *names: str) -> dict[str, str]:
        """A mark for each purged tenant, or of the named ones, which changes with each purge."""
        with _errors():
            if names:
                marks = dict(zip(names, self._client.hmget(_PURGES, names), strict=True))
            else:
                marks = {name.decode(): mark for name, mark in self._client.hgetall(_PURGES).items()}
        return {name: mark.decode() for name, mark in marks.items() if mark}

    def purge(self, tenant: str | None, mark: str) -> None:
        """The mark first: a replica that writes later sees it, and takes its snapshot back."""
        with _errors():
            self._client.hset(_PURGES, tenant or EVERYONE, mark)
            own = _digest(tenant) if tenant else "*"
            for pattern in (f"{_PREFIX}:catalog:{{{own}}}:*", f"{_PREFIX}:snapshot:{own}:*"):
                self._unlink(list(self._client.scan_iter(match=pattern, count=1000)))

    def _unlink(self, keys: Sequence[str]) -> None:
        with _errors():
            pipeline = self._client.pipeline(transaction=False)
            for key in keys:
                pipeline.unlink(key)
            pipeline.execute()

    def _call(self, tenant: str, *arguments: object) -> Any:
        with _errors():
            return self._client.eval(_SCRIPT, len(_CATALOG), *_catalog(tenant), *arguments)


def _digest(tenant: str) -> str:
    return blake3(tenant.encode()).hexdigest(16)


def _catalog(tenant: str) -> list[str]:
    return [f"{_PREFIX}:catalog:{{{_digest(tenant)}}}:{name}" for name in _CATALOG]


def _blob(tenant: str, id_: str) -> str:
    """With no hash tag, so that a cluster spreads one tenant's over all its nodes."""
    return f"{_PREFIX}:snapshot:{_digest(tenant)}:{id_}"


@contextmanager
def _errors() -> Iterator[None]:
    try:
        yield
    except (ValkeyError, ValkeyClusterException, ValueError, TypeError, AttributeError) as error:
        # The last three are what a cluster's client raises while its nodes change under it.
        is_refusal = isinstance(error, ResponseError) and "cluster" not in type(error).__name__.lower()
        raise (Refused if is_refusal else OSError)(str(error) or type(error).__name__) from error
