"""Measures how fast a prompt's KV moves between vLLM's region and each tier. It needs neither vLLM nor a GPU.

The module's client, the socket, the region and the tiers are real, and vLLM's scheduler is simulated.
"""

import argparse
import asyncio
import random
import tempfile
import time
from collections.abc import Awaitable
from pathlib import Path
from statistics import median

from benchmarks.tiers import forget_files
from preheat.backends.vllm.chunks import ChunkServer
from preheat.cache import WriteOptions, open_cache
from preheat.config import Settings
from preheat.identity import CacheScope, derive_namespace
from preheat.utils.memory import share_one_heap
from preheat.utils.units import GIB, KIB
from tests.support.simulated_vllm import STEP_SECONDS, SimulatedVllm, dense_layout

_CHUNK_TOKENS = 16
_PREFILL_SECONDS = 600
"""Prefill is made to look this slow, so that every tier is worth reading."""


class _NoListener:
    """Nothing is purged here."""


async def longest_stall(work: Awaitable[object]) -> float:
    """Returns the most seconds by which the event loop was late while the work ran."""
    task = asyncio.ensure_future(work)
    longest = 0.0
    while not task.done():
        start = time.perf_counter()
        await asyncio.sleep(STEP_SECONDS)
        longest = max(longest, time.perf_counter() - start - STEP_SECONDS)
    task.result()
    return longest


async def measure(arguments: argparse.Namespace, folder: Path) -> None:
    size = arguments.tokens * arguments.token_kib * KIB
    layout = dense_layout(arguments.token_kib * KIB * _CHUNK_TOKENS)
    prompt = random.choices(range(1000), k=arguments.tokens)
    server = ChunkServer(folder)
    engine = SimulatedVllm(server.socket_path, layout, 2 * arguments.tokens // _CHUNK_TOKENS, context=len(prompt))
    identity = (await server.greeted(bytes(32))).identity
    namespace = derive_namespace(identity, CacheScope("benchmark"))

    def show(case: str, seconds: float, note: str = "") -> None:
        print(f"{case:32} {seconds * 1000:7.0f} ms {size / GIB / seconds:6.2f} GiB/s  {note}", flush=True)

    async def answer() -> dict[str, int]:
        """Sends the prompt to an engine whose region is empty, and returns its hits by tier."""
        engine.forget()
        ticket = server.open_ticket(namespace, WriteOptions())
        await engine.answer(prompt, ticket, prefill_seconds=_PREFILL_SECONDS)
        report = await ticket.report()
        assert report
        return dict(report.hits)

    async def time_loads(case: str, tier: str, *, is_cold: bool = False) -> None:
        timings = []
        for _ in range(arguments.rounds):
            if is_cold:
                forget_files(str(folder))
            hits = await answer()
            assert hits == {tier: len(prompt) - 1}, hits
            timings.append(engine.seconds_to_hit)
            await engine.settle()
        show(case, median(timings), f"the first in {timings[0] * 1000:.0f} ms")

    def reopen(**settings: object):
        cache = open_cache(
            Settings(cache_dir=folder / "cache", **settings), [identity], _NoListener(), has_upstreams=False
        )
        server.attach(cache)
        return cache

    cache = reopen(ram_cache=2 * size, disk_cache=2 * size, shared_cache=arguments.shared_cache)
    await answer()
    start = time.perf_counter()
    stall = await longest_stall(engine.settle())
    show(
        "store, until the slots are free", time.perf_counter() - start, f"the event loop late by {stall * 1000:.1f} ms"
    )
    while any(tier.details.get("queued_bytes") for tier in cache.prefixes.usage().values()):
        await asyncio.sleep(STEP_SECONDS)
    show("store, until it is written", time.perf_counter() - start)
    await time_loads("load from RAM", "ram")
    await cache.close()

    cache = reopen(ram_cache=0, disk_cache=2 * size)
    await time_loads("load from the page cache", "disk")
    await time_loads("load from the disk", "disk", is_cold=True)
    await cache.close()
    if arguments.shared_cache:
        cache = reopen(ram_cache=0, disk_cache=0, shared_cache=arguments.shared_cache)
        await time_loads("load from Valkey", "shared")
        await cache.close()
    await server.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768, help="a multiple of 16")
    parser.add_argument("--token-kib", type=int, default=128, help="128 at the 8B shape, and 32 at the 1B")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shared-cache", metavar="URL", help="a Valkey with room for the prompt, to measure too")
    arguments = parser.parse_args()
    share_one_heap()  # as the server does
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(arguments, Path(folder)))


if __name__ == "__main__":
    main()
