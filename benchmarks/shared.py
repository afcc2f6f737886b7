"""A hit from the shared tier, and what it costs the Valkey node: its CPU time for each look-up and for each byte."""

import argparse
import shutil
import time
from statistics import median
from typing import Any

import psutil

from benchmarks.client import Prompts, timed
from tests.support.server import Server, wait_until
from tests.support.stores import Valkey


def slowlog(store: Valkey) -> list[Any]:
    """As the server gives it: an id, a time, microseconds and the arguments of each command."""
    store.client.set_response_callback("SLOWLOG GET", lambda raw, **_: raw)
    return store.client.slowlog_get(10_000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", choices=["cpu", "gpu"], required=True)
    parser.add_argument("--valkey", default=shutil.which("valkey-server") or "redis-server")
    parser.add_argument("--cached", type=int, default=2048)
    parser.add_argument("--new", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    prompts, cold, warm, look_ups = Prompts(arguments.model), [], [], []
    with Valkey(arguments.valkey, "--slowlog-log-slower-than", 0, "--slowlog-max-len", 10_000) as store:
        flags = [arguments.model, "--device", arguments.device, "--shared-cache", store.url]
        with Server(*flags) as a, Server(*flags) as b:
            for turn in range(arguments.rounds):
                first, second = prompts.branches(arguments.cached, arguments.new, 2)
                cold.append(timed(a.http, first, cache_salt=str(turn)))
                time.sleep(2)
                wait_until(lambda: not a.stats()["tiers"]["shared"]["queued_bytes"])
                store.client.slowlog_reset()
                warm.append(timed(b.http, second, cache_salt=str(turn)))
                look_ups += [own[2] / 1000 for own in slowlog(store) if b"find" in own[3]]
            held = a.stats()["tiers"]["shared"]["bytes"]
        busy = sum(psutil.Process(store.process.pid).cpu_times()[:2])

    for name, timings in (("cold", cold), ("shared", warm)):
        cached = median(own.cached_tokens for own in timings)
        print(f"{name:8}{median(own.first_token for own in timings) * 1000:8.1f} ms, {cached} tokens cached")
    print(f"a look-up takes {median(look_ups):.2f} ms of the node's time")
    print(f"writing and reading {held / 2**20:.0f} MiB took {busy:.2f} s of it: {2 * held / 2**20 / busy:.0f} MiB/s")


if __name__ == "__main__":
    main()
