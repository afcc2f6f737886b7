"""Where a step's time goes: whole steps of each kind, with no server around them, and the share of each kernel."""

import argparse
import time
from array import array
from collections.abc import Sequence
from functools import partial
from statistics import median
from timeit import repeat

from preheat.backends.embedded.models import describe_model
from preheat.backends.embedded.weights import ModelWeights
from preheat.devices import open_device
from preheat.devices.base import MAX_SEQUENCES, SamplingStep, SequenceChunk
from preheat.devices.webgpu.context import Context
from preheat.devices.webgpu.device import GpuDevice
from preheat.devices.webgpu.native import Launch
from preheat.kv_layout import pages_for
from preheat.utils.hub import find_model

REPLAYS = 4
WARM_UP = 0.4  # seconds; an idle GPU has lowered its clocks


def kernel_times(context: Context, launches: Sequence[Launch]) -> dict[str, float]:
    """Milliseconds on the GPU: each kernel's launches, replayed by themselves."""
    by_kernel: dict[str, list[Launch]] = {}
    for launch in launches:
        by_kernel.setdefault(launch.pipeline.label, []).append(launch)
    return {name: replay(context, own * REPLAYS) * 1000 / REPLAYS for name, own in by_kernel.items()}


def replay(context: Context, launches: list[Launch]) -> float:
    commands = context.record(launches)
    context.read([])
    started = time.perf_counter()
    context.replay(commands)
    context.read([])
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", choices=["cpu", "gpu"], required=True)
    parser.add_argument("--context", type=int, default=8192, help="a multiple of 16")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    checkpoint = ModelWeights(find_model(arguments.model, ["config.json", "model*"]))
    device, model, context = open_device(arguments.device), describe_model(checkpoint.config), arguments.context
    model.load(checkpoint, device)
    prefix = array("I", range(pages_for(context)))
    store = device.store(model.shape, len(prefix) + MAX_SEQUENCES)
    greedy = SamplingStep(model.vocabulary, 0.0, 0, 1.0, 0.0, {}, 0.5)

    def streams(count: int, draw: SamplingStep = greedy) -> list[SequenceChunk]:
        return [SequenceChunk([5], context, prefix + array("I", [len(prefix) + at]), True, draw) for at in range(count)]

    # The heaviest come first, since they raise a GPU's clocks.
    steps = {
        f"the last {rows} tokens of a prompt": [SequenceChunk([5] * rows, context - rows, prefix, True, greedy)]
        for rows in (min(device.max_rows, context), 64)
    }
    steps["1 stream, top-k and top-p"] = streams(1, greedy._replace(temperature=1.0, top_k=20, top_p=0.9))
    steps |= {f"{count} streams": streams(count) for count in (MAX_SEQUENCES, 8, 1)}
    for name, spans in steps.items():
        model.forward(spans, store)
        launches = list(device.context.submitted) if isinstance(device, GpuDevice) else []
        warm = time.perf_counter() + WARM_UP
        while time.perf_counter() < warm:
            model.forward(spans, store)
        times = repeat(partial(model.forward, spans, store), number=1, repeat=arguments.rounds)
        print(f"{name:36}{median(times) * 1000:9.2f} ms")
        if isinstance(device, GpuDevice):
            kernels = kernel_times(device.context, launches)
            print(f"    {len(launches)} launches: " + ", ".join(f"{kernel} {ms:.2f}" for kernel, ms in kernels.items()))


if __name__ == "__main__":
    main()
