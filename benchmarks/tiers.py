"""Measures the time to the first token for a hit from each tier, over HTTP, and the room that shared prefixes take."""

import argparse
import tempfile
import time
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from statistics import median

from benchmarks.client import Prompts, timed
from benchmarks.devices import DEVICES, kv_bytes_per_token
from tests.support.page_cache import drop_from_page_cache
from tests.support.server import Server

QUIET_SECONDS = 0.5
_SPARE_DEVICE_TOKENS = 64
_CONVERSATIONS = 20

Messages = list[dict[str, str]]


def settle(server: Server) -> float:
    """Waits until the server has stopped writing to its tiers. Returns the seconds until the last write ended."""
    start = time.perf_counter()
    last_change = start
    last_tiers = None
    while time.perf_counter() - last_change < QUIET_SECONDS:
        tiers = server.stats()["tiers"]
        if tiers != last_tiers or tiers["disk"].get("queued_bytes"):
            last_tiers = tiers
            last_change = time.perf_counter()
        time.sleep(0.02)
    return last_change - start


def forget_files(folder: str) -> None:
    """Has the operating system drop the snapshots from its page cache."""
    drop_from_page_cache(Path(folder).rglob("*.snapshot"))


def store_conversations(server: Server, prompts: Prompts, system_tokens: int) -> int:
    """Empties the cache, and sends conversations that share a system prompt. Returns their distinct tokens' number."""
    server.http.delete("/cache").raise_for_status()
    system = {"role": "system", "content": prompts.words(system_tokens)}
    prefix_hashes = set()
    for number in range(_CONVERSATIONS):
        conversation = [system, {"role": "user", "content": f"{number}{prompts.words(60)}"}]
        timed(server.http, conversation)
        tokens = prompts.tokens(conversation)
        prefix_hashes.update(hash(tuple(tokens[:length])) for length in range(1, len(tokens) + 1))
    settle(server)
    return len(prefix_hashes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", choices=DEVICES, required=True)
    parser.add_argument("--cached", type=int, default=2048)
    parser.add_argument("--new", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    prompts = Prompts(arguments.model)
    token_bytes = kv_bytes_per_token(arguments.model)
    # The device has room for one prompt, so that each evicts the one before.
    device_tokens = arguments.cached + arguments.new + _SPARE_DEVICE_TOKENS
    device_bytes = device_tokens * kv_bytes_per_token(arguments.model, arguments.device)
    # Each round has one prefix, with a branch off it for each of the four cases.
    rounds = [prompts.branches(arguments.cached, arguments.new, 4) for _ in range(arguments.rounds)]
    for_cold, for_ram, for_warm_disk, for_cold_disk = zip(*rounds, strict=True)
    first_token_seconds: dict[str, list[float]] = defaultdict(list)

    def measure(server: Server, case: str, tier: str | None, conversations: Sequence[Messages]) -> list[float]:
        """Times one case in every round. Returns how long the server went on writing after each answer."""
        write_lags = []
        for round_number, conversation in enumerate(conversations):
            hits_before = server.stats()["tiers"][tier or "device"]["hit_tokens"]
            seconds = timed(server.http, conversation, cache_salt=str(round_number)).first_token
            first_token_seconds[case].append(seconds)
            write_lags.append(settle(server))
            hits = server.stats()["tiers"][tier or "device"]["hit_tokens"] - hits_before
            print(f"  {case}: {seconds * 1000:.1f} ms, {hits} tokens from {tier or 'any tier'}")
        return write_lags

    with tempfile.TemporaryDirectory() as folder:
        flags = (arguments.model, "--device", arguments.device, "--device-cache", device_bytes, "--cache-dir", folder)
        with Server(*flags) as server:
            print(server.log)
            write_lags = measure(server, "cold", None, for_cold)
            measure(server, "RAM", "ram", for_ram)
        with Server(*flags) as server:
            measure(server, "disk, in the page cache", "disk", for_warm_disk)
        forget_files(folder)
        with Server(*flags) as server:
            measure(server, "disk, not in it", "disk", for_cold_disk)
            distinct_bytes = store_conversations(server, prompts, arguments.cached // 2) * token_bytes
            tiers = server.stats()["tiers"]

    cold_seconds = median(first_token_seconds["cold"])
    for case, measurements in first_token_seconds.items():
        seconds = median(measurements)
        print(f"{case:24} first token {seconds * 1000:8.1f} ms {cold_seconds / seconds:6.1f}x")
    print(f"A cold prompt is on disk at most {max(write_lags):.2f} s after its answer")
    for tier in ("ram", "disk"):
        ratio = tiers[tier]["bytes"] / distinct_bytes
        print(f"{_CONVERSATIONS} conversations in {tier}: {ratio:.3f} times their distinct tokens' KV")


if __name__ == "__main__":
    main()
