"""Times whole steps of each kind, with no server around them, and on a GPU the share of each kernel."""

import argparse
import time
import timeit
from array import array
from collections import Counter
from collections.abc import Callable, Sequence
from statistics import median

from benchmarks.devices import DEVICES
from preheat.backends.embedded.models import describe_model
from preheat.backends.embedded.runner import Runner
from preheat.backends.embedded.weights import ModelWeights
from preheat.devices import open_device
from preheat.devices.base import AnyDevice
from preheat.devices.batch import Batch, SamplingStep, SequenceChunk
from preheat.devices.webgpu.context import Context
from preheat.devices.webgpu.device import GpuDevice
from preheat.devices.webgpu.native import Launch
from preheat.kv_layout import pages_for
from preheat.utils.hub import find_model

KERNEL_REPEATS = 4
WARM_UP_SECONDS = 0.4  # An idle GPU has lowered its clocks.
TOKEN = 5  # Any token would do.


def kernel_milliseconds(context: Context, launches: Sequence[Launch]) -> dict[str, float]:
    """Returns each kernel's time on the GPU, measured by running its launches again by themselves."""
    by_kernel: dict[str, list[Launch]] = {}
    for launch in launches:
        by_kernel.setdefault(launch.pipeline.label, []).append(launch)
    return {
        name: seconds_on_gpu(context, kernel_launches * KERNEL_REPEATS) * 1000 / KERNEL_REPEATS
        for name, kernel_launches in by_kernel.items()
    }


def seconds_on_gpu(context: Context, launches: list[Launch]) -> float:
    """Times these launches on an idle GPU, without the time that recording them takes."""
    commands = context.finish(context.record(launches))
    context.read([])
    started = time.perf_counter()
    context.run(commands)
    context.read([])
    return time.perf_counter() - started


def profile_cuda(run_step: Callable[[], None]) -> dict[str, float]:
    """Returns each kernel's milliseconds in a step, from PyTorch's profiler.

    A kernel may start before the one ahead of it ends, and then waits, so it counts only from that one's end.
    """
    from torch.profiler import ProfilerActivity, profile

    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        for _ in range(KERNEL_REPEATS):
            run_step()
    on_card = [event for event in profiler.events() if event.device_type.name == "CUDA"]
    milliseconds: Counter[str] = Counter()
    last_end = 0.0
    for event in sorted(on_card, key=lambda event: event.time_range.end):
        microseconds = event.time_range.end - max(event.time_range.start, last_end)
        milliseconds[event.name.split(" (")[0][:24]] += microseconds / 1000 / KERNEL_REPEATS
        last_end = event.time_range.end
    return dict(milliseconds.most_common())


def steps_to_time(device: AnyDevice, vocabulary: int, context: int) -> dict[str, list[SequenceChunk]]:
    """Returns the chunks of each kind of step, by name. The heaviest come first, since they raise a GPU's clocks."""
    prefix = array("I", range(pages_for(context)))
    greedy = SamplingStep(vocabulary, uniform=0.5)

    def decodes(count: int, sampling: SamplingStep) -> list[SequenceChunk]:
        """Returns sequences that share the prefix, and have one page each after it."""
        page_tables = [prefix + array("I", [len(prefix) + number]) for number in range(count)]
        return [
            SequenceChunk([TOKEN], context, page_table, True, sampling, wants_hidden_state=False)
            for page_table in page_tables
        ]

    steps = {}
    for tokens in (min(device.max_batch_tokens, context), 64):
        chunk = SequenceChunk([TOKEN] * tokens, context - tokens, prefix, True, greedy)
        steps[f"the last {tokens} tokens of a prompt"] = [chunk]
    steps["1 stream, top-k and top-p"] = decodes(1, greedy._replace(temperature=1.0, top_k=20, top_p=0.9))
    for count in (64, 8, 1):
        steps[f"{count} streams"] = decodes(count, greedy)
    return steps


def report(name: str, chunks: list[SequenceChunk], runner: Runner, device: AnyDevice, rounds: int) -> None:
    """Prints the median time of one kind of step, and on a GPU its kernels' times."""

    def run_step() -> None:
        runner.run(Batch(chunks))

    run_step()  # This compiles the kernels.
    warm_at = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < warm_at:
        run_step()
    seconds = median(timeit.repeat(run_step, number=1, repeat=rounds))
    print(f"{name:36}{seconds * 1000:9.2f} ms")
    if device.name.startswith("cuda"):
        kernels = profile_cuda(run_step)
        print("    " + ", ".join(f"{kernel} {ms:.2f}" for kernel, ms in kernels.items() if ms >= 0.005))
    elif isinstance(device, GpuDevice):
        launches = list(device.context.submitted)
        kernels = kernel_milliseconds(device.context, launches)
        print(f"    {len(launches)} launches: " + ", ".join(f"{kernel} {ms:.2f}" for kernel, ms in kernels.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", choices=DEVICES, required=True)
    parser.add_argument("--context", type=int, default=8192, help="a multiple of 16")
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()

    weights = ModelWeights(find_model(arguments.model, ["config.json", "model*"]))
    device = open_device(arguments.device)
    model = describe_model(weights.config)
    model.load(weights, device)
    store = device.store(model.cache_spec, pages_for(arguments.context) + device.max_sequences)
    runner = Runner(model, device, store)
    for name, chunks in steps_to_time(device, model.vocabulary, arguments.context).items():
        report(name, chunks, runner, device, arguments.rounds)


if __name__ == "__main__":
    main()
