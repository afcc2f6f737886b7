"""Replays request traces through the real cache, beside LRU and the offline optimum. A block becomes one page.

There are two kinds of tier. The embedded engine computes in the device's pool, so each prompt must fit there whole,
whatever that evicts. A lower tier is offered a prompt after it was computed, and may keep what it has instead.
`benchmarks.traces` describes the files.
"""

import argparse
import heapq
from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Literal, NamedTuple, get_args

import numpy as np

from benchmarks.traces import Trace, TracedRequest, merge, read_trace, synthetic_agents, variants
from preheat.cache import CostModel, PagedConnector, PrefixCache, WriteContext, WriteOptions
from preheat.cache.context import CacheContext
from preheat.cache.tiers.ram import RamTier
from preheat.identity import Key, Namespace
from preheat.kv_layout import PAGE_SIZE, RowLayout, pages_for
from tests.support.pages import FakePageStore

TierName = Literal["device", "ram"]
Serve = Callable[[TracedRequest, list[int]], int]
"""It serves a request whose prompt is these tokens, and returns how many of them hit."""

_NAMESPACE = Namespace(Key(bytes(32)), "trace", 0)
_LAYOUT = RowLayout("none", ((1, 0),))
_PAGE = np.zeros((PAGE_SIZE, _LAYOUT.token_bytes), np.uint8)


class HitRates(NamedTuple):
    """These are the shares of a trace's prompt tokens that hit."""

    lru: float
    preheat: float
    optimum: float

    @property
    def gap_closed(self) -> float:
        """Returns how far preheat gets from LRU to the optimum. Where those are equal, there is nothing to close."""
        return (self.preheat - self.lru) / (self.optimum - self.lru) if self.optimum > self.lru else 1.0


def compare(trace: Trace, tier: TierName, capacity: int, block_tokens: int) -> HitRates:
    """Replays a trace three times, in a tier with room for `capacity` blocks."""

    def hit_rate(hit_blocks: Iterator[int]) -> float:
        hits = (min(blocks * block_tokens, request.length) for request, blocks in zip(trace, hit_blocks, strict=True))
        return sum(hits) / sum(request.length for request in trace)

    return HitRates(
        hit_rate(_lru_hits(trace, capacity)),
        hit_rate(_preheat_hits(trace, tier, capacity, block_tokens)),
        hit_rate(_optimal_hits(trace, capacity, must_fit=tier == "device")),
    )


def _preheat_hits(trace: Trace, tier: TierName, capacity: int, block_tokens: int) -> Iterator[int]:
    """Yields the number of each request's blocks that hit in the real cache."""
    now = 0.0
    context = CacheContext(clock=lambda: now)
    serve = _embedded_engine(context, capacity) if tier == "device" else _engine_with_connector(context, capacity)
    for number, request in enumerate(trace):
        now = request.time + number * 1e-9  # Requests with the same timestamp still have an order.
        tokens = np.repeat(request.blocks[:capacity], PAGE_SIZE).tolist()
        if request.length < len(request.blocks) * block_tokens and len(request.blocks) <= capacity:
            tokens.pop()  # A partial block becomes a partial page.
        yield pages_for(serve(request, tokens))


def _embedded_engine(context: CacheContext, capacity: int) -> Serve:
    """Makes the embedded engine's calls, in its order."""
    cache = PrefixCache(context)
    pool = cache.add_pool(FakePageStore(capacity), _PAGE.nbytes, _LAYOUT)

    def serve(request: TracedRequest, tokens: list[int]) -> int:
        exchange = cache.open_exchange(_NAMESPACE, tokens)
        lease = cache.acquire(pool, _NAMESPACE, tokens)
        lease.commit(tokens, len(tokens), b"last state")
        lease.release(exchange=exchange)
        cache.note_reply(_NAMESPACE, tokens, has_tools=request.has_tools, calls_tool=request.calls_tool)
        return lease.matched

    return serve


def _engine_with_connector(context: CacheContext, capacity: int) -> Serve:
    """Makes the llama.cpp backend's calls, in its order, as if a slot were saved and emptied after each request."""
    cache = PrefixCache(context, [RamTier(context, capacity * _PAGE.nbytes)])
    connector = PagedConnector(cache, _LAYOUT, CostModel())
    write_context = partial(WriteContext, _NAMESPACE, WriteOptions(), cache.purge_token(_NAMESPACE.tenant))

    def serve(request: TracedRequest, tokens: list[int]) -> int:
        exchange = cache.open_exchange(_NAMESPACE, tokens)
        load = connector.plan(_NAMESPACE, tokens, held=None)
        cache.note_reply(_NAMESPACE, tokens, has_tools=request.has_tools, calls_tool=request.calls_tool)
        connector.store(
            write_context(exchange=exchange), tokens, lambda _: _PAGE
        )  # A partial block takes a whole page.
        return load.length if load else 0

    return serve


def _lru_hits(trace: Trace, capacity: int) -> Iterator[int]:
    """Yields the number of each request's blocks that hit under LRU, which takes a prompt's end before its start."""
    cached: OrderedDict[int, None] = OrderedDict()
    for request in trace:
        yield len(list(takewhile(cached.__contains__, request.blocks)))
        for block in reversed(request.blocks):
            cached[block] = None
            cached.move_to_end(block)
        while len(cached) > capacity:
            cached.popitem(last=False)


def _optimal_hits(trace: Trace, capacity: int, *, must_fit: bool) -> Iterator[int]:
    """Yields the same under Belady's rule, which evicts the block whose next use is furthest away.

    That may be one of the request's own blocks, unless the request `must_fit`.
    """
    next_use_by_cached_block: dict[int, int] = {}
    furthest_first: list[tuple[int, int, int]] = []  # This is a heap, in which ties go to the deeper block.

    def evict_down_to(size: int) -> None:
        while len(next_use_by_cached_block) > size:
            negated_next_use, _, block = heapq.heappop(furthest_first)
            if next_use_by_cached_block.get(block) == -negated_next_use:  # Otherwise the entry is out of date.
                del next_use_by_cached_block[block]

    for request, next_uses in zip(trace, _next_uses(trace), strict=True):
        blocks = request.blocks[:capacity]
        yield len(list(takewhile(next_use_by_cached_block.__contains__, blocks)))
        if must_fit:
            for block in blocks:
                next_use_by_cached_block.pop(block, None)
            evict_down_to(capacity - len(blocks))
        for depth, (block, next_use) in enumerate(zip(blocks, next_uses, strict=False)):
            next_use_by_cached_block[block] = next_use
            heapq.heappush(furthest_first, (-next_use, -depth, block))
        evict_down_to(capacity)


def _next_uses(trace: Trace) -> list[list[int]]:
    """Returns, for each block of each request, the number of the next request that has it, or the trace's length."""
    upcoming: dict[int, int] = {}
    last_request_first = []
    for number in reversed(range(len(trace))):
        blocks = trace[number].blocks
        last_request_first.append([upcoming.get(block, len(trace)) for block in blocks])
        upcoming |= dict.fromkeys(blocks, number)
    return last_request_first[::-1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="*", type=Path, help="with none, a trace of agents is made up")
    parser.add_argument("--blocks", nargs="+", type=int, default=[1000, 3000, 10000], help="capacities")
    parser.add_argument("--block-tokens", type=int, default=512)
    parser.add_argument("--tiers", nargs="+", choices=get_args(TierName), default=get_args(TierName))
    parser.add_argument("--mix", action="store_true", help="replay the traces together, as one tenant's")
    parser.add_argument("--variants", action="store_true", help="replay variants of each trace in its place")
    arguments = parser.parse_args()
    traces = {path.stem: read_trace(path) for path in arguments.traces}
    traces = traces or {"made-up agents": synthetic_agents(0, 200, arguments.block_tokens)}
    if arguments.mix:
        traces = {" + ".join(traces): merge(traces.values())}
    if arguments.variants:
        traces = {f"{name}: {change}": varied for name, trace in traces.items() for change, varied in variants(trace)}

    print("| trace | tier | blocks | LRU | preheat | optimum | gap closed |\n|---|---|--:|--:|--:|--:|--:|")
    for name, trace in traces.items():
        for tier in arguments.tiers:
            for capacity in arguments.blocks:
                rates = compare(trace, tier, capacity, arguments.block_tokens)
                cells = [name, tier, f"{capacity:,}", *(f"{rate:.1%}" for rate in rates), f"{rates.gap_closed:.0%}"]
                print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
