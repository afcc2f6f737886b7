"""First tokens from each tier, over HTTP, and the room that shared prefixes take. Medians of several rounds."""

import argparse
import os
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from benchmarks.client import Prompts, Timing, timed
from preheat.backends.embedded.models import describe_model
from preheat.backends.embedded.startup import row_layout
from preheat.frontend.text_model import TEXT_FILES
from preheat.utils.hub import find_model, read_json
from tests.support.server import Server


def settle(server: Server) -> float:
    """Wait until nothing more is written. Returns the seconds until the last write ended."""
    start = changed = time.perf_counter()
    before = None
    while time.perf_counter() - changed < 0.5:
        tiers = server.stats()["tiers"]
        if tiers != before or tiers["disk"].get("queued_bytes"):
            before, changed = tiers, time.perf_counter()
        time.sleep(0.02)
    return changed - start


def forget_files(folder: str) -> None:
    """Have the operating system drop the snapshots from its page cache."""
    for path in Path(folder).rglob("*.snapshot"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", choices=["cpu", "gpu"], required=True)
    parser.add_argument("--cached", type=int, default=2048)
    parser.add_argument("--new", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    prompts, rounds = Prompts(arguments.model), range(arguments.rounds)
    shape = describe_model(read_json(find_model(arguments.model, TEXT_FILES) / "config.json")).shape
    token_bytes = row_layout(shape).token_bytes
    # Room for one prompt, so that each pushes the last one out.
    pool = (arguments.cached + arguments.new + 64) * token_bytes * (2 if arguments.device == "cpu" else 1)
    branches = [prompts.branches(arguments.cached, arguments.new, 4) for _ in rounds]
    timings: dict[str, list[Timing]] = defaultdict(list)

    def measure(server: Server, name: str, tier: str | None, branch: int) -> list[float]:
        lags = []
        for turn in rounds:
            before = server.stats()["tiers"][tier or "device"]["hit_tokens"]
            timings[name].append(timed(server.http, branches[turn][branch], cache_salt=str(turn)))
            lags.append(settle(server))
            hits = server.stats()["tiers"][tier or "device"]["hit_tokens"] - before
            print(f"  {name}: {timings[name][-1].first_token * 1000:.1f} ms, {hits} tokens from {tier or 'any tier'}")
        return lags

    with tempfile.TemporaryDirectory() as folder:
        flags = (arguments.model, "--device", arguments.device, "--device-cache", pool, "--cache-dir", folder)
        with Server(*flags) as server:
            print(server.log)
            lags = measure(server, "cold", None, 0)
            measure(server, "RAM", "ram", 1)
        with Server(*flags) as server:
            measure(server, "disk, in the page cache", "disk", 2)
        forget_files(folder)
        with Server(*flags) as server:
            measure(server, "disk, not in it", "disk", 3)

            server.http.delete("/cache").raise_for_status()
            system = {"role": "system", "content": prompts.words(arguments.cached // 2)}
            conversations = [[system, {"role": "user", "content": f"{n}{prompts.words(60)}"}] for n in range(20)]
            for conversation in conversations:
                timed(server.http, conversation)
            settle(server)

            tiers = server.stats()["tiers"]

    cold = median(timing.first_token for timing in timings["cold"])
    for name, own in timings.items():
        seconds = median(timing.first_token for timing in own)
        print(f"{name:24} first token {seconds * 1000:8.1f} ms {cold / seconds:6.1f}x")
    print(f"A cold prompt is on disk at most {max(lags):.2f} s after its answer")
    tokens = [prompts.tokens(conversation) for conversation in conversations]
    distinct = len({hash(tuple(own[: at + 1])) for own in tokens for at in range(len(own))}) * token_bytes
    for name in ("ram", "disk"):
        print(f"20 conversations in {name}: {tiers[name]['bytes'] / distinct:.3f} times their distinct tokens' KV")


if __name__ == "__main__":
    main()
