"""Compares vLLM behind preheat with the same vLLM alone: a warm turn, a cold prompt, and a hit from each local tier.

Each model's vLLM is started three times: alone, behind preheat, and again after preheat's restart. All the models
start at once, so a run waits for only two starts.
"""

import argparse
import shlex
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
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
from benchmarks.tiers import QUIET_SECONDS, forget_files, settle
from benchmarks.vllm_phases import PHASES, PhaseLog
from benchmarks.workloads import LONG_PROMPT_FACTOR, Workloads
from preheat.utils.units import GIB

_QUESTION_TOKENS = 16
_CHECKED_TOKENS = 8
_CALL_SECONDS = 120
_STOP_SECONDS = 90  # preheat finishes its writes first.


class Statistics:
    """This reads /cache/stats of a preheat that has been launched."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch

    def stats(self) -> Any:
        return call(self._launch, "GET", "/cache/stats")

    def hit_tokens(self) -> Counter[str]:
        return Counter({name: tier["hit_tokens"] for name, tier in self.stats()["tiers"].items()})


@dataclass
class Prompt:
    """This is one of the prompts that are sent to each tier in turn."""

    length: int
    messages: Messages
    computed_alone: Stream = field(default_factory=Stream)
    """This is the record of its request to vLLM alone."""
    logprobs: Any = None
    """These are of the reply that vLLM gave from the KV that it had just computed, behind preheat."""


class ModelRun:
    """This holds one model's two servers, and its prompts."""

    def __init__(self, model: str, arguments: argparse.Namespace, folder: Path) -> None:
        self.setup = Setup(model, arguments.length)
        self.changed_replies = 0
        self._arguments = arguments
        self._cache_dir = folder / self.setup.name
        self._texts = Prompts(model, "hits")
        # At the default sizes, each prompt has left vLLM's own caches before it comes again.
        lengths = [LONG_PROMPT_FACTOR * arguments.length, arguments.length, arguments.length // 4]
        self._prompts = [self._new_prompt(length) for length in lengths * arguments.rounds]
        self._forgotten_prompts = [self._new_prompt(length) for length in lengths]
        """These are read only once their files have left the operating system's page cache."""
        [self.bare] = vllm_servers(self.setup, arguments.vllm, {arguments.vllm_args: ROWS}, 0)
        self._phases = PhaseLog(folder / f"{self.setup.name}-phases") if arguments.phases else None
        if self._phases:
            self.bare = replace(self.bare, environment={**self.bare.environment, **self._phases.environment})
        self.managed = self._behind_preheat(sum(lengths) * (arguments.rounds + 1) + arguments.length)

    def measure_rows(self, bare: Launch, managed: Launch) -> None:
        for row in ("turn", "prefill"):
            self._measure_row(row, bare, managed)

    def measure_before_restart(self, bare: Launch, managed: Launch) -> None:
        call(managed, "DELETE", "/cache")
        all_prompts = self._forgotten_prompts + self._prompts
        for prompt in all_prompts:
            prompt.computed_alone = ask(bare, prompt)
            time.sleep(QUIET_SECONDS)  # An idle GPU lowers its clocks, so it rests here as it does behind preheat.
        self._measure_prompts("cold", managed, all_prompts)
        self._measure_prompts("in RAM", managed, self._prompts)

    def measure_after_restart(self, managed: Launch) -> None:
        self._measure_prompts("after a restart", managed, self._prompts)
        forget_files(str(self._cache_dir))
        self._measure_prompts("out of the page cache", managed, self._forgotten_prompts)

    def _new_prompt(self, length: int) -> Prompt:
        [messages] = self._texts.branches(length - _QUESTION_TOKENS, _QUESTION_TOKENS, 1)
        return Prompt(length, messages)

    def _behind_preheat(self, stored_tokens: int) -> Contender:
        """Returns preheat with the flags of vLLM alone, and with a region as large as the GPU's room for KV."""
        token_bytes = kv_bytes_per_token(self.setup.model)
        flags = list(map(str, self.bare.command[3:]))
        del flags[flags.index("--host") : flags.index("--host") + 2]
        flags += ["--kv-offloading-size", str(self.setup.kv_tokens * token_bytes / GIB)]
        command = [sys.executable, "-m", "preheat", "serve", f"vllm:{self.setup.model}", "--cache-dir", self._cache_dir]
        command += ["--ram-cache", stored_tokens * token_bytes, "--disk-cache", stored_tokens * token_bytes]
        command += ["--vllm", self._arguments.vllm, "--vllm-args", shlex.join(flags)]
        compiled = {"VLLM_CACHE_ROOT": f"{self.bare.environment['VLLM_CACHE_ROOT']}-{PREHEAT}"}
        changes = {"program": PREHEAT, "variant": PREHEAT, "command": command, "stop_seconds": _STOP_SECONDS}
        return replace(self.bare, environment={**self.bare.environment, **compiled}, **changes)

    def _measure_row(self, name: str, bare: Launch, managed: Launch) -> None:
        """The two servers take turns at a workload, so that a drift in the machine's speed reaches both."""
        figures: dict[Launch, list[float]] = {managed: [], bare: []}
        streams: dict[Launch, list[Stream]] = {managed: [], bare: []}
        for number in range(self._arguments.rounds):
            for launch in figures:
                self._texts.reseed(f"{name} {number}")
                workloads = Workloads(launch.port, self._texts, self._arguments.length, self._arguments.rounds)
                figures[launch].append(uvloop.run(ROWS[name].run(workloads)))
                streams[launch] += workloads.answered[1:] if name == "turn" else workloads.answered
                settle(Statistics(managed))
        ours, theirs = median(figures[managed]), median(figures[bare])
        ratio = Comparison(self.setup.name, "", "", name, ours, theirs).ratio
        self._print(ROWS[name].title, f"{ours:9.1f} against {theirs:9.1f} {ROWS[name].unit:8} {ratio:5.2f}x")
        self._print_phases(streams[managed], streams[bare])

    def _measure_prompts(self, case: str, managed: Launch, prompts: list[Prompt]) -> None:
        """Sends prompts through preheat, and sets each first token beside that of vLLM alone, which computed it."""
        statistics = Statistics(managed)
        streams: dict[int, list[Stream]] = defaultdict(list)
        hits: dict[int, Counter[str]] = defaultdict(Counter)
        for prompt in prompts:
            hits_before = statistics.hit_tokens()
            streams[prompt.length].append(ask(managed, prompt))
            settle(statistics)
            hits[prompt.length] += statistics.hit_tokens() - hits_before
            self._check_reply(case, managed, prompt)
        for length, our_streams in streams.items():
            their_streams = [prompt.computed_alone for prompt in prompts if prompt.length == length]
            timings = [stream.first_token for stream in our_streams]
            ours, theirs = median(timings), median(stream.first_token for stream in their_streams)
            figures = f"{ours * 1000:9.1f} against {theirs * 1000:9.1f} {'ms':8} {theirs / ours:5.2f}x"
            shares = {tier: f"{count / length / len(timings):.0%}" for tier, count in hits[length].items()}
            self._print(f"{length} tokens, {case}", f"{figures}  at worst {theirs / max(timings):.2f}x, hits {shares}")
            self._print_phases(our_streams, their_streams)

    def _check_reply(self, case: str, managed: Launch, prompt: Prompt) -> None:
        """Repeats a prompt whose KV is now on the GPU. However that came there, the logprobs must be the same."""
        body = {"messages": prompt.messages, "max_tokens": _CHECKED_TOKENS, "temperature": 0, "logprobs": True}
        logprobs = call(managed, "POST", "/v1/chat/completions", body)["choices"][0]["logprobs"]["content"]
        prompt.logprobs = prompt.logprobs or logprobs
        if logprobs != prompt.logprobs:
            self.changed_replies += 1
            self._print(f"{prompt.length} tokens, {case}", f"FAILED: {logprobs} is not {prompt.logprobs}")

    def _print_phases(self, ours: list[Stream], theirs: list[Stream]) -> None:
        if self._phases:
            medians = [
                self._phases.medians([(each.sent, each.arrivals[0]) for each in side]) for side in (ours, theirs)
            ]
            for phase, our_seconds, their_seconds in zip(PHASES, *medians, strict=True):
                self._print(f"  {phase}", f"{our_seconds * 1000:9.1f} against {their_seconds * 1000:9.1f} ms")

    def _print(self, title: str, figures: str) -> None:
        print(f"{self.setup.name}: {title:40}{figures}")


def call(launch: Launch, method: str, path: str, body: object = None) -> Any:
    url = f"http://127.0.0.1:{launch.port}{path}"
    response = httpx.request(method, url, json=body, timeout=_CALL_SECONDS, trust_env=False, verify=False)
    return response.raise_for_status().json()


def ask(launch: Launch, prompt: Prompt) -> Stream:
    """Asks for a prompt's first token, and returns the request's record."""
    stream = Stream()
    body = {"messages": prompt.messages, "max_tokens": 1, "temperature": 0}
    uvloop.run(send(launch.port, "/v1/chat/completions", body, stream))
    return stream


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
    parser.add_argument("--no-tiers", dest="tiers", action="store_false", help="time only a turn and cold prefill")
    parser.add_argument("--phases", action="store_true", help="also say where each first token's time goes")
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
                if arguments.tiers:
                    run.measure_before_restart(bare, managed)
        if not arguments.tiers:
            return
        with ExitStack() as stack:
            launches = start(stack, [replace(run.managed, variant="restarted") for run in runs], arguments)
            for run, managed in zip(runs, launches, strict=True):
                run.measure_after_restart(managed)
    if any(run.changed_replies for run in runs):
        sys.exit("Some hits changed a reply: see FAILED above.")
    print("Every prompt had the same logprobs from each tier as from the KV that vLLM had computed.")


if __name__ == "__main__":
    main()
