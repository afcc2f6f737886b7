"""Coding agents on a GGUF: preheat in front of llama-server, beside that llama-server alone.

Conversations share a long system prompt and take short turns, one straight after another, on two slots. The model
must have SmolLM2's tokenizer, as `benchmarks.random_qwen35` writes it.
"""

import argparse
import random
import shlex
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import psutil

from benchmarks.client import WORDS, Timing, timed
from benchmarks.tiers import forget_files
from preheat.utils.units import GIB
from tests.support.llama import PlainLlama
from tests.support.server import Server

_REPLY_TOKENS = 4
_TEMPLATE_TOKENS = 12  # about what a template adds to a turn
_RAM_CACHE_GIB = 16
_WARM_UP_TOKENS = 700
_PEERS = ["", "-ub 256", "-sps 0", "--checkpoint-every-n-tokens 2048"]

Start = Callable[[], Any]


@dataclass
class Conversation:
    """The same seed gives every server the same questions."""

    seed: str
    system: str
    messages: list[dict[str, str]] = field(default_factory=list)

    def turn(self, server: Any, tokens: int) -> Timing:
        question = _words(tokens - _TEMPLATE_TOKENS, f"{self.seed} {len(self.messages)}")
        self.messages.append({"role": "user", "content": f"{self.seed}{question}"})
        timing = timed(server.http, [{"role": "system", "content": self.system}, *self.messages], _REPLY_TOKENS)
        self.messages.append({"role": "assistant", "content": timing.text})
        return timing


class Benchmark:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments
        self._system = _words(arguments.system, "system")

    def few_conversations(self, start: Start) -> dict[str, float]:
        turn = self._arguments.turn
        conversations = [Conversation(str(number), self._system) for number in range(3)]
        with _warmed_up(start) as server:
            cold, *warm = [each.turn(server, turn) for _ in range(self._arguments.rounds) for each in conversations]
            _show("cold, then warm", [cold, *warm], server)
        with _warmed_up(start) as server:
            restarted = conversations[0].turn(server, turn)
            _show("after a restart", [restarted], server)
        return {
            "3 conversations: median": median(timing.first_token for timing in warm),
            "3 conversations: worst": max(timing.first_token for timing in warm),
            "the first turn after a restart": restarted.first_token,
            "a cold prompt": cold.first_token,
        }

    def many_conversations(self, start: Start) -> dict[str, float]:
        conversations = [Conversation(str(number), self._system) for number in range(12)]
        with _warmed_up(start) as server:
            _show("own tokens", [each.turn(server, self._arguments.own) for each in conversations], server)
            warm = [each.turn(server, self._arguments.turn) for each in conversations]
            _show("warm", warm, server)
        return {"12 conversations: median": median(timing.first_token for timing in warm)}

    def long_context(self, start: Start) -> dict[str, float]:
        conversation = Conversation("0", self._system)
        with _warmed_up(start) as server:
            cold = conversation.turn(server, self._arguments.long - self._arguments.system)
            _show("cold", [cold], server)
            with _peak_memory(server, "saving"):
                server.stop(600)
        with _warmed_up(start) as server, _peak_memory(server, "restoring"):
            restarted = conversation.turn(server, self._arguments.turn)
            _show("after a restart", [restarted], server)
        return {"a long context: cold": cold.first_token, "a long context: after a restart": restarted.first_token}

    def measure(self, row: str, peer_flags: str | None) -> dict[str, float]:
        """Runs one workload on the peer with these flags, or on preheat if they are None."""
        arguments = self._arguments
        tokens = {"few": arguments.system, "many": arguments.system + arguments.own, "long": arguments.long}[row]
        context = -(-(tokens + (arguments.rounds + 2) * arguments.turn) // 1024) * 1024
        flags = ["-np", "2", "-c", str(2 * context), *shlex.split(arguments.llama_args)]
        workload = {"few": self.few_conversations, "many": self.many_conversations, "long": self.long_context}[row]
        print(f"{row}, {_name(peer_flags)}", flush=True)
        if peer_flags is not None:
            flags += ["--cache-ram", str(_RAM_CACHE_GIB * 1024), *shlex.split(peer_flags)]
            return workload(partial(PlainLlama, arguments.llama_server, arguments.model, *flags))
        with tempfile.TemporaryDirectory() as folder:
            # With no RAM tier, a long context's memory is all in transit.
            ours = ["--cache-dir", folder, "--ram-cache", "0" if row == "long" else f"{_RAM_CACHE_GIB}GiB"]
            ours += ["--disk-cache", "20GiB", "--llama-server", arguments.llama_server]

            def start() -> Server:
                forget_files(folder)
                return Server(arguments.model, *ours, "--llama-args", shlex.join(flags))

            return workload(start)


def _words(count: int, seed: str) -> str:
    return "".join(f" {word}" for word in random.Random(seed).choices(WORDS, k=count))


def _name(peer_flags: str | None) -> str:
    return "preheat" if peer_flags is None else f"llama-server {peer_flags}".strip()


@contextmanager
def _warmed_up(start: Start) -> Iterator[Any]:
    """A process's first prompt builds its GPU pipelines."""
    with start() as server:
        timed(server.http, [{"role": "user", "content": _words(_WARM_UP_TOKENS, str(time.time()))}], _REPLY_TOKENS)
        yield server


def _show(title: str, timings: Sequence[Timing], server: Any) -> None:
    shown = (f"{timing.first_token:.2f} s ({timing.prompt_tokens - timing.cached_tokens})" for timing in timings)
    print(f"  {title}, with the tokens computed: {', '.join(shown)}", flush=True)
    if isinstance(server, Server):
        stats = server.stats()
        [model] = stats["models"].values()
        counts = {name: model[name] for name in model if name.endswith(("saves", "restores"))}
        print(f"  {counts}, RAM tier {stats['tiers']['ram']['bytes'] / GIB:.1f} GiB", flush=True)


@contextmanager
def _peak_memory(server: Server, title: str) -> Iterator[None]:
    """Prints the most that preheat's own memory and its slot files in shared memory grew by."""
    process, done, samples = psutil.Process(server.process.pid), threading.Event(), []

    def sample() -> None:
        while not done.wait(0.02) and server.process.poll() is None:
            own = process.memory_info()
            samples.append(own.rss - own.shared + psutil.disk_usage("/dev/shm").used)

    sampler = threading.Thread(target=sample)
    sampler.start()
    started = time.monotonic()
    try:
        yield
    finally:
        done.set()
        sampler.join()
    growth = (max(samples) - samples[0]) / GIB
    print(f"  {title} took {time.monotonic() - started:.1f} s, and at most {growth:.1f} GiB", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--llama-args", default="", help="for both sides")
    parser.add_argument("--rows", nargs="+", choices=["few", "many", "long"], default=["few", "many", "long"])
    parser.add_argument("--peers", nargs="*", default=_PEERS, help="the peer's flag sets; the best counts in each row")
    parser.add_argument("--system", type=int, default=20_000, help="tokens")
    parser.add_argument("--turn", type=int, default=230, help="tokens")
    parser.add_argument("--rounds", type=int, default=5, help="turns of each of the 3 conversations")
    parser.add_argument("--own", type=int, default=10_000, help="tokens that each of the 12 conversations starts with")
    parser.add_argument("--long", type=int, default=128_000, help="tokens of the long context, which has no peer")
    arguments = parser.parse_args()

    benchmark, table = Benchmark(arguments), []
    for row in arguments.rows:
        ours = benchmark.measure(row, None)
        peers = {flags: benchmark.measure(row, flags) for flags in arguments.peers if row != "long"}
        for name, seconds in ours.items():
            table.append(f"| {name} | {seconds:.2f} s |")
            if peers:
                best, flags = min((figures[name], flags) for flags, figures in peers.items())
                table[-1] += f" {best:.2f} s | {_name(flags)} | {best / seconds:.2f}x |"
    print("| first token | preheat | the peer | its best flags | our speed over its |\n|---|--:|--:|---|--:|")
    print("\n".join(table))


if __name__ == "__main__":
    main()
