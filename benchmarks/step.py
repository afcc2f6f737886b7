"""Times whole steps of each kind, with no server around them.

On a GPU it also gives each kernel's time, and each kind of work's time beside the least that the card could take.
"""

import argparse
import random
import re
import time
import timeit
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from statistics import median

import numpy as np

from benchmarks.bare_model import LAYERS_HELP, BareModel, open_weights
from benchmarks.devices import DEVICES
from benchmarks.roofline import ATTENTION, DELTA_NET, EXPERTS, PRODUCTS, Peaks, Roofline, published_peaks
from preheat.devices import open_device
from preheat.devices.base import AnyDevice
from preheat.devices.batch import Batch, SamplingStep, SequenceChunk
from preheat.devices.webgpu.context import Context
from preheat.devices.webgpu.device import GpuDevice
from preheat.devices.webgpu.native import Launch
from preheat.kv_layout import pages_for

KERNEL_REPEATS = 4
WARM_UP_SECONDS = 0.4  # An idle GPU has lowered its clocks.
# A kernel does the first kind of work whose pattern is in its name.
KERNEL_KINDS = {
    EXPERTS: "expert|route|choice|grouped",
    DELTA_NET: "delta|convolve_heads|roll_buffers|scan_|solve_|gate_blocks",
    ATTENTION: "attend|attention|merge_splits|_cache",
    PRODUCTS: "matmul|matvec|unpack|finish",
    "other": "",
}


def kernel_milliseconds(context: Context, launches: Sequence[Launch]) -> dict[str, float]:
    """Returns each kernel's time on the GPU, measured by running its launches again by themselves."""
    by_kernel: dict[str, list[Launch]] = {}
    for name, launch in zip(_kernel_names(launches), launches, strict=True):
        by_kernel.setdefault(name, []).append(launch)
    return {
        name: seconds_on_gpu(context, kernel_launches * KERNEL_REPEATS) * 1000 / KERNEL_REPEATS
        for name, kernel_launches in by_kernel.items()
    }


def _kernel_names(launches: Sequence[Launch]) -> list[str]:
    """Names each launch's kernel. A mixture's count as one, since its products do only the work that routing left."""
    names = []
    is_in_mixture = False
    for launch in launches:
        name = launch.pipeline.label
        is_in_mixture |= name == "route_experts"
        names.append("mixture of experts" if is_in_mixture else name)
        is_in_mixture &= name != "sum_experts"
    return names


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


def steps_to_time(bare: BareModel, context: int, prompts: list[int], streams: list[int]) -> dict[str, Batch]:
    """Returns each kind of step, by name. The heaviest come first, since they raise a GPU's clocks."""
    prefix = range(pages_for(context))
    vocabulary = range(bare.model.vocabulary)
    greedy = SamplingStep(len(vocabulary), uniform=0.5)
    tokens = random.Random(0)  # Equal tokens would all go to the same experts.

    def decodes(count: int, sampling: SamplingStep) -> list[SequenceChunk]:
        """Returns sequences that share the prefix, and have one page each after it."""
        page_tables = [[*prefix, len(prefix) + sequence] for sequence in range(count)]
        chunks = [
            bare.chunk([tokens.choice(vocabulary)], context, page_table, sequence)
            for sequence, page_table in enumerate(page_tables)
        ]
        return [chunk._replace(sampling=sampling, wants_hidden_state=False) for chunk in chunks]

    steps = {}
    for count in prompts:
        chunk = bare.chunk(tokens.choices(vocabulary, k=count), context - count, prefix)
        steps[f"the last {count} tokens of a prompt"] = [chunk._replace(sampling=greedy)]
    if 1 in streams:
        steps["1 stream, top-k and top-p"] = decodes(1, greedy._replace(temperature=1.0, top_k=20, top_p=0.9))
    for count in streams:
        steps[f"{count} streams"] = decodes(count, greedy)
    return {name: Batch(chunks) for name, chunks in steps.items()}


def report_head(bare: BareModel, rounds: int) -> None:
    """Prints the time of the head alone, which is much of a step when only a few layers run."""
    hidden_states = np.array(bare.runner.run(Batch([bare.chunk([0], 0, [0])])).last_hidden_states)
    seconds = median(timeit.repeat(partial(bare.runner.logits, hidden_states), number=1, repeat=rounds))
    print(f"{'the head, for 1 row, with copies':36}{seconds * 1000:9.2f} ms")


def report(name: str, run_step: Callable[[], None], device: AnyDevice, rounds: int, limits: dict[str, float]) -> None:
    """Prints the median time of one kind of step, and on a GPU its kernels' times. `limits` are by kind of work."""
    run_step()  # This compiles the kernels.
    warm_at = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < warm_at:
        run_step()
    seconds = median(timeit.repeat(run_step, number=1, repeat=rounds))
    print(f"{name:36}{seconds * 1000:9.2f} ms" + (f", limit {sum(limits.values()):.2f}" if limits else ""))
    if device.name.startswith("cuda"):
        print_kernels(profile_cuda(run_step), limits)
    elif isinstance(device, GpuDevice):
        launches = list(device.context.submitted)
        print(f"    {len(launches)} launches")
        print_kernels(kernel_milliseconds(device.context, launches), limits)


def print_kernels(milliseconds: dict[str, float], limits: dict[str, float]) -> None:
    """Prints a line for each kind of work, with its kernels."""
    by_kind: dict[str, dict[str, float]] = {}
    for kernel, kernel_ms in milliseconds.items():
        kind = next(kind for kind, pattern in KERNEL_KINDS.items() if re.search(pattern, kernel))
        by_kind.setdefault(kind, {})[kernel] = kernel_ms
    for kind, kernels in by_kind.items():
        limit = f", limit {limits[kind]:.2f}" if kind in limits else ""
        shown = ", ".join(f"{kernel} {ms:.2f}" for kernel, ms in kernels.items() if ms >= 0.005)
        print(f"    {kind} {sum(kernels.values()):.2f}{limit}: {shown}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", choices=DEVICES, required=True)
    parser.add_argument("--layers", type=int, help=LAYERS_HELP)
    parser.add_argument("--context", type=int, default=8192, help="a multiple of 16")
    parser.add_argument("--prompts", nargs="*", type=int, help="tokens in a step; by default, the most and 64")
    parser.add_argument("--streams", nargs="*", type=int, default=[64, 8, 1], help="sequences in a step of decode")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--peaks", nargs=2, type=float, metavar=("TB/S", "TFLOP/S"), help="for the limits, if not an H100's or H200's"
    )
    arguments = parser.parse_args()

    device = open_device(arguments.device)
    longest = min(device.max_batch_tokens, arguments.context)
    prompts = [longest, 64] if arguments.prompts is None else arguments.prompts
    sequences = max(arguments.streams, default=1)
    if max(prompts, default=0) > longest or sequences > device.max_sequences:
        parser.error(f"a step has at most {longest} tokens and {device.max_sequences} streams here")
    weights = open_weights(arguments.model, arguments.layers)
    bare = BareModel.load(weights, device, pages_for(arguments.context) + sequences, sequences)
    roofline = Roofline(weights, bare.model.cache_spec)
    peaks = Peaks(*arguments.peaks) if arguments.peaks else published_peaks(device.name)
    for name, batch in steps_to_time(bare, arguments.context, prompts, arguments.streams).items():
        limits = {kind: work.milliseconds(peaks) for kind, work in roofline.work(batch).items()} if peaks else {}
        # A new batch each time, since a batch keeps what is computed from it.
        report(name, lambda batch=batch: bare.runner.run(Batch(batch.chunks)), device, arguments.rounds, limits)
    report_head(bare, arguments.rounds)


if __name__ == "__main__":
    main()
