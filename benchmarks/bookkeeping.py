"""Measures the CPU time that the cache takes on the embedded engine's thread, over a store that does nothing.

The pool is full, and the RAM tier has room for everything. The prompts are those of `benchmarks.workloads`.
"""

import gc
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from statistics import median

import numpy as np

from benchmarks.workloads import TURN_TOKENS
from preheat.cache import PendingLoad, PrefixCache
from preheat.cache.context import CacheContext
from preheat.cache.tiers.ram import RamTier
from preheat.identity import Key, Namespace
from preheat.kv_layout import PAGE_SIZE, RowLayout, Rows
from preheat.utils.units import GIB

_NAMESPACE = Namespace(Key(bytes(32)), "benchmark", 0)
_LAYOUT = RowLayout("none", ((1, 1),))
_POOL_PAGES = 4608
_PROMPT_TOKENS = 8192
_AGENT_TOKENS = 65536
_CHUNK_TOKENS = 2048
_ROUNDS = 30
_PHASES = ("before the first step", "commit", "release", "offload")

_rng = np.random.default_rng(0)


class _IdleStore:
    pages = _POOL_PAGES

    def copy_page(self, source: int, target: int) -> None:
        pass

    def read_pages(self, pages: Sequence[int], widths: Sequence[int]) -> Callable[[], list[Rows]]:
        return lambda: [np.empty((width, _LAYOUT.token_bytes), np.uint8) for width in widths]

    def write_pages(self, pages: Sequence[int], rows: Sequence[Rows]) -> None:
        pass


class TimedCache:
    """This makes the embedded engine's calls to a cache, in its order, and times each phase of a request."""

    def __init__(self) -> None:
        context = CacheContext()
        self._cache = PrefixCache(context, [RamTier(context, GIB)])
        self._pool = self._cache.add_pool(_IdleStore(), PAGE_SIZE * _LAYOUT.token_bytes, _LAYOUT)
        self.seconds: defaultdict[str, list[float]] = defaultdict(list)
        while self._pool.free:
            self.serve(_new_tokens(_PROMPT_TOKENS))

    def serve(self, tokens: Sequence[int]) -> None:
        with self._timing("before the first step"):
            exchange = self._cache.open_exchange(_NAMESPACE, tokens)
            hold = self._cache.acquire(self._pool, _NAMESPACE, tokens)
            if isinstance(hold, PendingLoad):
                while not hold.has_ended:
                    hold.advance()
                hold.release(used=False)
                hold = self._cache.acquire(self._pool, _NAMESPACE, tokens, load=False)
        with self._timing("commit"):
            for end in range(hold.cached + _CHUNK_TOKENS, len(tokens), _CHUNK_TOKENS):
                hold.commit(tokens, end)
            hold.commit(tokens, len(tokens), b"last state")
        with self._timing("release"):
            hold.release(exchange=exchange)
        with self._timing("offload"):
            while self._pool.offload.advance(wait=True):
                pass

    @contextmanager
    def _timing(self, phase: str) -> Iterator[None]:
        start = time.thread_time()
        yield
        self.seconds[phase].append(time.thread_time() - start)


def _new_tokens(count: int) -> "array[int]":
    return array("I", _rng.integers(50_000, size=count).tolist())


def take_turns(count: int, length: int) -> TimedCache:
    """Caches so many conversations that share half a prompt, and then times their turns."""
    cache = TimedCache()
    shared = _new_tokens(length // 2)
    conversations = [shared + _new_tokens(length // 2) for _ in range(count)]
    for tokens in conversations:
        cache.serve(tokens)
    cache.seconds.clear()
    for _ in range(max(_ROUNDS // count, 3)):
        for tokens in conversations:
            tokens += _new_tokens(TURN_TOKENS)
            cache.serve(tokens)
    return cache


def send_cold_prompts() -> TimedCache:
    cache = TimedCache()
    cache.seconds.clear()
    for _ in range(_ROUNDS):
        cache.serve(_new_tokens(_PROMPT_TOKENS))
    return cache


def main() -> None:
    gc.freeze()  # The server does so too, once it has started.
    caches = {
        "a turn of one conversation": take_turns(1, _PROMPT_TOKENS),
        f"the same at {_AGENT_TOKENS:,} tokens": take_turns(1, _AGENT_TOKENS),
        "32 conversations, which overflow the pool": take_turns(32, _PROMPT_TOKENS),
        "a cold prompt": send_cold_prompts(),
    }
    print(f"| median ms | {' | '.join(_PHASES)} |\n|---|{'--:|' * len(_PHASES)}")
    for name, cache in caches.items():
        cells = [f"{median(cache.seconds[phase]) * 1000:.2f}" for phase in _PHASES]
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
