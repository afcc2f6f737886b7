"""Replays request traces through the real index and eviction policy, beside LRU and the offline optimum.

Each line of a trace is a JSON object with `timestamp` (ms), `input_length`, and `hash_ids`. That has an id for each
block of the prompt, where equal ids mean equal prefixes. Mooncake's traces have this form. A block becomes one page.
"""

import argparse
import heapq
import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from preheat.cache import PrefixCache
from preheat.cache.context import CacheContext
from preheat.cache.eviction.policy import EvictionPolicy
from preheat.cache.index.tree import Node
from preheat.identity import Key, Namespace
from preheat.kv_layout import PAGE_SIZE, RowLayout, pages_for
from tests.support.pages import FakePageStore

_NAMESPACE = Namespace(Key(bytes(32)), "trace", 0)


@dataclass(frozen=True)
class TracedRequest:
    """A request arrives at `time`, in seconds, with a prompt of `length` tokens in these blocks."""

    time: float
    length: int
    blocks: list[int]


class LeastRecentlyUsed(EvictionPolicy):
    """With nothing measured, the real policy evicts the least recently used leaf. So this one measures nothing."""

    def observe(self, path: Sequence[Node], now: float) -> None:
        pass


def read_trace(path: Path) -> list[TracedRequest]:
    """Reads a trace, and numbers its blocks from 0 so that the numbers can serve as tokens."""
    block_numbers: dict[object, int] = {}
    trace = []
    for line in filter(str.strip, path.read_text().splitlines()):
        fields = json.loads(line)
        blocks = [block_numbers.setdefault(hash_id, len(block_numbers)) for hash_id in fields["hash_ids"]]
        if blocks:
            trace.append(TracedRequest(fields["timestamp"] / 1000, fields["input_length"], blocks))
    return trace


def replay(trace: Sequence[TracedRequest], capacity: int, block_tokens: int, policy: EvictionPolicy) -> float:
    """Returns the share of prompt tokens that hit, in a cache with room for `capacity` blocks."""
    now = 0.0
    cache = PrefixCache(CacheContext(clock=lambda: now, policy=policy))
    pool = cache.add_pool(FakePageStore(capacity), page_bytes=1, layout=RowLayout("none", ()))
    hit_tokens = 0
    for number, request in enumerate(trace):
        now = request.time + number * 1e-9  # Requests with the same timestamp still have an order.
        tokens = [block for block in request.blocks[:capacity] for _ in range(PAGE_SIZE)]
        if request.length < len(request.blocks) * block_tokens and len(request.blocks) <= capacity:
            tokens.pop()  # A partial block becomes a partial page.
        lease = cache.acquire(pool, _NAMESPACE, tokens)
        hit_tokens += min(pages_for(lease.matched) * block_tokens, request.length)
        lease.commit(tokens, len(tokens), b"last state")
        lease.release()
    return hit_tokens / sum(request.length for request in trace)


def optimal_hit_rate(trace: Sequence[TracedRequest], capacity: int, block_tokens: int) -> float:
    """Returns the hit rate of Belady's rule: evict the block whose next use is furthest away, even one that is new."""
    next_use_by_cached_block: dict[int, int] = {}
    furthest_first: list[tuple[int, int, int]] = []  # This is a heap, in which ties go to the deeper block.
    hit_tokens = 0
    for request, next_uses in zip(trace, _next_uses(trace), strict=True):
        misses = (depth for depth, block in enumerate(request.blocks) if block not in next_use_by_cached_block)
        hit_blocks = next(misses, len(request.blocks))
        hit_tokens += min(hit_blocks * block_tokens, request.length)
        for depth, (block, next_use) in enumerate(zip(request.blocks, next_uses, strict=True)):
            next_use_by_cached_block[block] = next_use
            heapq.heappush(furthest_first, (-next_use, -depth, block))
        while len(next_use_by_cached_block) > capacity:
            negated_next_use, _, block = heapq.heappop(furthest_first)
            if next_use_by_cached_block.get(block) == -negated_next_use:  # Otherwise the entry is out of date.
                del next_use_by_cached_block[block]
    return hit_tokens / sum(request.length for request in trace)


def _next_uses(trace: Sequence[TracedRequest]) -> list[list[int]]:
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
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--blocks", nargs="+", type=int, default=[1000, 3000, 10000], help="capacities")
    parser.add_argument("--block-tokens", type=int, default=512)
    arguments = parser.parse_args()
    print("| trace | blocks | LRU | preheat | over LRU | optimum |\n|---|--:|--:|--:|--:|--:|")
    for path in arguments.traces:
        trace = read_trace(path)
        for capacity in arguments.blocks:
            lru = replay(trace, capacity, arguments.block_tokens, LeastRecentlyUsed())
            preheat = replay(trace, capacity, arguments.block_tokens, EvictionPolicy())
            optimum = optimal_hit_rate(trace, capacity, arguments.block_tokens)
            ratio = f"{preheat / lru:.2f}x" if lru else "-"
            print(f"| {path.stem} | {capacity:,} | {lru:.1%} | {preheat:.1%} | {ratio} | {optimum:.1%} |", flush=True)


if __name__ == "__main__":
    main()
