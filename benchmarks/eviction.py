"""Replays request traces through the real index and eviction policy, beside LRU and the offline optimum.

A trace has a JSON object a line: `timestamp` (ms), `input_length`, and `hash_ids`, an id for each block of the
prompt, where equal ids mean equal prefixes. Mooncake's traces have this form. A block becomes one page.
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
from preheat.kv_layout import PAGE_SIZE, RowLayout
from tests.support.pages import Slots

_NAMESPACE = Namespace(Key(bytes(32)), "trace", 0)


@dataclass(frozen=True)
class Request:
    time: float
    length: int
    blocks: list[int]


class LeastRecentlyUsed(EvictionPolicy):
    def observe(self, path: Sequence[Node], now: float) -> None:
        """With nothing measured, the real policy is LRU, tail first."""


def read_trace(path: Path) -> list[Request]:
    ids: dict[object, int] = {}
    lines = [json.loads(line) for line in path.read_text().splitlines() if line.strip()]
    return [
        Request(line["timestamp"] / 1000, line["input_length"], [ids.setdefault(h, len(ids)) for h in line["hash_ids"]])
        for line in lines
        if line["hash_ids"]
    ]


def replay(trace: Sequence[Request], capacity: int, block: int, policy: EvictionPolicy) -> float:
    """The share of prompt tokens that hit."""
    now = hits = 0.0
    cache = PrefixCache(CacheContext(clock=lambda: now, policy=policy))
    pool = cache.add_pool(Slots(capacity), 1, RowLayout("none", ()))
    for order, request in enumerate(trace):
        now = request.time + order * 1e-9  # requests with one timestamp still have an order
        tokens = [id_ for id_ in request.blocks[:capacity] for _ in range(PAGE_SIZE)]
        if request.length < len(request.blocks) * block and len(request.blocks) <= capacity:
            tokens.pop()  # a partial block is a partial page
        lease = cache.acquire(pool, _NAMESPACE, tokens)
        hits += min(-(-lease.matched // PAGE_SIZE) * block, request.length)
        lease.commit(tokens, len(tokens), b"activation")
        lease.release()
    return hits / sum(request.length for request in trace)


def optimum(trace: Sequence[Request], capacity: int, block: int) -> float:
    """Belady's rule: drop the block whose next use is furthest away, which may be one that just came."""
    upcoming: dict[int, int] = {}
    next_uses = []
    for order in reversed(range(len(trace))):
        next_uses.append([upcoming.get(id_, len(trace)) for id_ in trace[order].blocks])
        upcoming |= dict.fromkeys(trace[order].blocks, order)
    held: dict[int, int] = {}
    furthest: list[tuple[int, int, int]] = []
    hits = 0
    for request, uses in zip(trace, reversed(next_uses), strict=True):
        found = next((at for at, id_ in enumerate(request.blocks) if id_ not in held), len(request.blocks))
        hits += min(found * block, request.length)
        for depth, (id_, use) in enumerate(zip(request.blocks, uses, strict=True)):
            held[id_] = use
            heapq.heappush(furthest, (-use, -depth, id_))
        while len(held) > capacity:
            use, _, id_ = heapq.heappop(furthest)
            if held.get(id_) == -use:
                del held[id_]
    return hits / sum(request.length for request in trace)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", nargs="+", type=Path)
    parser.add_argument("--blocks", nargs="+", type=int, default=[1000, 3000, 10000], help="capacities")
    parser.add_argument("--block-tokens", type=int, default=512)
    arguments = parser.parse_args()
    block = arguments.block_tokens
    print("| trace | blocks | LRU | preheat | over LRU | optimum |\n|---|--:|--:|--:|--:|--:|")
    for path in arguments.traces:
        trace = read_trace(path)
        for capacity in arguments.blocks:
            lru, ours = (replay(trace, capacity, block, policy) for policy in (LeastRecentlyUsed(), EvictionPolicy()))
            best = optimum(trace, capacity, block)
            ratio = f"{ours / lru:.2f}x" if lru else "-"
            print(f"| {path.stem} | {capacity:,} | {lru:.1%} | {ours:.1%} | {ratio} | {best:.1%} |", flush=True)


if __name__ == "__main__":
    main()
