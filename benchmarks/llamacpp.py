"""preheat in front of llama-server, beside that llama-server alone, with the same model, slots and requests."""

import argparse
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
from preheat.backends.llamacpp.saver import MIN_IDLE_SECONDS
from preheat.utils.hub import find_model
from tests.support.gguf_files import convert
from tests.support.llama import PlainLlama
from tests.support.server import Server

_REPLY = 16
_BIAS = {2: -100, 655: 100}  # a reply of one word over and over: the same on both, and valid text on any weights


def talk(server: Any, script: list[list[str]], system: str, history: dict[int, list[Any]]) -> Iterator[Timing]:
    """Round by round, each conversation adds its next question, and gets a reply."""
    for questions in script:
        for number, question in enumerate(questions):
            messages = history.setdefault(number, [{"role": "system", "content": system}])
            messages.append({"role": "user", "content": question})
            yield (timing := timed(server.http, messages, _REPLY, logit_bias=_BIAS))
            messages.append({"role": "assistant", "content": timing.text})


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
        ours = (
            "--llama-server",
            arguments.llama_server,
            "--llama-args",
            shlex.join(flags),
            "--cache-dir",
            f"{folder}/kv",
        )

        def start(stack: ExitStack) -> dict[str, Any]:
            plain = (arguments.llama_server, gguf, *flags, "--cache-ram", -1)
            return {
                "preheat": stack.enter_context(Server(gguf, *ours)),
                "-sps 0": stack.enter_context(PlainLlama(*plain, "-sps", 0)),
                "default -sps": stack.enter_context(PlainLlama(*plain, "--slot-save-path", f"{folder}/")),
            }

        histories: defaultdict[str, dict[int, list[Any]]] = defaultdict(dict)
        turns: defaultdict[str, list[Timing]] = defaultdict(list)
        with ExitStack() as stack:
            servers = start(stack)
            print(servers["preheat"].log)
            # Several conversations go round by round in turns, since a machine's speed drifts. One goes back to back.
            for batch in [[questions] for questions in script[:-1]] if count > 1 else [script[:-1]]:
                for name, server in servers.items():
                    turns[name] += talk(server, batch, system, histories[name])
                    if name == "preheat":  # its idle saves must not slow the others down
                        time.sleep(MIN_IDLE_SECONDS)
                        settle(server)
            # What llama-server keeps for a conversation is its slot's state, as a save writes it.
            saves = (server.http.post(f"/slots/{n}?action=save", json={"filename": "size"}) for n in range(2))
            ram = dict.fromkeys(servers, max(save.json()["n_written"] for save in saves) * count)
            ram["preheat"] = servers["preheat"].stats()["tiers"]["ram"]["bytes"]
        with ExitStack() as stack:
            restarted = {
                name: next(talk(own, script[-1:], system, histories[name])) for name, own in start(stack).items()
            }

    rows = {
        "warm first token, ms": [median(t.first_token for t in own[count:]) * 1000 for own in turns.values()],
        "tokens computed in a warm turn": [
            median(t.prompt_tokens - t.cached_tokens for t in own[count:]) for own in turns.values()
        ],
        "RAM to hold them all, MiB": [size / 2**20 for size in ram.values()],
        "first token after a restart, ms": [timing.first_token * 1000 for timing in restarted.values()],
        "tokens computed after a restart": [t.prompt_tokens - t.cached_tokens for t in restarted.values()],
    }
    print(f"| | {' | '.join(turns)} | over the better |\n|---|--:|--:|--:|--:|")
    for name, values in rows.items():
        print(f"| {name} | {' | '.join(f'{value:,.1f}' for value in values)} | {values[0] / min(values[1:]):.2f} |")


if __name__ == "__main__":
    main()
