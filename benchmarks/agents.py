"""Times the first tokens of coding agents on a GGUF: with preheat in front of llama-server, and with that peer alone.

Conversations share a long system prompt and take short turns, one straight after another, on two slots. The model
must have SmolLM2's tokenizer, as `benchmarks.random_qwen35` writes it.
"""

import argparse
import math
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

import psutil

from benchmarks.client import WORDS, Messages, Timing, timed
from benchmarks.tiers import forget_files
from preheat.utils.units import GIB, format_size
from tests.support.llama import PlainLlama
from tests.support.server import Server

SLOTS = 2
_CONTEXT_MULTIPLE = 1024  # a slot's context is rounded up to a multiple of this many tokens
_REPLY_TOKENS = 4
_TEMPLATE_TOKENS = 12  # about what a template adds to a turn
_RAM_CACHE_GIB = 16
RAM_CACHE = f"{_RAM_CACHE_GIB}GiB"
PEER_RAM_FLAGS = ("--cache-ram", str(_RAM_CACHE_GIB * 1024))
_WARM_UP_TOKENS = 2500  # llama-server builds more GPU pipelines for a context beyond a thousand tokens.
_LOG_END_CHARACTERS = 3000
_SAMPLE_SECONDS = 0.02  # the interval between readings of memory use
_PEER_FLAG_SETS = ["", "-ub 256", "-sps 0", "--checkpoint-every-n-tokens 2048"]

AnyServer = Server | PlainLlama
StartServer = Callable[[], AnyServer]


@dataclass
class Conversation:
    """One agent's conversation. The same seed gives every server the same questions."""

    seed: str
    system: str
    messages: Messages = field(default_factory=list)

    def turn(self, server: AnyServer, tokens: int, reply_tokens: int = _REPLY_TOKENS) -> Timing:
        """Asks a question of about `tokens` tokens, adds it and its reply to the conversation, and times it."""
        question = _words(tokens - _TEMPLATE_TOKENS, f"{self.seed} {len(self.messages)}")
        self.messages.append({"role": "user", "content": f"{self.seed}{question}"})
        timing = timed(server.http, [{"role": "system", "content": self.system}, *self.messages], reply_tokens)
        self.messages.append({"role": "assistant", "content": timing.text})
        return timing


class Benchmark:
    """Runs the three workloads. Each returns seconds to the first token, by the title of a row in the final table."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        self._arguments = arguments

    def few_conversations(self, start: StartServer) -> dict[str, float]:
        """Runs three conversations in turn, and continues the first one after a restart."""
        turn_tokens = self._arguments.turn
        conversations = new_conversations(3, self._arguments.system)
        with warmed_up(start) as server:
            timings = []
            for _ in range(self._arguments.rounds):
                timings += [conversation.turn(server, turn_tokens) for conversation in conversations]
            show("cold, then warm", timings, server)
        with warmed_up(start) as server:
            restarted = conversations[0].turn(server, turn_tokens)
            show("after a restart", [restarted], server)
        cold, *warm = timings
        return {
            "3 conversations: median": median(timing.first_token for timing in warm),
            "3 conversations: worst": max(timing.first_token for timing in warm),
            "the first turn after a restart": restarted.first_token,
            "a cold prompt": cold.first_token,
        }

    def many_conversations(self, start: StartServer) -> dict[str, float]:
        """Gives each of twelve conversations a long history of its own, and then times one more turn of each."""
        conversations = new_conversations(12, self._arguments.system)
        with warmed_up(start) as server:
            openings = [conversation.turn(server, self._arguments.own) for conversation in conversations]
            show("own tokens", openings, server)
            warm = [conversation.turn(server, self._arguments.turn) for conversation in conversations]
            show("warm", warm, server)
        return {"12 conversations: median": median(timing.first_token for timing in warm)}

    def long_context(self, start: StartServer) -> dict[str, float]:
        """Saves one very long conversation to disk and loads it after a restart. It runs on preheat only."""
        [conversation] = new_conversations(1, self._arguments.system)
        with warmed_up(start) as server:
            cold = conversation.turn(server, self._arguments.long - self._arguments.system)
            show("cold", [cold], server)
            with _peak_memory(server, "saving"):
                server.stop(seconds=600)
        with warmed_up(start) as server, _peak_memory(server, "restoring"):
            restarted = conversation.turn(server, self._arguments.turn)
            show("after a restart", [restarted], server)
        return {"a long context: cold": cold.first_token, "a long context: after a restart": restarted.first_token}

    def measure(self, row: str, peer_flags: str | None) -> dict[str, float]:
        """Runs one workload on the peer with these flags, or on preheat if they are None."""
        arguments = self._arguments
        flags = [*slot_flags(self._longest_conversation(row)), *shlex.split(arguments.llama_args)]
        workload = {"few": self.few_conversations, "many": self.many_conversations, "long": self.long_context}[row]
        print(f"{row}, {_server_label(peer_flags)}", flush=True)
        if peer_flags is not None:
            flags += [*PEER_RAM_FLAGS, *shlex.split(peer_flags)]
            return workload(partial(PlainLlama, arguments.llama_server, arguments.model, *flags))
        with tempfile.TemporaryDirectory() as folder:
            # The long context gets no RAM tier, so that its peak memory counts only what is on its way to or from disk.
            preheat_flags = ["--ram-cache", "0" if row == "long" else RAM_CACHE]
            preheat_flags += ["--llama-server", arguments.llama_server, "--llama-args", shlex.join(flags)]
            return workload(partial(start_preheat, arguments.model, folder, preheat_flags))

    def _longest_conversation(self, row: str) -> int:
        """Returns the tokens that a slot needs to hold the workload's longest conversation."""
        arguments = self._arguments
        opening = {"few": arguments.system, "many": arguments.system + arguments.own, "long": arguments.long}[row]
        return opening + (arguments.rounds + 2) * arguments.turn


def new_conversations(count: int, system_tokens: int) -> list[Conversation]:
    """Returns conversations that share a system prompt, and have taken no turn."""
    system = _words(system_tokens, "system")
    return [Conversation(str(number), system) for number in range(count)]


def slot_flags(tokens: int, slots: int = SLOTS) -> list[str]:
    """Returns the flags that give llama-server slots which hold so many tokens each."""
    slot_context = math.ceil(tokens / _CONTEXT_MULTIPLE) * _CONTEXT_MULTIPLE
    return ["-np", str(slots), "-c", str(slots * slot_context)]


def start_preheat(model: Path, cache_folder: str, flags: Sequence[str]) -> Server:
    forget_files(cache_folder)  # so that a restart reads the disk, and not the page cache
    return Server(model, "--cache-dir", cache_folder, "--disk-cache", "20GiB", *flags)


def add_conversation_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--system", type=int, default=20_000, help="tokens in the shared system prompt")
    parser.add_argument("--turn", type=int, default=230, help="tokens in a turn")
    parser.add_argument("--rounds", type=int, default=5, help="turns of each of the 3 conversations")


def _words(count: int, seed: str) -> str:
    """Returns random text of `count` tokens, which is the same for the same seed."""
    return "".join(f" {word}" for word in random.Random(seed).choices(WORDS, k=count))


def _server_label(peer_flags: str | None) -> str:
    return "preheat" if peer_flags is None else f"llama-server {peer_flags}".strip()


@contextmanager
def warmed_up(start: StartServer) -> Iterator[AnyServer]:
    """Starts a server and sends it an unrelated prompt, because a process's first prompt builds its GPU pipelines."""
    started = time.monotonic()
    with start() as server:
        print(f"  started in {time.monotonic() - started:.0f} s", flush=True)
        try:
            timed(server.http, [{"role": "user", "content": _words(_WARM_UP_TOKENS, str(time.time()))}], _REPLY_TOKENS)
            yield server
        except Exception:
            if isinstance(server, Server):
                print(f"  its log ends:\n{server.log[-_LOG_END_CHARACTERS:]}", flush=True)
            raise


def show(title: str, timings: Sequence[Timing], server: AnyServer) -> None:
    """Prints each request's time and computed tokens, and for preheat also its saves, restores and tiers."""
    shown = (f"{timing.first_token:.2f} s ({timing.prompt_tokens - timing.cached_tokens})" for timing in timings)
    print(f"  {title}, with the tokens computed: {', '.join(shown)}", flush=True)
    if isinstance(server, Server):
        stats = server.stats()
        [model] = stats["models"].values()
        counts = {name: model[name] for name in model if name.endswith(("saves", "restores"))}
        tiers = ", ".join(f"{name} {format_size(tier['bytes'])}" for name, tier in stats["tiers"].items())
        print(f"  {counts}, {tiers}" if counts else f"  {tiers}", flush=True)


@contextmanager
def _peak_memory(server: Server, title: str) -> Iterator[None]:
    """Prints the block's duration, and the peak growth of preheat's private memory plus its slot files in /dev/shm."""
    process = psutil.Process(server.process.pid)
    done = threading.Event()
    samples = []

    def sample() -> None:
        while not done.wait(_SAMPLE_SECONDS) and server.process.poll() is None:
            memory = process.memory_info()
            samples.append(memory.rss - memory.shared + psutil.disk_usage("/dev/shm").used)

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


def _table_row(title: str, seconds: float, peer_figures: dict[str, dict[str, float]]) -> str:
    """Returns a Markdown row with preheat's time, and the peer's time under its best flags if the peer ran."""
    line = f"| {title} | {seconds:.2f} s |"
    if peer_figures:
        best, flags = min((figures[title], flags) for flags, figures in peer_figures.items())
        line += f" {best:.2f} s | {_server_label(flags)} | {best / seconds:.2f}x |"
    return line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--llama-args", default="", help="for both sides")
    parser.add_argument("--rows", nargs="+", choices=["few", "many", "long"], default=["few", "many", "long"])
    parser.add_argument("--peers", nargs="*", default=_PEER_FLAG_SETS, help="llama-server's flag sets; the best counts")
    add_conversation_arguments(parser)
    parser.add_argument("--own", type=int, default=10_000, help="tokens that each of the 12 conversations starts with")
    parser.add_argument("--long", type=int, default=128_000, help="tokens of the long context, which has no peer")
    arguments = parser.parse_args()

    benchmark = Benchmark(arguments)
    table = []
    for row in arguments.rows:
        preheat_figures = benchmark.measure(row, peer_flags=None)
        peer_figures = {}
        if row != "long":
            peer_figures = {flags: benchmark.measure(row, flags) for flags in arguments.peers}
        table += [_table_row(title, seconds, peer_figures) for title, seconds in preheat_figures.items()]
    print("| first token | preheat | the peer | its best flags | our speed over its |\n|---|--:|--:|---|--:|")
    print("\n".join(table))


if __name__ == "__main__":
    main()
