"""Measures how fast a prompt's KV moves between vLLM's region and each tier. It needs neither vLLM nor a GPU.

The module's client, the socket, the region and the tiers are real, and vLLM's scheduler is simulated.
"""

import argparse
import asyncio
import random
import time
from collections.abc import Awaitable
from statistics import median

from benchmarks.tiers import forget_files
from preheat.utils.memory import share_one_heap
from preheat.utils.units import GIB, KIB
from tests.support.chunk_rig import ChunkRig
from tests.support.simulated_vllm import STEP_SECONDS, dense_layout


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


def show(case: str, size: int, seconds: float, note: str = "") -> None:
    print(f"{case:32} {seconds * 1000:7.0f} ms {size / GIB / seconds:6.2f} GiB/s  {note}", flush=True)


def time_store(rig: ChunkRig, prompt: list[int], size: int) -> None:
    rig.run(rig.answer(prompt, rig.ticket()))
    start = time.perf_counter()
    stall = rig.run(longest_stall(rig.engine.settle()))
    note = f"the event loop was late by at most {stall * 1000:.1f} ms"
    show("store, until the slots are free", size, time.perf_counter() - start, note)
    while any(tier.details.get("queued_bytes") for tier in rig.cache.prefixes.usage().values()):
        time.sleep(STEP_SECONDS)
    show("store, until it is written", size, time.perf_counter() - start)


def time_load(rig: ChunkRig, prompt: list[int], tier: str, *, is_cold: bool) -> float:
    """Returns the seconds from a request's arrival until its chunks are in the region."""
    if is_cold:
        forget_files(str(rig.cache_dir))
    hits = rig.ask(prompt).hits
    assert hits == {tier: len(prompt) - 1}, hits
    return rig.engine.seconds_to_hit


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=32768, help="a multiple of the block size")
    parser.add_argument("--block-size", type=int, default=16, help="vLLM's, in tokens")
    parser.add_argument("--token-kib", type=int, default=128, help="128 at the 8B shape, and 32 at the 1B")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--shared-cache", metavar="URL", help="a Valkey with room for the prompt, to measure too")
    arguments = parser.parse_args()
    share_one_heap()  # as the server does
    prompt = random.choices(range(1000), k=arguments.tokens)
    size = len(prompt) * arguments.token_kib * KIB
    room = 2 * size
    cases = [
        ("load from RAM", "ram", None),
        ("load from the page cache", "disk", {"ram_cache": 0, "disk_cache": room}),
        ("load from the disk", "disk", None),
    ]
    if arguments.shared_cache:
        only_shared = {"ram_cache": 0, "disk_cache": 0, "shared_cache": arguments.shared_cache}
        cases.append(("load from Valkey", "shared", only_shared))

    layout = dense_layout(arguments.token_kib * KIB * arguments.block_size, arguments.block_size)
    tiers = {"ram_cache": room, "disk_cache": room, "shared_cache": arguments.shared_cache}
    with ChunkRig(layout, 2 * len(prompt) // arguments.block_size, len(prompt), **tiers) as rig:
        time_store(rig, prompt, size)
        for case, tier, settings_after_restart in cases:
            if settings_after_restart:
                rig.open_cache(**settings_after_restart)
            is_cold = case == "load from the disk"
            timings = [time_load(rig, prompt, tier, is_cold=is_cold) for _ in range(arguments.rounds)]
            show(case, size, median(timings), f"the first took {timings[0] * 1000:.0f} ms")


if __name__ == "__main__":
    main()
