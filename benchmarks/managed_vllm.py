"""Compares vLLM behind preheat with the same vLLM alone: a warm turn, a cold prompt, and a hit from each local tier.

Each model's vLLM is started three times: alone, behind preheat, and again after preheat's restart. All the models
start at once, so a run waits for only two starts.
"""

import argparse
import shlex
import signal
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import httpx
import uvloop

from benchmarks.client import Messages, Prompts
from benchmarks.contenders import Contender, Setup, vllm_servers
from benchmarks.devices import kv_bytes_per_token
from benchmarks.launch import Launch, StartError
from benchmarks.peer import exit_on_signal
from benchmarks.results import PREHEAT, Comparison
from benchmarks.rows import ROWS
from benchmarks.streaming import Stream, send
from benchmarks.tiers import settle
from benchmarks.workloads import LONG_PROMPT_FACTOR, Workloads
from preheat.utils.units import GIB

_QUESTION_TOKENS = 16
_SPARE_PROMPTS = 2  # The tiers have room for so many prompts besides those of each round: the conversation, and more.
_STOP_SECONDS = 90  # preheat finishes its writes first.


class Statistics:
    """This reads /cache/stats of a preheat that has been launched."""

    def __init__(self, launch: Launch) -> None:
        self._url = f"http://127.0.0.1:{launch.port}/cache/stats"

    def stats(self) -> Any:
        return httpx.get(self._url, trust_env=False).raise_for_status().json()

    def hit_tokens(self) -> Counter[str]:
        return Counter({name: tier["hit_tokens"] for name, tier in self.stats()["tiers"].items()})


class ModelRun:
    """This holds one model's two servers, its prompts, and the times in which vLLM alone computed them."""

    def __init__(self, model: str, arguments: argparse.Namespace, folder: Path) -> None:
        self.setup = Setup(model, arguments.length)
        self._arguments = arguments
        self._prompts = Prompts(model, "hits")
        # At the default sizes, each prompt has left vLLM's own caches before it comes again.
        lengths = [LONG_PROMPT_FACTOR * arguments.length, arguments.length, arguments.length // 4] * arguments.rounds
        self._conversations: list[tuple[int, Messages]] = [
            (length, *self._prompts.branches(length - _QUESTION_TOKENS, _QUESTION_TOKENS, 1)) for length in lengths
        ]
        self._computing_seconds: dict[int, list[float]] = {}
        [self.bare] = vllm_servers(self.setup, arguments.vllm, {arguments.vllm_args: ROWS}, 0)
        stored_tokens = sum(lengths) + (arguments.rounds + _SPARE_PROMPTS) * arguments.length
        self.managed = self._behind_preheat(stored_tokens, folder / self.setup.name)

    def measure_rows(self, bare: Launch, managed: Launch) -> None:
        for name in ("turn", "prefill"):
            ours, theirs = (self._row(name, launch) for launch in (managed, bare))
            ratio = Comparison(self.setup.name, "", "", name, ours, theirs).ratio
            self._print(ROWS[name].title, f"{ours:9.1f} against {theirs:9.1f} {ROWS[name].unit:8} {ratio:5.2f}x")
        self._computing_seconds = self._first_tokens(bare)[0]

    def measure_prompts(self, case: str, managed: Launch) -> None:
        """Sends every prompt through preheat, and sets its first token beside that of vLLM alone, which computed it."""
        seconds, hits = self._first_tokens(managed, Statistics(managed))
        for length, timings in seconds.items():
            ours, theirs = median(timings), median(self._computing_seconds[length])
            figures = f"{ours * 1000:9.1f} against {theirs * 1000:9.1f} {'ms':8} {theirs / ours:5.2f}x"
            shares = {tier: f"{count / length / len(timings):.0%}" for tier, count in hits[length].items()}
            self._print(f"{length} tokens, {case}", f"{figures}  the first {theirs / timings[0]:.2f}x, hits {shares}")

    def _behind_preheat(self, stored_tokens: int, cache_dir: Path) -> Contender:
        """Returns preheat with the flags of vLLM alone, and with a region as large as the GPU's room for KV."""
        token_bytes = kv_bytes_per_token(self.setup.model)
        flags = list(map(str, self.bare.command[3:]))
        del flags[flags.index("--host") : flags.index("--host") + 2]
        flags += ["--kv-offloading-size", str(self.setup.kv_tokens * token_bytes / GIB)]
        command = [sys.executable, "-m", "preheat", "serve", f"vllm:{self.setup.model}", "--cache-dir", cache_dir]
        command += ["--ram-cache", stored_tokens * token_bytes, "--disk-cache", stored_tokens * token_bytes]
        command += ["--vllm", self._arguments.vllm, "--vllm-args", shlex.join(flags)]
        compiled = {"VLLM_CACHE_ROOT": f"{self.bare.environment['VLLM_CACHE_ROOT']}-{PREHEAT}"}
        changes = {"program": PREHEAT, "variant": PREHEAT, "command": command, "stop_seconds": _STOP_SECONDS}
        return replace(self.bare, environment={**self.bare.environment, **compiled}, **changes)

    def _row(self, name: str, launch: Launch) -> float:
        self._prompts.reseed(name)
        workloads = Workloads(launch.port, self._prompts, self._arguments.length, self._arguments.rounds)
        return uvloop.run(ROWS[name].run(workloads))

    def _first_tokens(
        self, launch: Launch, statistics: Statistics | None = None
    ) -> tuple[dict[int, list[float]], dict[int, Counter[str]]]:
        """Returns, by the prompts' length, the seconds to each first token and the tokens that hit in each tier."""
        seconds: dict[int, list[float]] = {}
        hits: dict[int, Counter[str]] = {}
        for length, messages in self._conversations:
            hits_before = statistics.hit_tokens() if statistics else Counter()
            stream = Stream()
            body = {"messages": messages, "max_tokens": 1, "temperature": 0}
            uvloop.run(send(launch.port, "/v1/chat/completions", body, stream))
            seconds.setdefault(length, []).append(stream.first_token)
            if statistics:
                settle(statistics)
                hits[length] = hits.get(length, Counter()) + (statistics.hit_tokens() - hits_before)
        return seconds, hits

    def _print(self, title: str, figures: str) -> None:
        print(f"{self.setup.name}: {title:34}{figures}")


def start(stack: ExitStack, contenders: list[Contender], arguments: argparse.Namespace) -> list[Launch]:
    """Starts these servers together, and returns once all are ready."""
    launches = [stack.enter_context(Launch(contender, arguments.logs)) for contender in contenders]
    for launch in launches:
        stack.callback(launch.terminate)  # so that all stop at the same time
    for launch in launches:
        try:
            seconds = launch.wait_until_ready(arguments.start_patience)
        except StartError as error:
            sys.exit(f"{launch.command}\nFAILED to start: {error}. Its log ends:\n{launch.log_end}")
        print(f"{launch.contender.label}: ready within {seconds:.0f} s")
    return launches


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--vllm", metavar="PATH", required=True)
    parser.add_argument("--vllm-args", metavar="FLAGS", default="", help="more flags, for both servers")
    parser.add_argument("--length", type=int, default=8192, help="tokens in a prompt; a long one has 4 times as many")
    parser.add_argument("--rounds", type=int, default=3, help="with fewer, vLLM's own caches hit in the place of RAM")
    parser.add_argument("--start-patience", type=float, default=600, help="the most seconds that a start may take")
    parser.add_argument("--logs", type=Path, help="a folder in which to keep the servers' logs")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, exit_on_signal)
    if arguments.logs:
        arguments.logs.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        runs = [ModelRun(model, arguments, Path(folder)) for model in arguments.models]
        with ExitStack() as stack:
            launches = start(stack, [server for run in runs for server in (run.bare, run.managed)], arguments)
            for run, bare, managed in zip(runs, launches[::2], launches[1::2], strict=True):
                run.measure_rows(bare, managed)
                run.measure_prompts("cold", managed)
                run.measure_prompts("from RAM", managed)
        with ExitStack() as stack:
            launches = start(stack, [replace(run.managed, variant="restarted") for run in runs], arguments)
            for run, managed in zip(runs, launches, strict=True):
                run.measure_prompts("after a restart", managed)


if __name__ == "__main__":
    main()
