"""Cold and warm first tokens, and the rates of prefill and decode, over HTTP. Medians of several rounds."""

import argparse
import time
from statistics import median

import numpy as np

from benchmarks.client import Prompts, timed
from preheat.backends.embedded.models.llama_config import LlamaConfig
from preheat.frontend.text_model import TEXT_FILES
from preheat.utils.hub import find_model, read_json
from tests.support.server import Server


class BareProducts:
    """The model's float32 matrix products alone, with one row of logits."""

    def __init__(self, model: str) -> None:
        config = LlamaConfig.read(read_json(find_model(model, TEXT_FILES) / "config.json"))
        shape, width, inner = config.shape, config.hidden_size, config.intermediate_size
        q_width, kv_width = shape.heads * shape.head_size, shape.kv_heads * shape.head_size
        layer = [(q_width + 2 * kv_width, width), (width, q_width), (2 * inner, width), (width, inner)]
        self._random = np.random.default_rng(0)
        self._layers = [self._random.random(size, np.float32) for size in layer * shape.layers]
        self._head = self._random.random((config.vocab_size, width), np.float32)

    def rate(self, rows: int, steps: int) -> float:
        """Tokens a second."""
        inputs = {n: self._random.random((rows, n), np.float32) for n in {w.shape[1] for w in self._layers}}
        start = time.perf_counter()
        for _ in range(steps):
            for weights in self._layers:
                inputs[weights.shape[1]] @ weights.T
            inputs[self._head.shape[1]][:1] @ self._head.T
        return rows * steps / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", choices=["cpu", "gpu"], required=True)
    parser.add_argument("--cached", type=int, default=2048, help="tokens that a warm request finds cached")
    parser.add_argument("--new", type=int, default=32, help="tokens that it adds")
    parser.add_argument("--context", type=int, default=1024, help="the prompt's length for prefill and decode")
    parser.add_argument("--decode", type=int, default=128, help="tokens to generate")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    prompts = Prompts(arguments.model)
    endless = dict.fromkeys(prompts.text.end_tokens, -100)
    cold, warm, repeat, long = [], [], [], []
    bare = BareProducts(arguments.model) if arguments.device == "cpu" else None
    bare_rates: dict[str, list[float]] = {"prefill": [], "decode": []}
    with Server(arguments.model, "--device", arguments.device) as server:
        print(server.log)
        for turn in range(arguments.rounds):
            first, second = prompts.branches(arguments.cached, arguments.new, 2)
            cold.append(timed(server.http, first, cache_salt=f"a{turn}"))
            warm.append(timed(server.http, second, cache_salt=f"a{turn}"))
            repeat.append(timed(server.http, second, cache_salt=f"a{turn}"))
            [messages] = prompts.branches(arguments.context - arguments.new, arguments.new, 1)
            long.append(timed(server.http, messages, arguments.decode, cache_salt=f"b{turn}", logit_bias=endless))
            if bare:  # in every round, since a machine's speed drifts
                bare_rates["decode"].append(bare.rate(1, arguments.decode))
                bare_rates["prefill"].append(bare.rate(arguments.context, 1))

    baseline = median(timing.first_token for timing in cold)
    for name, timings in (("cold", cold), ("warm", warm), ("repeat", repeat)):
        times = [timing.first_token for timing in timings]
        cached = "/".join(sorted({str(timing.cached_tokens) for timing in timings}))
        print(
            f"{name:8}first token {median(times) * 1000:8.1f} ms ({min(times) * 1000:.1f} to {max(times) * 1000:.1f})"
            f"  {baseline / median(times):6.1f}x  {cached} of {timings[0].prompt_tokens} tokens cached"
        )
    rates = {
        "prefill": median(timing.prompt_tokens / timing.first_token for timing in long),
        "decode": median(timing.decode_rate for timing in long),
    }
    for name, rate in rates.items():
        line = f"{name:8}{rate:9.1f} tokens/s at {arguments.context} tokens"
        if bare:
            line += f", {rate / median(bare_rates[name]):.2f} of NumPy's bare {median(bare_rates[name]):.1f}"
        print(line)


if __name__ == "__main__":
    main()
