"""Measures a hit from the shared tier, and the Valkey node's CPU time for each look-up and for each byte."""

import argparse
import shutil
import time
from statistics import median

import psutil

from benchmarks.client import Prompts, timed
from benchmarks.devices import DEVICES
from preheat.utils.units import MIB
from tests.support.server import Server, wait_until
from tests.support.stores import Valkey

_SLOWLOG_ENTRIES = 10_000
_OFFLOAD_SECONDS = 2
"""After this long, a replica has queued all of a prompt's pages for the shared tier."""


def look_up_milliseconds(store: Valkey) -> list[float]:
    """Returns how long each look-up took inside the server, from its slow log, which here has every command."""
    store.client.set_response_callback("SLOWLOG GET", lambda raw_entries, **_: raw_entries)
    entries = store.client.slowlog_get(_SLOWLOG_ENTRIES)
    return [microseconds / 1000 for _id, _time, microseconds, command, *_ in entries if b"find" in command]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", choices=DEVICES, required=True)
    parser.add_argument("--valkey", default=shutil.which("valkey-server") or "redis-server")
    parser.add_argument("--cached", type=int, default=2048)
    parser.add_argument("--new", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    prompts = Prompts(arguments.model)
    cold_timings = []
    shared_timings = []
    look_up_times = []
    with Valkey(arguments.valkey, "--slowlog-log-slower-than", 0, "--slowlog-max-len", _SLOWLOG_ENTRIES) as store:
        flags = [arguments.model, "--device", arguments.device, "--shared-cache", store.url]
        with Server(*flags) as writer, Server(*flags) as reader:
            for round_number in range(arguments.rounds):
                prompt, branch = prompts.branches(arguments.cached, arguments.new, 2)
                cold_timings.append(timed(writer.http, prompt, cache_salt=str(round_number)))
                time.sleep(_OFFLOAD_SECONDS)
                wait_until(lambda: not writer.stats()["tiers"]["shared"]["queued_bytes"])
                store.client.slowlog_reset()
                shared_timings.append(timed(reader.http, branch, cache_salt=str(round_number)))
                look_up_times += look_up_milliseconds(store)
            stored_mib = writer.stats()["tiers"]["shared"]["bytes"] / MIB
        cpu_times = psutil.Process(store.process.pid).cpu_times()
        cpu_seconds = cpu_times.user + cpu_times.system

    for case, timings in (("cold", cold_timings), ("shared", shared_timings)):
        milliseconds = median(timing.first_token for timing in timings) * 1000
        print(f"{case:8}{milliseconds:8.1f} ms, {median(timing.cached_tokens for timing in timings)} tokens cached")
    print(f"a look-up takes {median(look_up_times):.2f} ms of the node's time")
    rate = 2 * stored_mib / cpu_seconds  # Each byte is written once and read once.
    print(f"writing and reading {stored_mib:.0f} MiB took {cpu_seconds:.2f} s of it: {rate:.0f} MiB/s")


if __name__ == "__main__":
    main()
