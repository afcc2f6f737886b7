"""Measures the time to a cold and a warm first token, and the rates of prefill and decode, over HTTP.

Each figure is the median of several rounds.
"""

import argparse
import time
from statistics import median

import numpy as np

from benchmarks.client import Prompts, Timing, timed
from benchmarks.devices import DEVICES
from preheat.backends.embedded.models import describe_model
from preheat.frontend.text_model import TEXT_FILES
from preheat.utils.hub import find_model, read_json
from tests.support.server import Server


class BareProducts:
    """Times only a model's float32 matrix products in NumPy, as the baseline for the CPU device.

    The weights are random, and a step computes one row of logits, as the engine does.
    """

    def __init__(self, model: str) -> None:
        config = describe_model(read_json(find_model(model, TEXT_FILES) / "config.json")).config
        shape = config.shape
        width = config.hidden_size
        mlp_width = config.intermediate_size
        q_width = shape.heads * shape.head_size
        kv_width = shape.kv_heads * shape.head_size
        layer_sizes = [
            (q_width + 2 * kv_width, width),  # queries, keys and values
            (width, q_width),  # the attention's output
            (2 * mlp_width, width),  # the MLP's gate and up projections
            (width, mlp_width),  # its down projection
        ]
        self._random = np.random.default_rng(0)
        self._matrices = [self._random.random(size, np.float32) for size in layer_sizes * shape.layers]
        self._head = self._random.random((config.vocab_size, width), np.float32)

    def rate(self, rows: int, steps: int) -> float:
        """Returns the tokens a second of `steps` forward passes of `rows` tokens each."""
        widths = {weights.shape[1] for weights in self._matrices}
        inputs = {width: self._random.random((rows, width), np.float32) for width in widths}
        start = time.perf_counter()
        for _ in range(steps):
            for weights in self._matrices:
                inputs[weights.shape[1]] @ weights.T
            inputs[self._head.shape[1]][:1] @ self._head.T
        return rows * steps / (time.perf_counter() - start)


def print_first_tokens(name: str, timings: list[Timing], cold_seconds: float) -> None:
    """Prints the median and range of the times to a first token, the speed-up over a cold one, and the cache hits."""
    seconds = [timing.first_token for timing in timings]
    extremes = f"{min(seconds) * 1000:.1f} to {max(seconds) * 1000:.1f}"
    cached = "/".join(sorted({str(timing.cached_tokens) for timing in timings}))
    print(
        f"{name:8}first token {median(seconds) * 1000:8.1f} ms ({extremes})"
        f"  {cold_seconds / median(seconds):6.1f}x  {cached} of {timings[0].prompt_tokens} tokens cached"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", choices=DEVICES, required=True)
    parser.add_argument("--cached", type=int, default=2048, help="tokens that a warm request finds cached")
    parser.add_argument("--new", type=int, default=32, help="tokens that it adds")
    parser.add_argument("--context", type=int, default=1024, help="the prompt's length for prefill and decode")
    parser.add_argument("--decode", type=int, default=128, help="tokens to generate")
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    prompts = Prompts(arguments.model)
    never_end = dict.fromkeys(prompts.text.end_tokens, -100)
    cold, warm, repeat, generations = [], [], [], []
    bare = BareProducts(arguments.model) if arguments.device == "cpu" else None
    bare_rates: dict[str, list[float]] = {"prefill": [], "decode": []}
    with Server(arguments.model, "--device", arguments.device) as server:
        print(server.log)
        for number in range(arguments.rounds):
            # A new salt makes a prompt cold to its first token, since it then shares not even the template's opening.
            first, second = prompts.branches(arguments.cached, arguments.new, 2)
            cold.append(timed(server.http, first, cache_salt=f"a{number}"))
            warm.append(timed(server.http, second, cache_salt=f"a{number}"))
            repeat.append(timed(server.http, second, cache_salt=f"a{number}"))

            [messages] = prompts.branches(arguments.context - arguments.new, arguments.new, 1)
            timing = timed(server.http, messages, arguments.decode, cache_salt=f"b{number}", logit_bias=never_end)
            generations.append(timing)

            if bare:  # the baseline is measured in every round, since a machine's speed drifts
                bare_rates["decode"].append(bare.rate(1, arguments.decode))
                bare_rates["prefill"].append(bare.rate(arguments.context, 1))

    cold_seconds = median(timing.first_token for timing in cold)
    for name, timings in (("cold", cold), ("warm", warm), ("repeat", repeat)):
        print_first_tokens(name, timings, cold_seconds)
    rates = {
        "prefill": median(timing.prompt_tokens / timing.first_token for timing in generations),
        "decode": median(timing.decode_rate for timing in generations),
    }
    for name, rate in rates.items():
        line = f"{name:8}{rate:9.1f} tokens/s at {arguments.context} tokens"
        if bare:
            line += f", {rate / median(bare_rates[name]):.2f} of NumPy's bare {median(bare_rates[name]):.1f}"
        print(line)


if __name__ == "__main__":
    main()
