"""Pages in Valkey.

Its ledger is only a view: the snapshots that this replica has lately written, or found with `look_up`. They are then
read like any tier's. What is kept, and for whom, is settled in Valkey, so that it holds across replicas.
"""

import logging
import secrets
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import accumulate, groupby
from math import ceil, inf
from typing import TypeVar

from preheat.cache.context import CacheContext
from preheat.cache.index.tree import PAGE_BYTES, Node
from preheat.cache.purge_marks import PurgeMarks, unseen
from preheat.cache.snapshot.codec import Encoder, Snapshot, decode
from preheat.cache.snapshot.header import DamagedSnapshot, NewerSnapshot
from preheat.cache.tiers.base import Read, Tier, ready
from preheat.cache.tiers.faults import Faults, SharedFault
from preheat.cache.tiers.shared.valkey_store import EVERYONE, CatalogEntry, Refused, ValkeyStore
from preheat.cache.write_options import Retention
from preheat.identity import Namespace, page_key
from preheat.kv_layout import PAGE_SIZE, RowLayout, Rows
from preheat.utils.executor import DaemonExecutor
from preheat.utils.throughput import Throughput
from preheat.utils.tokens import TOKEN_BYTES
from preheat.utils.units import MIB

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_VIEW_SECONDS = 600
_CLOSE_SECONDS = 10
_LONGEST_AGE = 2**31
_TAIL_FIRST = 1e-6  # seconds of rank for each token of position, so that a prompt loses its end before its start


@dataclass(eq=False)
class _Entry:
    listing: CatalogEntry
    seen: float
    nodes: list[Node] = field(default_factory=list)
    """Those of its pages that the ledger finds here."""
    unwritten: Snapshot | None = None


class SharedTier(Tier[_Entry]):
    name = "shared"

    def __init__(
        self,
        context: CacheContext,
        remote: ValkeyStore,
        purges: PurgeMarks,
        queue_bytes: int,
        *,
        keeps_pages: bool = True,
    ) -> None:
        """Unless it `keeps_pages`, it only passes purges on, and leaves eviction to the replicas."""
        super().__init__(context, 0)
        self._keeps_pages = keeps_pages
        self.faults = Faults(SharedFault)
        self.purges = purges
        self.fault: str | None = "it has not been reached yet"
        """While it is set, nothing is asked of the server but whether it is back."""
        self._remote = remote
        self._entries: dict[str, _Entry] = {}
        self._queue_bytes = queue_bytes
        self._queued = 0
        self._read_rate = Throughput(16 * MIB, 0.016)
        self._encoder = Encoder()
        self._writer, self._readers = DaemonExecutor("shared-write", 1), DaemonExecutor("shared-read", 4)
        self._askers, self._keeper = DaemonExecutor("shared-ask", 4), DaemonExecutor("shared-upkeep", 1)
        self._upkeep = self._keeper.submit(self._keep_up)

    @property
    def details(self) -> Mapping[str, object]:
        state = {"fault": self.fault, "cluster": self._remote.is_cluster, "queued_bytes": self._queued}
        return state | {"faults": dict(self.faults.counts)}

    @property
    def is_queue_full(self) -> bool:
        return self._queued >= self._queue_bytes

    def wait_for_first_contact(self, seconds: float) -> None:
        wait([self._upkeep], seconds)

    def look_up(self, namespace: Namespace, tokens: bytes, labels: bytes | None = None) -> Future[None]:
        """Bring what other replicas have of a prompt into view, and the pages that start with `labels` along it."""
        return self._askers.submit(partial(self._try, partial(self._look_up, namespace, tokens, labels)))

    def new_purges(self, *tenants: str) -> Future[dict[str, str] | None]:
        """Those that this replica has yet to carry out, of some tenants or of all."""
        names, seen = (EVERYONE, *tenants) if tenants else (), self.purges.marks
        return self._askers.submit(partial(self._try, lambda: unseen(self._remote.purges(*names), seen)))

    def announce_purge(self, tenant: str | None) -> Future[None]:
        """Delete a tenant's snapshots, or all, and have the other replicas purge. It follows this replica's own."""

        def purge() -> None:
            if self.fault:
                raise OSError(self.fault)
            self._remote.purge(tenant, mark := secrets.token_hex(8))
            self.purges.record(tenant or EVERYONE, mark)
            self._count_usage()

        return self._writer.submit(purge)

    def set_fault(self, fault: str) -> None:
        """Without the lock."""
        with self.context.lock:
            if not (self.fault and self.faults.counts["outages"]):
                self.faults.report("outages", f"The shared cache is out of use until it answers again: {fault}")
            self.fault = fault
            self._forget(list(self._entries))

    def lacks(self, node: Node) -> bool:
        return not self.fault and node.retention is not None and node.retention.durable and super().lacks(node)

    def write(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> None:
        if self.is_queue_full:
            self.faults.report("dropped_writes", "The shared cache cannot keep up, so some pages are not written to it")
        else:
            super().write(nodes, rows, layout)

    def make_room(self, tenant: str, size: int) -> bool:
        return size <= min(self.context.quotas.get(tenant, inf), self.table.capacity)

    def reads(self, nodes: Sequence[Node], layout: RowLayout) -> list[Read]:
        reads = []
        for entry, group in groupby(nodes, self.table.locations.__getitem__):
            own = list(group)
            first = own[0].depth - entry.listing.run.token_start // PAGE_SIZE
            pages = slice(first, first + len(own))
            if entry.unwritten:
                reads.append(Read(self, own, 0.0, partial(ready, entry.unwritten.rows[pages])))
            else:
                start = partial(self._readers.submit, partial(self._load, entry, pages, layout))
                reads.append(Read(self, own, self._read_rate.seconds_for(entry.listing.size) or 0.0, start))
        return reads

    def drop(self, node: Node) -> None:
        entry = self.table.remove(node)
        entry.nodes.remove(node)
        if not entry.nodes:
            del self._entries[entry.listing.id]

    def touch(self, nodes: Sequence[Node]) -> None:
        ranks: dict[CatalogEntry, float] = {}
        for entry, own in groupby(nodes, self.table.locations.get):
            if entry:
                entry.seen, ranks[entry.listing] = self.context.clock(), _rank(entry.listing, next(own))
        if ranks:
            self._writer.submit(partial(self._try, partial(self._touch, nodes[0].namespace.tenant, ranks)))

    def maintain(self) -> None:
        if self._upkeep.done():  # a frozen server must not hold up the other tiers' upkeep
            self._upkeep = self._keeper.submit(self._keep_up)

    def flush(self) -> bool:
        """Wait, without the lock, for the writes so far. Returns whether they ended in time."""
        return self._writer.drain(_CLOSE_SECONDS)

    def close(self) -> None:
        if not self.fault and not self.flush():
            logger.warning("The shared cache did not finish its writes in %d s", _CLOSE_SECONDS)
        for threads in (self._writer, self._readers, self._askers, self._keeper):
            threads.stop()

    def _size(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> int:
        return sum(page.nbytes for page in rows)

    def _keep(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> None:
        snapshot = Snapshot.of(nodes, rows, layout)
        age = ceil(min(snapshot.run.max_age or inf, self.context.max_age, _LONGEST_AGE))
        snapshot = replace(snapshot, run=replace(snapshot.run, max_age=age))
        listing = CatalogEntry(snapshot.run, snapshot.size_bound)
        tails = (self.table.locations.get(shorter) for shorter in nodes[0].shorter_siblings())
        superseded = [tail.listing.id for tail in tails if tail and tail.listing.run.length < PAGE_SIZE]
        entry = self._attach(listing, nodes[0].parent or nodes[0], nodes[0].used)
        entry.unwritten = snapshot
        self._queued += listing.size
        job = partial(self._save, entry, snapshot, _rank(listing, nodes[0]), superseded, self.purges.marks)
        self._writer.submit(job)

    def _attach(self, listing: CatalogEntry, node: Node, used: float) -> _Entry:
        """Put a snapshot's pages in the index, under `node`."""
        entry, run = self._entries.get(listing.id) or _Entry(listing, self.context.clock()), listing.run
        retention = Retention(max_age=run.max_age if run.max_age < min(self.context.max_age, _LONGEST_AGE) else inf)
        self._enter_pages(node, run.tokens, entry, entry.nodes, used, retention)
        if entry.nodes:
            self._entries[listing.id] = entry
        return entry

    def _forget(self, ids: Sequence[str]) -> None:
        with self.context.lock:
            for id_ in ids:
                for node in self._entries[id_].nodes[::-1] if id_ in self._entries else ():
                    self.drop(node)

    # What follows runs on the tier's threads, without the lock.

    def _try(self, work: Callable[[], Result]) -> Result | None:
        try:
            return None if self.fault else work()
        except Refused as error:
            self.faults.report("refusals", f"The shared cache refused a command: {error}")
        except OSError as error:
            self.set_fault(str(error))
        return None

    def _look_up(self, namespace: Namespace, tokens: bytes, labels: bytes | None) -> None:
        context, marks = self.context, self.purges.marks
        with context.lock:
            known = context.index.match(namespace, tokens, context.fresh(self.table.locations))
        if known.length * TOKEN_BYTES == len(tokens) and labels is None:
            return
        first = known.length // PAGE_SIZE if labels is None else 0
        pages = [tokens[at : at + PAGE_BYTES] for at in range(0, len(tokens) // PAGE_BYTES * PAGE_BYTES, PAGE_BYTES)]
        start = known.nodes[first - 1].key if first else namespace.key
        parents = list(accumulate(pages[first:], page_key, initial=start))
        found = self._remote.find(namespace, parents, tokens[first * PAGE_BYTES :], labels, context.clock())
        with context.lock:
            parent, now = context.index.root(namespace), context.clock()
            for listing, rank in found if marks is self.purges.marks and not self.fault else ():
                while (parent.depth + 1) * PAGE_SIZE < listing.run.token_start and parent.depth + 1 < len(pages):
                    if (child := parent.child(pages[parent.depth + 1])) is None:
                        break
                    parent = child
                if parent.key == listing.run.parent_key:
                    self._attach(listing, parent, min(rank + listing.run.token_start * _TAIL_FIRST, now))
            context.index.prune(parent)

    def _load(self, entry: _Entry, pages: slice, layout: RowLayout) -> Sequence[Rows] | None:
        listing = entry.listing
        with self._read_rate.measuring(listing.size):
            data = self._try(partial(self._remote.get, listing))
        try:
            if data is not None:
                snapshot = decode(data)
                if (replace(snapshot.run, max_age=listing.run.max_age), snapshot.layout) != (listing.run, layout):
                    raise DamagedSnapshot("it holds other tokens or rows than its catalog says")
                with self.context.lock:
                    snapshot.restore_activations(entry.nodes)
                return snapshot.pages()[pages]
            if not self.fault:
                self.faults.report("missing", "A snapshot has left the shared cache, so its tokens are computed again")
        except (DamagedSnapshot, NewerSnapshot) as error:
            self.faults.report("damaged", f"A shared snapshot is not usable, so its tokens are computed: {error}")
        self._forget([listing.id])
        self._try(partial(self._trim, listing.run.namespace.tenant, sys.maxsize, [listing.id]))
        return None

    def _save(
        self, entry: _Entry, snapshot: Snapshot, rank: float, superseded: list[str], marks: Mapping[str, str]
    ) -> None:
        listing, tenant = entry.listing, snapshot.run.namespace.tenant

        def save() -> bool:
            self._remote.add(listing, b"".join(self._encoder.encode(snapshot)), rank, self.context.clock())
            is_purged = unseen(self._remote.purges(EVERYONE, tenant), marks)
            self._trim(
                tenant, self.context.quotas.get(tenant, sys.maxsize), superseded + [listing.id] * bool(is_purged)
            )
            self._share_out()
            return True

        try:
            is_saved = self._try(save) if entry.nodes else False
            if not is_saved:
                self._forget([listing.id])
        finally:
            with self.context.lock:
                self._queued -= listing.size
                entry.unwritten = None

    def _touch(self, tenant: str, ranks: Mapping[CatalogEntry, float]) -> None:
        if gone := list(self._remote.touch(tenant, ranks, self.context.clock())):
            self._trim(tenant, sys.maxsize, gone)

    def _trim(self, tenant: str, limit: int, ids: Sequence[str] = ()) -> None:
        trimmed = self._remote.trim(tenant, limit, now := self.context.clock(), ids)
        with self.context.lock:
            self.table.charge(tenant, trimmed.left - self.table.usage[tenant])
            self.table.evictions[tenant] += len(trimmed.evicted_ranks)
            self._forget(trimmed.ids)
            if any(rank > now + 1 for rank in trimmed.evicted_ranks):
                self.faults.report(
                    "evicted_pins", "A pinned prefix did not fit in its tenant's share of the shared cache"
                )

    def _share_out(self) -> None:
        """While it is over its capacity, the tenants that are furthest over their shares give way."""
        table = self.table
        with self.context.lock:
            shares, usage = table.shares(set(table.usage)), Counter(table.usage)
        for tenant in sorted(usage, key=lambda name: shares[name] - usage[name]):
            if (excess := table.used - table.capacity) <= 0:
                return
            self._trim(tenant, int(max(shares[tenant], usage[tenant] - excess)))

    def _count_usage(self) -> None:
        if not self._keeps_pages:
            return
        usage = self._remote.usage()
        capacity = self._remote.capacity(sum(usage.values()))
        with self.context.lock:
            self.table.capacity = capacity
            for tenant in {*usage, *self.table.usage}:
                self.table.charge(tenant, usage.get(tenant, 0) - self.table.usage[tenant])

    def _keep_up(self) -> None:
        if self.fault:
            try:
                self._remote.connect()
                self._count_usage()
            except OSError as error:
                return self.set_fault(str(error))
            if self.faults.counts["outages"]:
                logger.info("The shared cache answers again")
            self.fault = None
        with self.context.lock:
            oldest = self.context.clock() - _VIEW_SECONDS
            stale = [id_ for id_, entry in self._entries.items() if entry.seen < oldest]
            self._forget([id_ for id_ in stale if self._entries[id_].nodes[0].pinned_until < oldest])
        return self._try(self._tidy)

    def _tidy(self) -> None:
        self._count_usage()
        for tenant in list(self.table.usage):
            self._trim(tenant, self.context.quotas.get(tenant, sys.maxsize))
        self._share_out()


def _rank(listing: CatalogEntry, first: Node) -> float:
    """The lowest is evicted first."""
    return max(first.used, first.pinned_until) - listing.run.token_start * _TAIL_FIRST
