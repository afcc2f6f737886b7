"""The eviction policy values a cached page by its hit density: the hits to expect for each second that it takes room.

Recency alone cannot tell a prompt that was sent once from the tenth turn of a conversation, nor an agent that waits for
a tool from one that waits for its user. So the policy follows conversations through the index, and keeps a record of
each (`records.py`). From those it measures, on the tenant's own traffic, how the chance of reuse changes with age
(`forecast.py`). Until enough is measured, all pages have the same value, and go by recency.

    [ system prompt ][ earlier turns ][ last reply ]       The next prompt uses the first two, and adds new pages.
                                      [ new pages  ]       Those join the earlier turns, and the reply is left behind.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, zip_longest
from math import log
from operator import attrgetter

from preheat.cache.eviction.exchanges import Ending, Exchange
from preheat.cache.eviction.forecast import SHORTEST_GAP_SECONDS, Forecast
from preheat.cache.eviction.records import ReuseClass, ReuseRecord
from preheat.cache.index.tree import Node
from preheat.identity import Key
from preheat.kv_layout import PAGE_SIZE
from preheat.utils.fair_lru import FairLRU

_PACE_WEIGHT = 1 / 4
"""A conversation's latest gap has this weight in its pace."""
_GHOSTS_PER_PAGE = 16
_MAX_GHOSTS = 1 << 20


@dataclass(slots=True)
class _Run:
    """These consecutive pages of a request have one record. They had the record `previous` before it, or are new."""

    nodes: list[Node]
    previous: ReuseRecord | None
    record: ReuseRecord


class EvictionPolicy:
    """The policy learns from every request, and tells the tiers' tables what each page is worth."""

    def __init__(self) -> None:
        self._forecasts: dict[str, Forecast] = {}
        # A ghost is the last record of an evicted page. Without ghosts, only reuse that came soon enough to be a hit
        # would ever be measured.
        self._ghosts: FairLRU[Key, ReuseRecord] = FairLRU(_MAX_GHOSTS)

    def observe(self, path: Sequence[Node], now: float, exchange: Exchange | None) -> None:
        """Records that a request has used these pages. Without its `exchange`, it is taken to have arrived now."""
        tenant = path[0].namespace.tenant
        arrived = exchange.arrived if exchange else now
        for node in path:
            if not node.reuse and (ghost := self._ghosts.get(tenant, node.key)):
                node.reuse = ghost
                self._ghosts.discard(tenant, node.key)

        def run_of(nodes: list[Node]) -> _Run:
            return _Run(nodes, nodes[0].reuse, ReuseRecord(tenant, arrived, now, len(nodes)))

        whole_pages = path if path[-1].num_tokens == PAGE_SIZE else path[:-1]
        runs = [run_of(list(nodes)) for _, nodes in groupby(whole_pages, attrgetter("reuse"))]
        runs = _follow_conversation(runs, exchange)
        if whole_pages is not path:
            partial = run_of([path[-1]])
            partial.record.is_partial_page = partial.previous is None
            _record_return(partial)
            runs.append(partial)

        forecast = self._forecasts.setdefault(tenant, Forecast())
        for run in runs:
            forecast.add(run.record)
            for node in run.nodes:
                node.reuse = run.record
        forecast.refresh(now)

    def hit_density(self, node: Node, now: float) -> float:
        """Returns the hits per second to expect from keeping this page. The lowest is evicted first."""
        forecast = self._forecasts.get(node.namespace.tenant)
        if forecast is None:
            return 0.0
        if node.reuse or not (node.parent and node.is_checkpoint):
            return forecast.hit_density(node.reuse, now - node.last_used, now)
        # A checkpoint shares the fate of the page that it follows. One that requests have passed over since is older
        # than that page, and must not look closer to its next use for that.
        page = node.parent
        return min(forecast.hit_density(page.reuse, now - used.last_used, now) for used in (node, page))

    def may_displace(self, newcomer: Node, held: Node, now: float) -> bool:
        """Says whether a tier should evict a page that it holds to take a new one of the same tenant's.

        It always should for a pinned page, and for one whose reply has not ended, since others may be waiting for it.
        """
        if newcomer.pinned_until > now or not (newcomer.reuse and newcomer.reuse.ending):
            return True
        return self.hit_density(newcomer, now) >= self.hit_density(held, now)

    def remember(self, node: Node, index_size: int) -> None:
        """Keeps the record of a page that has left the index as a ghost. A larger index may have more ghosts."""
        if node.reuse:
            self._ghosts.budget = min(max(index_size * _GHOSTS_PER_PAGE, 1), _MAX_GHOSTS)
            self._ghosts.put(node.reuse.tenant, node.key, node.reuse)

    def forget(self, tenant: str | None) -> None:
        """Drops one tenant's history, or that of all."""
        if tenant is None:
            self._forecasts.clear()
        else:
            self._forecasts.pop(tenant, None)
        self._ghosts.forget(tenant)


def _follow_conversation(runs: list[_Run], exchange: Exchange | None) -> list[_Run]:
    """Fills in the records of a request's whole pages, and joins the runs that belong to one conversation.

    What is left is a run for each shared prefix, and one for the conversation. A new branch has one more.
    """
    for run, following in zip_longest(runs, runs[1:]):
        run.record.is_shared = _is_shared(run, following)
    joined: list[_Run] = []
    is_continued = False
    for run in runs:
        # This is asked before the return is recorded, which may take pages from the previous record.
        may_join = is_continued or run.previous is not None
        is_continued = _continues_previous_request(run)
        _record_return(run)
        before = joined[-1] if joined else None
        if before and before.previous and may_join and not (before.record.is_shared or run.record.is_shared):
            _join(before, run)
        else:
            joined.append(run)
    for run in joined:
        run.record.ends_request = run is joined[-1]
        run.record.exchange = None if run.record.is_shared else exchange
    return joined


def _is_shared(run: _Run, following: _Run | None) -> bool:
    """Says whether the last request to use a run, or any before it, was of another conversation than this one."""
    previous = run.previous
    if previous is None:
        return False
    if previous.is_shared:
        return True
    if following and following.previous:
        return previous.arrived > following.previous.time
    # This prompt branches off just where the last one did.
    return not previous.ends_request and len(run.nodes) == previous.num_pages


def _continues_previous_request(run: _Run) -> bool:
    """Says whether a request takes up most of the last one that used a run, with some of what that one added."""
    previous = run.previous
    if not (previous and previous.ends_request):
        return False
    unused_pages = previous.num_pages - len(run.nodes)
    return unused_pages <= len(run.nodes) and unused_pages < max(previous.new_pages, 1)


def _record_return(run: _Run) -> None:
    """Adds a request's return to the run's previous record, and carries that record's history on to the new one."""
    previous, record = run.previous, run.record
    if previous is None:
        record.new_pages = record.num_pages
        return
    is_continued = _continues_previous_request(run)
    gap = record.arrived - previous.time
    record.pace = previous.pace
    if gap < 0:
        # The two requests ran together, so the pages did not wait. They may be choices of one request, or two saves of
        # one slot, which are no reuse.
        previous.num_pages -= len(run.nodes)
        record.new_pages = max(previous.new_pages - previous.num_pages, 0)
        record.reuse_count = previous.reuse_count + (not is_continued)
        return

    record.reuse_count = previous.reuse_count + 1
    # The time that a user takes to answer says nothing of how fast an agent works.
    if previous.ending is not Ending.END_OF_TURN and not previous.left_behind_as:
        log_gap = log(max(gap, SHORTEST_GAP_SECONDS))
        record.pace = log_gap if record.pace is None else record.pace + _PACE_WEIGHT * (log_gap - record.pace)
    if not previous.returns and len(run.nodes) < previous.num_pages:
        previous.left_behind_as = ReuseClass.DROPPED if is_continued else ReuseClass.BRANCHED_FROM
    previous.returns.append((gap, len(run.nodes)))


def _join(run: _Run, following: _Run) -> None:
    """Adds the following run to a run. Where both have a history, that of the longer one goes on."""
    if following.previous and len(following.nodes) > len(run.nodes):
        run.record.reuse_count = following.record.reuse_count
        run.record.pace = following.record.pace
    run.nodes += following.nodes
    run.record.num_pages = len(run.nodes)
    run.record.new_pages += following.record.new_pages
