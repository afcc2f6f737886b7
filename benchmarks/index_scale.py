"""Measures the start-up, look-up and eviction times with many pages. The files are real, but their rows are tiny."""

import argparse
import gc
import tempfile
import time
from collections.abc import Sequence
from math import ceil
from pathlib import Path
from statistics import median

import numpy as np

from preheat.cache import CostModel, PagedConnector, PrefixCache, SnapshotFolder, WriteContext, WriteOptions
from preheat.cache.context import CacheContext
from preheat.cache.index.tree import split_into_pages
from preheat.cache.snapshot.codec import Snapshot, SnapshotEncoder
from preheat.cache.snapshot.header import PageRun
from preheat.cache.tiers.ram import RamTier
from preheat.cache.tiers.registry import open_tiers
from preheat.config import Settings
from preheat.identity import Key, Namespace, page_key
from preheat.kv_layout import PAGE_SIZE, RowLayout
from preheat.utils.tokens import pack_tokens

_NAMESPACE = Namespace(Key(bytes(32)), "benchmark", 0)
_LAYOUT = RowLayout("none", ((1, 1),))
_LONG_PROMPT_TOKENS = 32768
_SHORT_PROMPT_TOKENS = 4096
_LOOK_UPS = 200
_EVICTIONS = 2048


def fill_folder(folder: SnapshotFolder, num_pages: int, pages_per_file: int) -> list[int]:
    """Writes one long prompt, which it returns, and then short ones until there are so many pages.

    The prompts share no prefix, so their first pages are all siblings, which is the index's worst case.
    """
    rng = np.random.default_rng(0)
    encoder = SnapshotEncoder()
    short_prompts = ceil((num_pages * PAGE_SIZE - _LONG_PROMPT_TOKENS) / _SHORT_PROMPT_TOKENS)
    lengths = [_LONG_PROMPT_TOKENS] + [_SHORT_PROMPT_TOKENS] * short_prompts
    prompts = [rng.integers(50_000, size=length) for length in lengths]
    tokens_per_file = pages_per_file * PAGE_SIZE
    for prompt in prompts:
        parent_key = _NAMESPACE.key
        for start in range(0, len(prompt), tokens_per_file):
            run = PageRun(_NAMESPACE, parent_key, start, pack_tokens(prompt[start : start + tokens_per_file]))
            snapshot = Snapshot(run, _LAYOUT, [np.zeros((run.length, _LAYOUT.token_bytes), np.uint8)], {})
            folder.write(folder.new_path(_NAMESPACE.tenant), encoder.encode(snapshot))
            for page in split_into_pages(run.tokens):
                parent_key = page_key(parent_key, page)
    return prompts[0].tolist()


def time_start_up(cache_dir: str) -> PrefixCache:
    """Prints how long it takes to index a folder. Returns the cache, which is closed but can still match prompts."""
    context = CacheContext()
    start = time.perf_counter()
    tiers = open_tiers(Settings(cache_dir=cache_dir, disk_cache="1t"), context, {_NAMESPACE.model})
    cache = PrefixCache(context, tiers)
    print(f"{context.index.size:9,} pages: start-up {time.perf_counter() - start:.2f} s")
    cache.close()
    return cache


def time_look_ups(caches: Sequence[PrefixCache], prompt: Sequence[int]) -> None:
    """Prints each cache's median time to match the prompt. The caches take turns, since a machine's speed drifts."""
    seconds: dict[PrefixCache, list[float]] = {cache: [] for cache in caches}
    for _ in range(_LOOK_UPS):
        for cache in caches:
            start = time.perf_counter()
            cache.match(_NAMESPACE, prompt)
            seconds[cache].append(time.perf_counter() - start)
    for cache in caches:
        length = cache.match(_NAMESPACE, prompt).length
        milliseconds = median(seconds[cache]) * 1000
        print(f"{cache.context.index.size:9,} pages: look-up of {length:,} tokens {milliseconds:.2f} ms")


def time_evictions(num_pages: int) -> None:
    """Prints the CPU time of an eviction from a RAM tier in which every page is a leaf, which is its worst case."""
    context = CacheContext()
    page = np.zeros((PAGE_SIZE, _LAYOUT.token_bytes), np.uint8)
    ram = RamTier(context, num_pages * page.nbytes)
    cache = PrefixCache(context, [ram])
    connector = PagedConnector(cache, _LAYOUT, CostModel())
    write_context = WriteContext(_NAMESPACE, WriteOptions(), cache.purge_token(_NAMESPACE.tenant))
    for number in range(num_pages):
        for _ in range(2 if number % 10 == 0 else 1):  # With some reuse, the policy has a forecast to consult.
            connector.store(write_context, [number] * PAGE_SIZE, lambda _: page)
    ram.make_room(_NAMESPACE.tenant, page.nbytes)  # This computes the forecast.
    start = time.process_time()
    for evicted in range(_LAYOUT.run_pages, _EVICTIONS + 1, _LAYOUT.run_pages):  # A tier is written a run at a time.
        ram.make_room(_NAMESPACE.tenant, evicted * page.nbytes)
    print(f"{num_pages:9,} leaves: eviction {(time.process_time() - start) / _EVICTIONS * 1e6:.0f} µs")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", nargs="+", type=int, default=[200_000, 2_000_000])
    parser.add_argument("--file-pages", type=int, default=32, help="pages in each snapshot")
    parser.add_argument("--leaves", nargs="+", type=int, default=[4_000, 200_000], help="for the time of an eviction")
    arguments = parser.parse_args()
    for num_leaves in arguments.leaves:
        time_evictions(num_leaves)
    caches = []
    for num_pages in arguments.pages:
        with tempfile.TemporaryDirectory() as cache_dir:
            long_prompt = fill_folder(SnapshotFolder(Path(cache_dir)), num_pages, arguments.file_pages)
            caches.append(time_start_up(cache_dir))
            gc.freeze()  # Otherwise collecting this index's nodes would count against the next measurement.
    time_look_ups(caches, long_prompt)


if __name__ == "__main__":
    main()
