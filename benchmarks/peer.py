"""preheat against llama-server: the same weights, requests and memory for KV, over HTTP, one after the other."""

import argparse
import asyncio
import json
import shlex
from collections.abc import Awaitable, Callable
from itertools import product
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from benchmarks.client import Prompts
from benchmarks.workloads import Workloads
from preheat.backends.embedded.models.llama_config import LlamaConfig
from preheat.frontend.text_model import TEXT_FILES
from preheat.utils.hub import find_model, read_json
from tests.support.llama import PlainLlama
from tests.support.server import Server

SLOTS = 8


class Row(NamedTuple):
    run: Callable[[Workloads], Awaitable[float]]
    unit: str


COMPARED = {
    "conversations": Row(Workloads.conversations, "ms"),
    "overflow": Row(lambda load: load.conversations(32), "ms"),
    "streams": Row(Workloads.streams, "tokens/s"),
    "burst": Row(Workloads.burst, "ms"),
    "turn": Row(Workloads.one_conversation, "ms"),
    "decode": Row(Workloads.decode, "tokens/s"),
    "prefill": Row(Workloads.prefill, "tokens/s"),
}
OURS_ALONE = {
    "64-streams": Row(lambda load: load.streams(64), "tokens/s"),
    "64-sampled": Row(lambda load: load.streams(64, temperature=0.8, top_p=0.9), "tokens/s"),
    "stall": Row(Workloads.stall, "ms"),
    "repeat": Row(Workloads.repeat, "ms"),
    "long-turn": Row(lambda load: load.one_conversation(32768), "ms"),
}
ROWS = COMPARED | OURS_ALONE | {"one-round": Row(lambda load: load.conversations(turns=1), "ms")}
SWEEP = [
    " ".join(flags)
    for flags in product(["-sps 0.1", "-sps 0"], ["--cache-ram 0", "--cache-ram 65536"], ["-no-kvu", "-kvu"])
]
# The winners of that sweep, on an H200. With `-sps 0` a lone conversation loses its slot at every turn.
BEST_FLAGS = {
    "--cache-ram 0": ["streams", "turn", "decode", "prefill"],
    "--cache-ram 0 -sps 0 -ub 2048": ["conversations", "overflow", "burst", "prefill"],
}


def measure(port: int, names: list[str], arguments: argparse.Namespace, label: str) -> dict[str, float]:
    figures = {}
    for name in names:
        load = Workloads(port, Prompts(arguments.model, seed=name), arguments.length, arguments.rounds)
        try:
            figures[name] = asyncio.run(asyncio.wait_for(ROWS[name].run(load), arguments.patience))
        except TimeoutError:
            print(f"{label}: {name} takes over {arguments.patience} s, so the rest is left out", flush=True)
            break
        print(f"{label}: {name} {figures[name]:.1f} {ROWS[name].unit}", flush=True)
    return figures


def trials(arguments: argparse.Namespace) -> list[tuple[str, list[str]]]:
    """Each set of the peer's flags, and the rows to run with it."""
    names = [name for name in arguments.rows if name not in OURS_ALONE]
    if arguments.sweep:
        return [(" ".join(flags), names) for flags in product(arguments.flags or [""], SWEEP)]
    if arguments.flags is not None:
        return [(flags, names) for flags in arguments.flags]
    return [(flags, own) for flags, rows in BEST_FLAGS.items() if (own := [name for name in names if name in rows])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("gguf", help="the same weights")
    parser.add_argument("--device", choices=["cpu", "gpu"], required=True)
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(COMPARED))
    parser.add_argument(
        "--length", type=int, default=8192, help="of a prompt; the KV has room for 8, and 1,024 more each"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--patience", type=float, default=600, help="seconds for one row")
    parser.add_argument("--flags", nargs="*", help="sets of the peer's flags for every row; the best set counts")
    parser.add_argument("--sweep", action="store_true", help="try the peer's cache flags with each, and not preheat")
    parser.add_argument("--json", type=Path, help="a file for the figures")
    arguments = parser.parse_args()

    shape = LlamaConfig.read(read_json(find_model(arguments.model, TEXT_FILES) / "config.json")).shape
    room = SLOTS * (arguments.length + 1024)
    pool = room * shape.page_elements // 16 * (2 if arguments.device == "gpu" else 4)
    ours: dict[str, float] = {}
    if not arguments.sweep:
        budgets = ["--device-cache", pool, *(["--ram-cache", "64GiB"] if arguments.device == "gpu" else [])]
        with Server(arguments.model, "--device", arguments.device, *budgets) as server:
            print(server.log, flush=True)
            ours = measure(urlsplit(server.url).port or 0, arguments.rows, arguments, "preheat")

    theirs: dict[str, list[float]] = {}
    common = ["-np", SLOTS, "-c", room, *(["-ngl", 99, "-fa", "on"] if arguments.device == "gpu" else [])]
    for flags, names in trials(arguments):
        with PlainLlama(arguments.llama_server, arguments.gguf, *common, *shlex.split(flags)) as peer:
            for name, figure in measure(peer.port, names, arguments, f"llama-server {flags}").items():
                theirs.setdefault(name, []).append(figure)

    results = {}
    for name in (name for name in ours if name in theirs):
        unit = ROWS[name].unit
        best = (min if unit == "ms" else max)(theirs[name])
        ratio = best / ours[name] if unit == "ms" else ours[name] / best
        results[name] = {"preheat": ours[name], "peer": best, "unit": unit, "ratio": ratio}
        print(f"{name:14}{ours[name]:10.1f} against {best:10.1f} {unit:9}{ratio:6.2f}x")
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
