"""The `SharedTier` makes the snapshots in Valkey look like a local tier.

Its table is only a *view*: it lists the snapshots that this replica has lately written, or found with `discover`.
Those are then read like any tier's. What is kept, and for whom, is decided by the catalogs in Valkey, so that quotas
and eviction hold across replicas.
"""

import logging
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, groupby
from math import ceil, inf
from typing import TypeVar

from preheat.cache.context import CacheContext
from preheat.cache.index.chain import PACKED_PAGE_BYTES
from preheat.cache.index.tree import Node, split_into_pages
from preheat.cache.purge_marks import EVERYONE, PurgeMarks, new_mark, unseen_marks
from preheat.cache.snapshot.codec import Snapshot, decode
from preheat.cache.snapshot.header import DamagedSnapshot, NewerSnapshot
from preheat.cache.tiers.faults import SHARED_FAULTS, FaultCounter
from preheat.cache.tiers.shared.valkey_store import CatalogEntry, CommandRefused, ValkeyStore
from preheat.cache.tiers.snapshot_tier import SnapshotTier, StoredSnapshot
from preheat.cache.write_options import Retention
from preheat.identity import Namespace, page_key
from preheat.kv_layout import PAGE_SIZE, RowLayout, Rows
from preheat.utils.executor import DaemonExecutor
from preheat.utils.tokens import TOKEN_BYTES

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

_READER_THREADS = 4
_QUERY_THREADS = 4
_VIEW_SECONDS = 600
"""A snapshot leaves the view when this replica has not used it for this long."""
_MAX_TTL_SECONDS = 2**31
_RANK_SECONDS_PER_TOKEN = 1e-6
"""A snapshot's rank falls by this much for each token before it, so that a prompt loses its end before its start."""
_NO_LIMIT = sys.maxsize


@dataclass(eq=False, kw_only=True)
class _ViewedSnapshot(StoredSnapshot):
    """This is the record of one snapshot in Valkey that is in this replica's view."""

    entry: CatalogEntry
    last_seen: float


class SharedTier(SnapshotTier[_ViewedSnapshot]):
    """A snapshot's *rank* is the time of its last use, or the end of its pin. Valkey evicts the lowest rank first."""

    name = "shared"
    description = "The shared cache"
    flush_timeout_seconds = 10

    def __init__(
        self,
        context: CacheContext,
        valkey: ValkeyStore,
        marks: PurgeMarks,
        max_queued_bytes: int,
        *,
        keeps_pages: bool = True,
    ) -> None:
        """Starts to connect. Without `keeps_pages`, the tier only passes purges on, and leaves eviction to others."""
        super().__init__(context, 0, max_queued_bytes, _READER_THREADS)  # The capacity comes from the server.
        self.faults = FaultCounter(SHARED_FAULTS)
        self.outage: str | None = "it has not been reached yet"
        """This says why the server is out of use. While it is set, the server is only asked whether it is back."""
        self._valkey = valkey
        self._marks = marks
        self._keeps_pages = keeps_pages
        self._view: dict[str, _ViewedSnapshot] = {}  # The key is the snapshot's id.
        self._query_threads = DaemonExecutor("shared-query", _QUERY_THREADS)
        self._upkeep_thread = DaemonExecutor("shared-upkeep", 1)
        self._upkeep = self._upkeep_thread.submit(self._run_upkeep)

    @property
    def details(self) -> Mapping[str, object]:
        return {
            "fault": self.outage,
            "cluster": self._valkey.is_cluster,
            "queued_bytes": self._queued_bytes,
            "faults": dict(self.faults.counts),
        }

    @property
    def is_writable(self) -> bool:
        return not self.outage

    def wait_for_first_contact(self, seconds: float) -> None:
        """Waits until the first attempt to connect has ended, or for at most so many seconds."""
        wait([self._upkeep], seconds)

    def discover(self, namespace: Namespace, tokens: bytes, label_prefix: bytes | None = None) -> Future[None]:
        """Brings into view what other replicas have stored of a prompt, and checkpoints with this label prefix."""
        return self._query(partial(self._discover, namespace, tokens, label_prefix))

    def new_purges(self, *tenants: str) -> Future[dict[str, str] | None]:
        """Fetches the marks of the purges that this replica has yet to carry out, of these tenants or else of any."""
        names = (EVERYONE, *tenants) if tenants else ()
        seen = self._marks.current
        return self._query(lambda: unseen_marks(self._valkey.purge_marks(*names), seen))

    def announce_purge(self, tenant: str | None) -> Future[None]:
        """Deletes a tenant's snapshots, or all, and has the other replicas purge. Call it after the local purge."""

        def purge() -> None:
            if self.outage:
                raise OSError(self.outage)
            mark = new_mark()
            self._valkey.purge(tenant, mark)
            self._marks.record(tenant or EVERYONE, mark)
            self._refresh_usage()

        return self._writer.submit(purge)  # So it comes after every write that is queued.

    def begin_outage(self, reason: str) -> None:
        """Takes the server out of use, and empties the view, until the upkeep reaches it again. It takes the lock."""
        with self.context.lock:
            is_reported = self.outage and self.faults.counts["outages"]
            if not is_reported:
                self.faults.report("outages", f"The shared cache is out of use until it answers again: {reason}")
            self.outage = reason
            self._remove_from_view(list(self._view))

    def make_room(self, tenant: str, size: int, newcomer: Node | None = None) -> bool:
        """Says only whether so many bytes could ever fit. The catalogs are trimmed after each write."""
        return size <= min(self.context.quotas.get(tenant, inf), self.table.capacity)

    def touch(self, nodes: Sequence[Node]) -> None:
        """Renews the ranks and the lifetimes of the pages' snapshots in Valkey."""
        ranks: dict[CatalogEntry, float] = {}
        for viewed, pages in groupby(nodes, self.table.locations.get):
            if viewed:
                viewed.last_seen = self.context.clock()
                ranks[viewed.entry] = _rank(viewed.entry, next(pages))
        if ranks:
            self._writer.submit(partial(self._attempt, partial(self._renew, nodes[0].namespace.tenant, ranks)))

    def maintain(self) -> None:
        """Starts the upkeep on a thread of its own, so that a frozen server cannot hold up that of other tiers."""
        if self._upkeep.done():
            self._upkeep = self._upkeep_thread.submit(self._run_upkeep)

    def close(self) -> None:
        if not self.outage:
            self._flush_or_warn()
        self._stop_threads()
        self._query_threads.shutdown(wait=False)
        self._upkeep_thread.shutdown(wait=False)

    def _store(self, nodes: Sequence[Node], rows: Sequence[Rows], layout: RowLayout) -> None:
        first_page = nodes[0]
        assert first_page.parent
        snapshot = Snapshot.of(nodes, rows, layout)
        ttl_seconds = ceil(min(snapshot.run.max_age or inf, self._default_ttl_seconds))
        snapshot = replace(snapshot, run=replace(snapshot.run, max_age=ttl_seconds))
        entry = CatalogEntry(snapshot.run, snapshot.size_bound)
        superseded_ids = self._superseded_ids(first_page)
        viewed = self._add_to_view(entry, first_page.parent, first_page.last_used)
        upload = partial(self._upload, viewed, snapshot, _rank(entry, first_page), superseded_ids, self._marks.current)
        self._queue_write(viewed, snapshot, upload)

    @property
    def _default_ttl_seconds(self) -> float:
        """Returns the lifetime of a snapshot whose request set none."""
        return min(self.context.max_age, _MAX_TTL_SECONDS)

    def _superseded_ids(self, page: Node) -> list[str]:
        """Returns the ids of the snapshots that hold nothing but a partial page which this page extends."""
        holders = (self.table.locations.get(shorter) for shorter in page.shorter_siblings())
        return [viewed.entry.id for viewed in holders if viewed and viewed.run.length < PAGE_SIZE]

    def _add_to_view(self, entry: CatalogEntry, parent: Node, last_used: float) -> _ViewedSnapshot:
        """Puts a snapshot's pages in the index under `parent`. The view keeps it only if it adds a page to the tier."""
        viewed = self._view.get(entry.id)
        if viewed is None:
            viewed = _ViewedSnapshot(run=entry.run, size=entry.size, entry=entry, last_seen=self.context.clock())
        has_requested_age = entry.run.max_age < self._default_ttl_seconds
        self._index_pages(viewed, parent, last_used, Retention(max_age=entry.run.max_age if has_requested_age else inf))
        if viewed.nodes:
            self._view[entry.id] = viewed
        return viewed

    def _remove_snapshot(self, viewed: _ViewedSnapshot) -> None:
        """Takes a snapshot out of the view. It stays in Valkey, for the other replicas."""
        del self._view[viewed.entry.id]

    def _remove_from_view(self, snapshot_ids: Sequence[str]) -> None:
        """Drops the pages of those of these snapshots that are in view. It takes the lock."""
        with self.context.lock:
            for snapshot_id in snapshot_ids:
                if snapshot_id in self._view:
                    self._drop_pages_of(self._view[snapshot_id])

    def _query(self, work: Callable[[], Result]) -> Future[Result | None]:
        return self._query_threads.submit(partial(self._attempt, work))

    # The methods below run on the tier's threads, without the lock.

    def _attempt(self, work: Callable[[], Result]) -> Result | None:
        """Runs work that needs the server. Returns None during an outage, or if the work fails, which is reported."""
        if self.outage:
            return None
        try:
            return work()
        except CommandRefused as error:
            self.faults.report("refusals", f"The shared cache refused a command: {error}")
        except OSError as error:
            self.begin_outage(str(error))
        return None

    def _discover(self, namespace: Namespace, tokens: bytes, label_prefix: bytes | None) -> None:
        context = self.context
        marks_before = self._marks.current
        with context.lock:
            in_view = context.index.match(namespace, tokens, context.usable_filter(self.table.locations))
        if label_prefix is not None:
            first_page = 0  # A checkpoint may hang under any page, even one that is in view.
        elif in_view.length * TOKEN_BYTES < len(tokens):
            first_page = in_view.length // PAGE_SIZE
        else:
            return

        whole_pages = split_into_pages(tokens)[: len(tokens) // PACKED_PAGE_BYTES]
        first_key = in_view.nodes[first_page - 1].key if first_page else namespace.key
        parent_keys = list(accumulate(whole_pages[first_page:], page_key, initial=first_key))
        later_tokens = tokens[first_page * PACKED_PAGE_BYTES :]
        found = self._valkey.find(namespace, parent_keys, later_tokens, label_prefix, context.clock())
        with context.lock:
            # What was found before a purge or an outage must not enter the index after it.
            if marks_before is self._marks.current and not self.outage:
                self._add_found_to_view(namespace, whole_pages, found)

    def _add_found_to_view(
        self, namespace: Namespace, whole_pages: Sequence[bytes], found: Sequence[tuple[CatalogEntry, float]]
    ) -> None:
        """Walks down a prompt's pages, and adds each snapshot whose parent page is indexed. Hold the lock."""
        parent = self.context.index.root(namespace)
        now = self.context.clock()
        for entry, rank in found:
            parent_depth = min(entry.run.token_start // PAGE_SIZE, len(whole_pages)) - 1
            while parent.depth < parent_depth and (child := parent.child(whole_pages[parent.depth + 1])):
                parent = child
            if parent.key == entry.run.parent_key:
                last_used = min(rank + entry.run.token_start * _RANK_SECONDS_PER_TOKEN, now)
                self._add_to_view(entry, parent, last_used)
        self.context.index.prune(parent)  # The root may be new, and still empty.

    def _fetch(self, viewed: _ViewedSnapshot, layout: RowLayout) -> Snapshot | None:
        with self.read_rate.measuring(viewed.size):
            data = self._attempt(partial(self._valkey.get, viewed.entry))
        if data is not None:
            try:
                snapshot = decode(data)
                # Another replica may have written the same pages again, with another lifetime.
                if replace(snapshot.run, max_age=viewed.run.max_age) != viewed.run or snapshot.layout != layout:
                    raise DamagedSnapshot("it holds other tokens or rows than its catalog says")
            except (DamagedSnapshot, NewerSnapshot) as error:
                self.faults.report("damaged", f"A shared snapshot is not usable, so its tokens are computed: {error}")
            else:
                return snapshot
        elif not self.outage:
            self.faults.report("missing", "A snapshot has left the shared cache, so its tokens are computed again")
        self._remove_from_view([viewed.entry.id])
        self._attempt(partial(self._trim, viewed.run.namespace.tenant, _NO_LIMIT, [viewed.entry.id]))
        return None

    def _upload(
        self,
        viewed: _ViewedSnapshot,
        snapshot: Snapshot,
        rank: float,
        superseded_ids: list[str],
        marks_when_queued: Mapping[str, str],
    ) -> None:
        """Writes a snapshot unless its pages were dropped while it waited, and then enforces the budgets."""
        entry = viewed.entry
        tenant = snapshot.run.namespace.tenant

        def upload() -> bool:
            self._valkey.add(entry, b"".join(self._encoder.encode(snapshot)), rank, self.context.clock())
            unwanted_ids = superseded_ids
            # The marks are read after the write. So a purge either finds the snapshot, or is noticed here.
            if unseen_marks(self._valkey.purge_marks(EVERYONE, tenant), marks_when_queued):
                unwanted_ids = [*superseded_ids, entry.id]
            self._trim(tenant, self.context.quotas.get(tenant, _NO_LIMIT), unwanted_ids)
            self._trim_to_capacity()
            return True

        is_uploaded = self._attempt(upload) if viewed.nodes else False
        if not is_uploaded:
            self._remove_from_view([entry.id])

    def _renew(self, tenant: str, ranks: Mapping[CatalogEntry, float]) -> None:
        """Renews snapshots in Valkey. Those that it has lost leave the view, so that they are written again."""
        lost_ids = self._valkey.touch(tenant, ranks, self.context.clock())
        if lost_ids:
            self._trim(tenant, _NO_LIMIT, list(lost_ids))

    def _trim(self, tenant: str, max_bytes: int, unwanted_ids: Sequence[str] = ()) -> None:
        """Has Valkey delete these snapshots and evict down to `max_bytes`, and brings the view and figures in line."""
        now = self.context.clock()
        result = self._valkey.trim(tenant, max_bytes, now, unwanted_ids)
        with self.context.lock:
            self._set_usage(tenant, result.bytes_left)
            self.table.evictions[tenant] += len(result.evicted_ranks)
            self._remove_from_view(result.removed_ids)
            if any(rank > now + 1 for rank in result.evicted_ranks):  # Only a pin puts a rank in the future.
                message = "A pinned prefix did not fit in its tenant's share of the shared cache"
                self.faults.report("evicted_pins", message)

    def _trim_to_capacity(self) -> None:
        """Evicts from the tenants that are furthest over their shares, while the tier is over its capacity."""
        table = self.table
        with self.context.lock:
            usage = Counter(table.bytes_by_tenant)
            shares = table.shares(set(usage))
        for tenant in sorted(usage, key=lambda tenant: shares[tenant] - usage[tenant]):
            excess = table.used_bytes - table.capacity
            if excess <= 0:
                return
            self._trim(tenant, int(max(shares[tenant], usage[tenant] - excess)))

    def _set_usage(self, tenant: str, size: int) -> None:
        self.table.charge(tenant, size - self.table.bytes_by_tenant[tenant])

    def _refresh_usage(self) -> None:
        """Copies the capacity and every tenant's bytes from the server, since other replicas change them too."""
        if not self._keeps_pages:
            return
        usage = self._valkey.usage()
        capacity = self._valkey.capacity(sum(usage.values()))
        with self.context.lock:
            self.table.capacity = capacity
            for tenant in {*usage, *self.table.bytes_by_tenant}:
                self._set_usage(tenant, usage.get(tenant, 0))

    def _run_upkeep(self) -> None:
        """Ends an outage if the server answers, takes idle snapshots out of the view, and enforces the budgets."""
        if self.outage:
            try:
                self._valkey.connect()
                self._refresh_usage()
            except OSError as error:
                self.begin_outage(str(error))
                return
            if self.faults.counts["outages"]:
                logger.info("The shared cache answers again")
            self.outage = None
        with self.context.lock:
            cutoff = self.context.clock() - _VIEW_SECONDS
            idle = [viewed for viewed in self._view.values() if viewed.last_seen < cutoff]
            self._remove_from_view([viewed.entry.id for viewed in idle if viewed.nodes[0].pinned_until < cutoff])
        self._attempt(self._enforce_budgets)

    def _enforce_budgets(self) -> None:
        self._refresh_usage()
        for tenant in list(self.table.bytes_by_tenant):
            self._trim(tenant, self.context.quotas.get(tenant, _NO_LIMIT))
        self._trim_to_capacity()


def _rank(entry: CatalogEntry, first_page: Node) -> float:
    return max(first_page.last_used, first_page.pinned_until) - entry.run.token_start * _RANK_SECONDS_PER_TOKEN
