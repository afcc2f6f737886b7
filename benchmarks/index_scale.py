"""Start-up and look-up times with many pages on disk. The files are real, with tiny rows."""

import argparse
import gc
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np

from preheat.cache import PrefixCache, SnapshotFolder
from preheat.cache.context import CacheContext
from preheat.cache.index.tree import PACKED_PAGE_BYTES
from preheat.cache.snapshot.codec import Snapshot, SnapshotEncoder
from preheat.cache.snapshot.header import PageRun
from preheat.cache.tiers.registry import open_tiers
from preheat.config import Settings
from preheat.identity import Key, Namespace, page_key
from preheat.kv_layout import PAGE_SIZE, RowLayout
from preheat.utils.tokens import pack_tokens

_NAMESPACE = Namespace(Key(bytes(32)), "benchmark", 0)
_LAYOUT = RowLayout("none", ((1, 1),))
_LONG, _SHORT = 32768, 4096


def fill(folder: SnapshotFolder, pages: int, file_pages: int) -> list[int]:
    """One prompt of 32,768 tokens, which it returns, and then shorter ones: all siblings, the worst case."""
    random, encoder = np.random.default_rng(0), SnapshotEncoder()
    lengths = [_LONG] + [_SHORT] * -(-(pages * PAGE_SIZE - _LONG) // _SHORT)
    prompts = [random.integers(50_000, size=length) for length in lengths]
    for prompt in prompts:
        key = _NAMESPACE.key
        for start in range(0, len(prompt), file_pages * PAGE_SIZE):
            run = PageRun(_NAMESPACE, key, start, pack_tokens(prompt[start : start + file_pages * PAGE_SIZE]))
            snapshot = Snapshot(run, _LAYOUT, [np.zeros((run.length, 2), np.uint8)], {})
            folder.write(folder.new_path(_NAMESPACE.tenant), encoder.encode(snapshot))
            for at in range(0, len(run.tokens), PACKED_PAGE_BYTES):
                key = page_key(key, run.tokens[at : at + PACKED_PAGE_BYTES])
    return prompts[0].tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pages", nargs="+", type=int, default=[200_000, 2_000_000])
    parser.add_argument("--file-pages", type=int, default=32, help="pages in each snapshot")
    arguments = parser.parse_args()
    caches = []
    for pages in arguments.pages:
        with tempfile.TemporaryDirectory() as path:
            prompt = fill(SnapshotFolder(Path(path)), pages, arguments.file_pages)
            context = CacheContext()
            start = time.perf_counter()
            cache = PrefixCache(context, open_tiers(Settings(cache_dir=path, disk_cache="1t"), context, {0}))
            print(f"{cache.context.index.size:9,} pages: start-up {time.perf_counter() - start:.2f} s")
            cache.close()
            gc.freeze()
            caches.append(cache)

    times: list[list[float]] = [[] for _ in caches]
    for _ in range(200):  # in turns, since a machine's speed drifts
        for cache, own in zip(caches, times, strict=True):
            start = time.perf_counter()
            length = cache.match(_NAMESPACE, prompt).length
            own.append(time.perf_counter() - start)
    for cache, own in zip(caches, times, strict=True):
        print(f"{cache.context.index.size:9,} pages: look-up of {length:,} tokens {median(own) * 1000:.2f} ms")


if __name__ == "__main__":
    main()
