"""preheat in front of llama-server, beside that llama-server alone, with the same model, slots and requests."""

import argparse
import shlex
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.client import Prompts, Timing, timed
from benchmarks.tiers import settle
from preheat.backends.hub import find_model
from tests.support.gguf_files import convert
from tests.support.llama import PlainLlama
from tests.support.server import Server

_REPLY = 16


def talk(server: Any, script: list[list[str]], system: str, history: dict[int, list[Any]]) -> Iterator[Timing]:
    """Round by round, each conversation adds its next question, and gets a reply."""
    for questions in script:
        for number, question in enumerate(questions):
            messages = history.setdefault(number, [{"role": "system", "content": system}])
            messages.append({"role": "user", "content": question})
            yield (timing := timed(server.http, messages, _REPLY, logit_bias=_BIAS))
            messages.append({"role": "assistant", "content": timing.text})


_BIAS = {2: -100, 655: 100}  # a reply of one word over and over: the same on both, and valid text on any weights


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a Llama checkpoint with SmolLM2's tokenizer; it is converted to GGUF")
    parser.add_argument("--llama-server", default="llama-server")
    parser.add_argument("--llama-args", default="", help="for both sides")
    parser.add_argument("--conversations", type=int, default=6)
    parser.add_argument("--system", type=int, default=1500, help="tokens")
    parser.add_argument("--turn", type=int, default=110, help="tokens that a turn adds, its reply included")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()

    prompts, count = Prompts(arguments.model), arguments.conversations
    system = prompts.words(arguments.system)
    script = [
        [f"{n}{prompts.words(arguments.turn - _REPLY - 11)}" for n in range(count)] for _ in range(arguments.turns + 1)
    ]
    context = -(-(arguments.system + arguments.turn * len(script) + 64) // 256) * 256
    flags = ["-np", "2", "-c", str(2 * context), *shlex.split(arguments.llama_args)]

    with tempfile.TemporaryDirectory() as folder:
        gguf = convert(find_model(arguments.model, ["*.json", "*.safetensors"]), Path(folder, "model.gguf"))
        ours = ("--llama-server", arguments.llama_server, "--llama-args", shlex.join(flags), "--cache-dir", folder)

        def start() -> tuple[Server, PlainLlama]:
            return Server(gguf, *ours), PlainLlama(arguments.llama_server, gguf, *flags, "-sps", 0, "--cache-ram", -1)

        histories: tuple[dict[int, list[Any]], ...] = ({}, {})
        preheat, plain = start()
        with preheat, plain:
            print(preheat.log)
            # Round by round in turns, since a machine's speed drifts.
            rounds: tuple[list[Timing], ...] = ([], [])
            for at in range(0, arguments.turns, 1 if count > 1 else 10):
                for server, history, own in zip((preheat, plain), histories, rounds, strict=True):
                    own += talk(server, script[:-1][at : at + (1 if count > 1 else 10)], system, history)
                    while server is preheat and settle(preheat) + settle(preheat) + settle(preheat) > 0.1:
                        pass
            ram = preheat.stats()["tiers"]["ram"]["bytes"]
            # What llama-server keeps for a conversation is its slot's state, as a save writes it.
            with PlainLlama(arguments.llama_server, gguf, *flags, "--slot-save-path", f"{folder}/") as sizer:
                timed(sizer.http, histories[1][0][:-1], _REPLY, logit_bias=_BIAS, id_slot=0)
                whole = sizer.http.post("/slots/0?action=save", json={"filename": "size"}).json()["n_written"] * count
        preheat, plain = start()
        with preheat, plain:
            restarted = [
                next(talk(server, script[-1:], system, own))
                for server, own in zip((preheat, plain), histories, strict=True)
            ]

    warm = [median(timing.first_token for timing in own[count:]) * 1000 for own in rounds]
    computed = [median(timing.prompt_tokens - timing.cached_tokens for timing in own[count:]) for own in rounds]
    after = [timing.first_token * 1000 for timing in restarted]
    print("| | preheat | llama-server | ratio |\n|---|--:|--:|--:|")
    for name, (a, b) in {
        "warm first token, ms": warm,
        "tokens computed in a warm turn": computed,
        "RAM to hold them all, MiB": (ram / 2**20, whole / 2**20),
        "first token after a restart, ms": after,
    }.items():
        print(f"| {name} | {a:,.1f} | {b:,.1f} | {a / b:.2f} |")


if __name__ == "__main__":
    main()
