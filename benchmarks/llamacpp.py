"""Compares preheat in front of llama-server with that llama-server alone, on the same model, slots and requests.

Several conversations share a system prompt and two slots. Plain llama-server runs twice: with its default choice of a
slot by prompt similarity, and with that turned off (`-sps 0`).
"""

import argparse
import math
import shlex
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.client import Prompts, Timing, timed
from benchmarks.tiers import settle
from preheat.backends.llamacpp.slots.save_policy import MIN_IDLE_SECONDS
from preheat.utils.hub import find_model
from preheat.utils.units import MIB
from tests.support.gguf_files import convert
from tests.support.llama import PlainLlama
from tests.support.server import Server

_SLOTS = 2
_REPLY_TOKENS = 16
_TEMPLATE_TOKENS = 11  # what a turn adds besides its question's words and its reply
_BIAS = {2: -100, 655: 100}  # a reply of one word over and over: the same on both, and valid text on any weights

Round = list[str]
"""The next question of each conversation."""
Histories = dict[int, list[dict[str, str]]]
"""The messages of each conversation so far, on one server."""


def talk(server: Any, rounds: list[Round], system: str, histories: Histories) -> Iterator[Timing]:
    """Has each conversation ask its next question, round by round, and yields the timing of each reply."""
    for questions in rounds:
        for number, question in enumerate(questions):
            messages = histories.setdefault(number, [{"role": "system", "content": system}])
            messages.append({"role": "user", "content": question})
            timing = timed(server.http, messages, _REPLY_TOKENS, logit_bias=_BIAS)
            yield timing
            messages.append({"role": "assistant", "content": timing.text})


def start_servers(stack: ExitStack, program: str, gguf: Path, flags: list[str], folder: str) -> dict[str, Any]:
    """Starts preheat and the two plain servers, whose own prompt caches have no limit. `stack` stops them."""
    options = ("--llama-server", program, "--llama-args", shlex.join(flags), "--cache-dir", f"{folder}/kv")
    plain = (program, gguf, *flags, "--cache-ram", -1)
    return {
        "preheat": stack.enter_context(Server(gguf, *options)),
        "-sps 0": stack.enter_context(PlainLlama(*plain, "-sps", 0)),
        "default -sps": stack.enter_context(PlainLlama(*plain, "--slot-save-path", f"{folder}/")),
    }


def ram_bytes(servers: dict[str, Any], conversations: int) -> dict[str, int]:
    """Returns the memory in which each server holds all the conversations.

    What plain llama-server keeps for a conversation is its slot's whole state, so the size of a save measures it.
    """
    plain = servers["default -sps"]
    saves = [plain.http.post(f"/slots/{slot}?action=save", json={"filename": "size"}) for slot in range(_SLOTS)]
    slot_bytes = max(save.json()["n_written"] for save in saves)
    sizes = dict.fromkeys(servers, slot_bytes * conversations)
    sizes["preheat"] = servers["preheat"].stats()["tiers"]["ram"]["bytes"]
    return sizes


def print_table(warm_turns: dict[str, list[Timing]], ram: dict[str, int], restarted: dict[str, Timing]) -> None:
    """Prints a column for each server, and preheat's ratio to the better of the plain ones."""

    def computed(timing: Timing) -> int:
        return timing.prompt_tokens - timing.cached_tokens

    rows = {
        "warm first token, ms": [median(turn.first_token for turn in turns) * 1000 for turns in warm_turns.values()],
        "tokens computed in a warm turn": [median(map(computed, turns)) for turns in warm_turns.values()],
        "RAM to hold them all, MiB": [size / MIB for size in ram.values()],
        "first token after a restart, ms": [timing.first_token * 1000 for timing in restarted.values()],
        "tokens computed after a restart": [computed(timing) for timing in restarted.values()],
    }
    print(f"| | {' | '.join(warm_turns)} | over the better |\n|---|--:|--:|--:|--:|")
    for name, values in rows.items():
        print(f"| {name} | {' | '.join(f'{value:,.1f}' for value in values)} | {values[0] / min(values[1:]):.2f} |")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Llama checkpoint with SmolLM2's tokenizer; it is converted to GGUF")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--llama-args", default="", help="for both sides")
    parser.add_argument("--conversations", type=int, default=6)
    parser.add_argument("--system", type=int, default=1500, help="tokens")
    parser.add_argument("--turn", type=int, default=110, help="tokens that a turn adds, its reply included")
    parser.add_argument("--turns", type=int, default=3)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    conversations = arguments.conversations
    prompts = Prompts(arguments.model)
    system = prompts.words(arguments.system)
    question_tokens = arguments.turn - _REPLY_TOKENS - _TEMPLATE_TOKENS

    def new_round() -> Round:
        return [f"{number}{prompts.words(question_tokens)}" for number in range(conversations)]

    rounds = [new_round() for _ in range(arguments.turns)]
    round_after_restart = new_round()
    longest_prompt = arguments.system + arguments.turn * (arguments.turns + 1) + 64
    context = math.ceil(longest_prompt / 256) * 256
    flags = ["-np", str(_SLOTS), "-c", str(_SLOTS * context), *shlex.split(arguments.llama_args)]
    # The servers take turns after each round, since a machine's speed drifts. A lone conversation runs back to back.
    batches = [[questions] for questions in rounds] if conversations > 1 else [rounds]

    histories: defaultdict[str, Histories] = defaultdict(dict)
    timings: defaultdict[str, list[Timing]] = defaultdict(list)
    restarted: dict[str, Timing] = {}
    with tempfile.TemporaryDirectory() as folder:
        gguf = convert(find_model(arguments.model, ["*.json", "*.safetensors"]), Path(folder, "model.gguf"))
        with ExitStack() as stack:
            servers = start_servers(stack, arguments.llama_server, gguf, flags, folder)
            print(servers["preheat"].log)
            for batch in batches:
                for name, server in servers.items():
                    timings[name] += talk(server, batch, system, histories[name])
                    if name == "preheat":  # its idle saves must not slow the others down
                        time.sleep(MIN_IDLE_SECONDS)
                        settle(server)
            ram = ram_bytes(servers, conversations)
        with ExitStack() as stack:
            for name, server in start_servers(stack, arguments.llama_server, gguf, flags, folder).items():
                restarted[name] = next(talk(server, [round_after_restart], system, histories[name]))

    warm_turns = {name: turns[conversations:] for name, turns in timings.items()}  # the first round is cold
    print_table(warm_turns, ram, restarted)


if __name__ == "__main__":
    main()
