"""Compares preheat with llama-server, the peer, on the same weights, requests and memory for KV.

The servers run one after the other, and are measured over HTTP. Each row of the result is one workload.
"""

import argparse
import asyncio
import json
import shlex
from collections.abc import Awaitable, Callable
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from benchmarks.client import Prompts
from benchmarks.workloads import Workloads
from preheat.backends.embedded.models import describe_model
from preheat.frontend.text_model import TEXT_FILES
from preheat.utils.hub import find_model, read_json
from tests.support.llama import PlainLlama
from tests.support.server import Server

SLOTS = 8
SPARE_TOKENS = 1024  # the room in each slot beyond a prompt, for replies and later turns
PAGE_TOKENS = 16
KV_ELEMENT_BYTES = {"gpu": 2, "cpu": 4}


class Row(NamedTuple):
    """A workload, and the unit of its figure: "ms", where less is better, or "tokens/s", where more is."""

    run: Callable[[Workloads], Awaitable[float]]
    unit: str


COMPARED = {
    "conversations": Row(Workloads.conversations, "ms"),
    "overflow": Row(lambda workloads: workloads.conversations(32), "ms"),
    "streams": Row(Workloads.streams, "tokens/s"),
    "burst": Row(Workloads.burst, "ms"),
    "turn": Row(Workloads.one_conversation, "ms"),
    "decode": Row(Workloads.decode, "tokens/s"),
    "prefill": Row(Workloads.prefill, "tokens/s"),
}
PREHEAT_ONLY = {
    "64-streams": Row(lambda workloads: workloads.streams(64), "tokens/s"),
    "64-sampled": Row(lambda workloads: workloads.streams(64, temperature=0.8, top_p=0.9), "tokens/s"),
    "stall": Row(Workloads.stall, "ms"),
    "repeat": Row(Workloads.repeat, "ms"),
    "long-turn": Row(lambda workloads: workloads.one_conversation(32768), "ms"),
}
ROWS = COMPARED | PREHEAT_ONLY | {"one-round": Row(lambda workloads: workloads.conversations(turns=1), "ms")}

# --sweep tries every combination of the peer's flags for slot selection, its RAM cache and a unified KV cache.
SWEEP = [
    " ".join(flags)
    for flags in product(["-sps 0.1", "-sps 0"], ["--cache-ram 0", "--cache-ram 65536"], ["-no-kvu", "-kvu"])
]
# These flags won that sweep on an H200, for these rows. With `-sps 0` a lone conversation loses its slot every turn.
BEST_FLAGS = {
    "--cache-ram 0": ["streams", "turn", "decode", "prefill"],
    "--cache-ram 0 -sps 0 -ub 2048": ["conversations", "overflow", "burst", "prefill"],
}


def measure(port: int, names: list[str], arguments: argparse.Namespace, label: str) -> dict[str, float]:
    """Runs the named rows against the server on this port, and prints and returns their figures.

    A row's name is its random seed, so every server gets the same prompts, whichever rows ran before.
    """
    figures = {}
    for name in names:
        workloads = Workloads(port, Prompts(arguments.model, seed=name), arguments.length, arguments.rounds)
        try:
            figures[name] = asyncio.run(asyncio.wait_for(ROWS[name].run(workloads), arguments.patience))
        except TimeoutError:
            print(f"{label}: {name} takes over {arguments.patience} s, so the rest is left out", flush=True)
            break
        print(f"{label}: {name} {figures[name]:.1f} {ROWS[name].unit}", flush=True)
    return figures


def measure_preheat(arguments: argparse.Namespace, kv_tokens: int) -> dict[str, float]:
    """Returns preheat's figure for each row, with a device cache that holds `kv_tokens` tokens."""
    spec = describe_model(read_json(find_model(arguments.model, TEXT_FILES) / "config.json")).cache_spec
    pool_bytes = kv_tokens * spec.page_bytes(KV_ELEMENT_BYTES[arguments.device]) // PAGE_TOKENS
    flags = ["--device", arguments.device, "--device-cache", pool_bytes]
    if arguments.device == "gpu":
        flags += ["--ram-cache", "64GiB"]
    with Server(arguments.model, *flags) as server:
        print(server.log, flush=True)
        return measure(urlsplit(server.url).port or 0, arguments.rows, arguments, "preheat")


def measure_peer(arguments: argparse.Namespace, kv_tokens: int) -> dict[str, list[float]]:
    """Returns llama-server's figures for each row: one for each set of flags that the row ran with."""
    common_flags = ["-np", SLOTS, "-c", kv_tokens]
    if arguments.device == "gpu":
        common_flags += ["-ngl", 99, "-fa", "on"]
    figures: dict[str, list[float]] = {}
    for flags, names in peer_trials(arguments):
        with PlainLlama(arguments.llama_server, arguments.gguf, *common_flags, *shlex.split(flags)) as peer:
            for name, figure in measure(peer.port, names, arguments, f"llama-server {flags}").items():
                figures.setdefault(name, []).append(figure)
    return figures


def peer_trials(arguments: argparse.Namespace) -> list[tuple[str, list[str]]]:
    """Returns each set of flags with which to start the peer, and the rows to run with that set."""
    names = [name for name in arguments.rows if name not in PREHEAT_ONLY]
    if arguments.sweep:
        return [(" ".join(flags), names) for flags in product(arguments.flags or [""], SWEEP)]
    if arguments.flags is not None:
        return [(flags, names) for flags in arguments.flags]
    trials = []
    for flags, best_for in BEST_FLAGS.items():
        chosen = [name for name in names if name in best_for]
        if chosen:
            trials.append((flags, chosen))
    return trials


def compare(preheat_figure: float, peer_figures: list[float], unit: str) -> dict[str, Any]:
    """Compares preheat's figure with the peer's best. A ratio over 1 means that preheat is faster."""
    if unit == "ms":
        best = min(peer_figures)
        ratio = best / preheat_figure
    else:
        best = max(peer_figures)
        ratio = preheat_figure / best
    return {"preheat": preheat_figure, "peer": best, "unit": unit, "ratio": ratio}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("gguf", help="the same weights")
    parser.add_argument("--device", choices=["cpu", "gpu"], required=True)
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(COMPARED))
    parser.add_argument(
        "--length", type=int, default=8192, help="tokens in a prompt; the KV has room for 8, and 1,024 more each"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--patience", type=float, default=600, help="the most seconds that one row may take")
    parser.add_argument("--flags", nargs="*", help="sets of the peer's flags for every row; the best set counts")
    parser.add_argument("--sweep", action="store_true", help="try the peer's cache flags with each set; skip preheat")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    arguments = parser.parse_args()

    kv_tokens = SLOTS * (arguments.length + SPARE_TOKENS)
    preheat_figures = {} if arguments.sweep else measure_preheat(arguments, kv_tokens)
    peer_figures = measure_peer(arguments, kv_tokens)

    results = {}
    for name, figure in preheat_figures.items():
        if name in peer_figures:
            result = compare(figure, peer_figures[name], ROWS[name].unit)
            results[name] = result
            print(f"{name:14}{figure:10.1f} against {result['peer']:10.1f} {result['unit']:9}{result['ratio']:6.2f}x")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
