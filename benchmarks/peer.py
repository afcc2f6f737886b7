"""Compares preheat with its peers, vLLM and llama-server, on the same weights, requests and memory for KV.

All servers start at once. When all are ready, each in turn is measured over HTTP and stopped, while the others idle.
"""

import argparse
import asyncio
import platform
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cache
from itertools import product
from pathlib import Path

import uvloop

from benchmarks import contenders
from benchmarks.client import Prompts
from benchmarks.contenders import Contender, Setup
from benchmarks.devices import DEVICES
from benchmarks.launch import Launch, StartError
from benchmarks.results import PREHEAT, Run, ServerResult
from benchmarks.rows import DEFAULT_ROWS, ROWS
from benchmarks.workloads import Workloads

_prompts_for = cache(Prompts)
_NOTABLE_LOG_LINES = re.compile(r"^  (?:device|cache) .*|KV cache size.*", re.MULTILINE)  # preheat's, and vLLM's


class Contest:
    """Measures contenders, and saves the run whenever it has something new."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._failed_rows: dict[tuple[Setup, str], set[str]] = defaultdict(set)  # by model and program
        self.run = Run(hardware=hardware_name(arguments.device), length=arguments.length, rounds=arguments.rounds)

    def measure_group(self, group: Sequence[Contender]) -> None:
        """Starts these servers together, and measures none until all are ready or have failed."""
        with ExitStack() as stack:
            launches = [stack.enter_context(Launch(contender, self._arguments.logs)) for contender in group]
            for launch in launches:
                stack.callback(launch.terminate)  # if the run is cut off, all then stop at the same time
            results = [self._await_start(launch) for launch in launches]
            for launch, result in zip(launches, results, strict=True):
                if not result.failures:
                    self._measure_server(launch, result)
                    launch.stop()

    def _await_start(self, launch: Launch) -> ServerResult:
        contender = launch.contender
        result = ServerResult(
            model=contender.setup.name, program=contender.program, variant=contender.variant, command=launch.command
        )
        self.run.servers.append(result)
        print(f"{contender.label}: {launch.command}")
        try:
            seconds = launch.wait_until_ready(self._arguments.start_patience)
        except StartError as error:
            result.failures["start"] = str(error)
            self._failed_rows[contender.setup, contender.program].update(contender.rows)
            print(f"{contender.label} FAILED to start: {error}. Its log ends:\n{launch.log_end}")
            launch.stop()
        else:
            print(f"{contender.label}: ready within {seconds:.0f} s", *_NOTABLE_LOG_LINES.findall(launch.log), sep="\n")
        self._save()
        return result

    def _measure_server(self, launch: Launch, result: ServerResult) -> None:
        """Runs the server's own rows, and those at which the same peer has failed with another set of flags."""
        contender = launch.contender
        failed_rows = self._failed_rows[contender.setup, contender.program]
        for name in [name for name in self._arguments.rows if name in contender.rows or name in failed_rows]:
            try:
                self._measure_row(launch, name, result)
            except Exception as error:
                result.failures[name] = repr(error)
                failed_rows.add(name)
                print(f"{contender.label}: {name} FAILED: {error!r}")
            self._save()
        if result.failures:
            print(f"{contender.label}: its log ends:\n{launch.log_end}")

    def _measure_row(self, launch: Launch, name: str, result: ServerResult) -> None:
        """A row's name is its random seed, so every server gets the same prompts, whichever rows ran before."""
        start = time.monotonic()
        row, arguments = ROWS[name], self._arguments
        prompts = _prompts_for(launch.contender.setup.model)
        prompts.reseed(name)
        workloads = Workloads(launch.port, prompts, arguments.length, arguments.rounds, as_token_ids=row.as_token_ids)
        result.figures[name] = figure = uvloop.run(asyncio.wait_for(row.run(workloads), arguments.patience))
        prompt_tokens = sum(stream.prompt_tokens for stream in workloads.answered)
        result.cached_shares[name] = cached = sum(stream.cached_tokens for stream in workloads.answered) / prompt_tokens
        details = f"{cached:.0%} of {prompt_tokens} tokens cached, {time.monotonic() - start:.1f} s"
        print(f"{launch.contender.label}: {name} {figure:.1f} {row.unit} ({details})")

    def _save(self) -> None:
        if self._arguments.json:
            self.run.save(self._arguments.json)


def hardware_name(devices: Sequence[str]) -> str:
    """Names the GPU, if the run uses one."""
    if set(devices) == {"cpu"}:
        return f"{platform.machine()} CPU"
    if not shutil.which("nvidia-smi"):
        return "GPU"
    query = ["nvidia-smi", "--id=0", "--query-gpu=name", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True, check=False).stdout.strip()


def choose_contenders(arguments: argparse.Namespace) -> list[Contender]:
    """Returns the servers that the arguments ask for, in the order in which they are measured."""
    llama_flags = arguments.llama_flags
    if arguments.sweep:
        llama_flags = [" ".join(flags) for flags in product(llama_flags or [""], contenders.LLAMA_SWEEP)]
    llama_sets = dict.fromkeys(llama_flags, contenders.LLAMA_ROWS) or contenders.LLAMA_FLAGS
    vllm_sets = dict.fromkeys(arguments.vllm_flags, ROWS) or contenders.VLLM_FLAGS
    on_gpu = set(arguments.device) != {"cpu"}

    setups = [Setup(model, arguments.length) for model in arguments.models]
    all_ram_bytes = sum(setup.ram_bytes for setup in setups)
    chosen = []
    for index, setup in enumerate(setups):
        if not arguments.sweep:
            chosen += [contenders.preheat(setup, device) for device in arguments.device]
        if arguments.vllm:
            chosen += contenders.vllm_servers(setup, arguments.vllm, vllm_sets, all_ram_bytes)
        if arguments.gguf:
            gguf = arguments.gguf[index]
            chosen += contenders.llama_servers(setup, arguments.llama_server, gguf, llama_sets, on_gpu=on_gpu)
    if unknown := set(arguments.skip) - {contender.label for contender in chosen}:
        sys.exit(f"--skip names no server of this run: {', '.join(unknown)}")
    needed = [contender for contender in chosen if set(contender.rows) & set(arguments.rows)]
    return [contender for contender in needed if contender.label not in arguments.skip]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--device", nargs="+", choices=DEVICES, required=True, help="preheat runs on each")
    parser.add_argument("--vllm", metavar="PATH", help="also measure this vLLM, which takes `serve MODEL FLAGS`")
    parser.add_argument("--vllm-flags", nargs="+", default=[], help="sets of flags for every row; the best counts")
    parser.add_argument("--gguf", nargs="+", help="also measure llama-server, on these copies of the models")
    parser.add_argument("--llama-server", metavar="PATH", default="llama-server")
    parser.add_argument("--llama-flags", nargs="+", default=[], help="sets of flags for every row; the best counts")
    parser.add_argument("--sweep", action="store_true", help="try llama-server's cache flags with each set; no preheat")
    parser.add_argument("--skip", nargs="+", default=[], help="servers to leave out, such as 8b/gpu or 1b/vllm-2")
    parser.add_argument("--one-at-a-time", action="store_true", help="start each server after the last has stopped")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(DEFAULT_ROWS))
    parser.add_argument(
        "--length", type=int, default=8192, help="tokens in a prompt; the KV has room for 8, and 1,024 more each"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--patience", type=float, default=600, help="the most seconds that one row may take")
    parser.add_argument("--start-patience", type=float, default=600, help="the most seconds that a start may take")
    parser.add_argument("--json", type=Path, help="a file for the figures, which is written after every row")
    parser.add_argument("--logs", type=Path, help="a folder in which to keep the servers' logs")
    arguments = parser.parse_args()
    if arguments.gguf and len(arguments.gguf) != len(arguments.models):
        parser.error("--gguf takes one file for each model")
    if len({Path(model).name for model in arguments.models}) < len(arguments.models):
        parser.error("the models' folders must have different names, which label their figures")
    for program in (arguments.vllm, arguments.gguf and arguments.llama_server):
        if program and not shutil.which(program):
            parser.error(f"{program} is not a program that can be run")
    return arguments


def print_comparisons(run: Run) -> None:
    for result in run.comparisons():
        figures = f"{result.figure:9.1f} against {result.peer_figure:9.1f} {ROWS[result.row].unit:9}"
        print(f"{result.model} {PREHEAT} {result.device}, {result.peer}: {result.row:18}{figures}{result.ratio:6.2f}x")


def exit_on_signal(number: int, _frame: object) -> None:
    """Exits by an exception, so that the servers are stopped. A second signal must not interrupt that."""
    signal.signal(number, signal.SIG_IGN)
    sys.exit("The run was cut off.")


def main() -> None:
    arguments = parse_arguments()
    sys.stdout.reconfigure(line_buffering=True)
    signal.signal(signal.SIGTERM, exit_on_signal)
    if arguments.logs:
        arguments.logs.mkdir(parents=True, exist_ok=True)
    chosen = choose_contenders(arguments)
    if arguments.vllm:
        # A wrapper that installs vLLM on its first call must do so before several copies of it run.
        subprocess.run([arguments.vllm, "--version"], stdout=subprocess.DEVNULL, check=False)

    contest = Contest(arguments)
    groups = [[contender] for contender in chosen] if arguments.one_at_a_time or arguments.sweep else [chosen]
    try:
        for group in groups:
            contest.measure_group(group)
    finally:
        print_comparisons(contest.run)
    if any(server.failures for server in contest.run.servers):
        sys.exit("Some figures are missing: see FAILED above.")


if __name__ == "__main__":
    main()
