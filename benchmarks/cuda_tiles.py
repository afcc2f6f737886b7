"""Times the ways to cut the CUDA device's kernels into tiles, for devices/cuda/tiling.py.

For each case it prints the time of the present choice, of cuBLAS where that can do the same, and of the fastest tiles.
benchmarks/cuda_weight_tiles.py does the same for quantized weights and for experts.
"""

import argparse
import json
import multiprocessing
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple, Protocol
from unittest.mock import patch

import torch

from benchmarks.random_model import HEADS, KV_HEADS, SHAPES
from preheat.devices.base import DeltaNetWeights, Norm
from preheat.devices.batch import Batch, SequenceChunk
from preheat.devices.cuda.context import open_context
from preheat.devices.cuda.device import CudaDevice
from preheat.devices.cuda.tiling import (
    AttentionTiles,
    DeltaNetTiles,
    MatmulTiles,
    attention_tiles,
    delta_net_tiles,
    matmul_tiles,
)
from preheat.devices.cuda.weights import CudaMatrix
from preheat.errors import DeviceError
from preheat.kv_layout import pages_for
from preheat.kv_spec import AttentionSpec, CacheSpec, DeltaNetSpec
from preheat.rope import Rope

CONTEXT = 8192
ROTATED_BYTES = 200 << 20  # Launches take turns with so much data, which the L2 cache cannot hold.
ATTENTION_LAYERS = 12

Launches = list[Callable[[], object]]


@cache
def device() -> CudaDevice:
    return CudaDevice(open_context())


def random_halves(*shape: int) -> torch.Tensor:
    """Returns random values, since a card multiplies zeros faster."""
    return torch.randn(shape, device=device().context.location, dtype=torch.float16) * 0.05


@cache
def weight_copies(outputs: int, inputs: int) -> list[torch.Tensor]:
    return [random_halves(outputs, inputs) for _ in range(max(ROTATED_BYTES // (2 * outputs * inputs), 2))]


class Product(NamedTuple):
    """One linear layer, on so many rows."""

    layer: str
    rows: int
    outputs: int
    inputs: int

    def chosen(self) -> MatmulTiles:
        return matmul_tiles(device().context.card, self.rows, self.outputs, self.inputs)

    def candidates(self) -> Iterator[MatmulTiles]:
        card = device().context.card
        shapes = [(16, 32, 256, 4, 4), (16, 64, 128, 4, 6), (16, 128, 128, 4, 4)]
        if self.rows > 16:
            shapes = [(64, 32, 128, 4, 6), (64, 64, 128, 4, 5), (64, 128, 128, 4, 4)] if self.rows <= 512 else []
            shapes += [(128, 128, 64, 8, 5), (128, 256, 64, 8, 3), (128, 256, 64, 8, 4)] if self.rows > 64 else []
        for shape, splits in product(shapes, [1, 2, 4]):
            tiles = MatmulTiles(*shape, splits=splits)
            if not card.is_hopper:
                tiles = tiles._replace(inputs=tiles.inputs // 2)
            if splits == 1 or tiles.count_for(self.rows, self.outputs) * splits <= 2 * card.multiprocessors:
                yield tiles
            if card.is_hopper and splits == 1 and tiles.rows == 128:
                yield tiles._replace(uses_tma=True)

    def launches(self, tiles: MatmulTiles | None) -> Launches:
        """Returns launches with these tiles, or else of cuBLAS's bare product, with no activation or residual."""
        x = random_halves(self.rows, self.inputs)
        gated = self.layer == "gate and up"
        residual = random_halves(self.rows, self.outputs).float() if self.layer in ("output", "down") else None

        def launch(weights: torch.Tensor) -> object:
            if tiles is None:
                return x @ weights.T
            with patch("preheat.devices.cuda.linear.matmul_tiles", lambda *_: tiles):
                return device().linear(x, CudaMatrix(weights, None, gated), None, "silu" if gated else None, residual)

        return [lambda weights=weights: launch(weights) for weights in weight_copies(self.outputs, self.inputs)]


class Attention(NamedTuple):
    """One attention layer, with RoPE and the merge, for sequences that each have so many new tokens."""

    head_size: int
    sequences: int
    tokens: int
    shared: bool
    """The sequences share their context, or else each has a quarter of its length."""
    heads: int = HEADS
    kv_heads: int = KV_HEADS

    def chosen(self) -> AttentionTiles:
        return attention_tiles(device().context.card, self._queries, self.head_size)

    @property
    def _queries(self) -> int:
        return self.sequences * self.tokens * self.heads // self.kv_heads

    def candidates(self) -> Iterator[AttentionTiles]:
        heights = [(16, 4)] if self._queries <= 16 else [(64, 4), (128, 4), (128, 8)]
        for (queries, warps), keys, programs in product(heights, [32, 64, 128], [1, 2, 3]):
            sums_fit_registers = programs * queries * self.head_size <= 128 * 256
            if sums_fit_registers and programs * warps <= 16 and programs * keys * self.head_size <= 16384:
                for stages in [2, 3] if self.head_size > 128 else [3]:
                    yield AttentionTiles(queries, keys, warps, stages, programs)

    def launches(self, tiles: AttentionTiles) -> Launches:
        spec = AttentionSpec(self.heads, self.kv_heads, self.head_size, rope=Rope())
        start = CONTEXT if self.shared else CONTEXT // 4
        if self.tokens > 64:
            start = (CONTEXT - self.tokens) // 2  # as in the average chunk of a prompt
        pages = iter(torch.randperm(pages_for(9 * CONTEXT)).tolist())
        prefix = [next(pages) for _ in range(pages_for(start))] if self.shared else []
        own_pages = pages_for(start + self.tokens) - len(prefix)
        tables = [prefix + [next(pages) for _ in range(own_pages)] for _ in range(self.sequences)]
        batch = Batch([SequenceChunk([0] * self.tokens, start, table, False) for table in tables])
        with patch("preheat.devices.cuda.plan.attention_tiles", lambda *_: tiles):
            store = device().store(CacheSpec((spec,) * ATTENTION_LAYERS), pages_for(9 * CONTEXT))
            step = store.begin_step(batch)
        store.kv.normal_()
        qkv = torch.randn(len(batch.tokens), spec.query_width + 2 * spec.kv_width, device="cuda")
        return [lambda layer=layer: step.attention(qkv, layer) for layer in range(ATTENTION_LAYERS)]


class Recurrence(NamedTuple):
    """One DeltaNet layer of Qwen3.5-27B, for sequences that each have so many new tokens."""

    sequences: int
    tokens: int

    def chosen(self) -> DeltaNetTiles:
        return delta_net_tiles(device().context.card)

    def candidates(self) -> Iterator[DeltaNetTiles]:
        chosen = self.chosen()
        if self.tokens == 1:
            for warps, registers in [(4, 255), (8, 128), (8, 255), (16, 64), (16, 128)]:
                yield chosen._replace(token_warps=warps, token_registers=registers)
        else:
            yield chosen._replace(solve_warps=8)
            for (values, warps), stages in product([(16, 4), (32, 4), (64, 4), (128, 8)], [2, 3]):
                yield chosen._replace(scan_values=values, scan_warps=warps, scan_stages=stages)

    def launches(self, tiles: DeltaNetTiles) -> Launches:
        spec = DeltaNetSpec(taps=4, key_heads=16, value_heads=48, key_size=128, value_size=128)
        layers = max(ROTATED_BYTES // (self.sequences * spec.state_bytes), 2)
        with patch("preheat.devices.cuda.delta_net.delta_net_tiles", lambda _: tiles):
            store = device().store(CacheSpec((*[spec] * layers, AttentionSpec(1, 1, 16))), 1, self.sequences)
        chunk = SequenceChunk([0] * self.tokens, 0, [0] * pages_for(self.tokens), False)
        step = store.begin_step(Batch([chunk._replace(state_index=index) for index in range(self.sequences)]))
        inputs = random_halves(self.sequences * self.tokens, spec.convolved_width + spec.value_width).float()
        gates = random_halves(len(inputs), 2 * spec.value_heads).float()
        taps, decay = random_halves(spec.taps, spec.convolved_width), random_halves(2, spec.value_heads).abs()
        weights = DeltaNetWeights(taps.float(), decay.float(), Norm(random_halves(spec.value_size).float(), 1e-6))
        return [lambda layer=layer: step.delta_net(inputs, gates, layer, weights) for layer in range(layers)]


class Case(Protocol):
    """One operation at one size. It is a named tuple, whose fields label its results."""

    def __iter__(self) -> Iterator[object]: ...

    def chosen(self) -> Any: ...

    def candidates(self) -> Iterable[Any]: ...

    def launches(self, tiles: Any) -> Launches: ...


def cases(arguments: argparse.Namespace) -> Iterator[Case]:
    if arguments.hybrid:
        for sequences, tokens in [(1, 1), (8, 1), (1, 64), (1, 2048)]:
            yield Recurrence(sequences, tokens)
            yield Attention(256, sequences, tokens, shared=True, heads=24, kv_heads=4)
    for name in arguments.shapes:
        _, width, mlp_width = SHAPES[name]
        layers = {
            "qkv": (width + 2 * width // HEADS * KV_HEADS, width),
            "output": (width, width),
            "gate and up": (2 * mlp_width, width),
            "down": (width, mlp_width),
        }
        for rows, (layer, sizes) in product(arguments.rows, layers.items()):
            yield Product(layer, rows, *sizes)
        if not arguments.no_attention:
            for batch in [(1, 1, True), (8, 1, True), (64, 1, True), (32, 1, False), (1, 64, True), (1, 2048, True)]:
                yield Attention(width // HEADS, *batch)


def compile_ahead(case: Case, tiles: MatmulTiles | AttentionTiles | DeltaNetTiles) -> None:
    """Fills Triton's cache on disk, in one of many processes."""
    with suppress(DeviceError):
        case.launches(tiles)[0]()
    torch.cuda.empty_cache()


def microseconds(launches: Launches) -> float:
    """Returns the time of one launch among others in a graph, or infinity if its tiles do not fit the card."""
    try:
        launches[0]()
    except DeviceError:
        return float("inf")
    context = device().context
    if context.is_interpreted:
        return 0.0
    replay = context.capture(lambda: [launch() for launch in launches * 2], context.new_graph_memory())
    times = []
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        replay()
        start.record()
        replay()
        end.record()
        end.synchronize()
        times.append(1000 * start.elapsed_time(end) / (2 * len(launches)))
    return sorted(times)[2]


def sweep(all_cases: Iterable[Case], json_path: Path | None) -> None:
    """Times each case with each of its tiles, and prints the fastest."""
    trials = {case: list(dict.fromkeys([case.chosen(), *case.candidates()])) for case in all_cases}
    kernels = {}
    for case, candidates in trials.items():
        compiled_in: object = case._replace(rows=0) if isinstance(case, Product) else case
        if isinstance(case, Attention):
            compiled_in = case._replace(sequences=0, tokens=0, shared=False)
        kernels |= {(compiled_in, tiles): (case, tiles) for tiles in candidates}
    if not device().context.is_interpreted:
        print(f"Compiling {len(kernels)} kernels", flush=True)
        with multiprocessing.get_context("spawn").Pool(min(os.cpu_count() or 1, 14)) as pool:
            pool.starmap(compile_ahead, reversed(kernels.values()), chunksize=1)

    results = {}
    for case, candidates in trials.items():
        times = {tiles: microseconds(case.launches(tiles)) for tiles in candidates}
        line = f"{tuple(case)}: {times[case.chosen()]:.1f} us"
        if isinstance(case, Product):
            line += f", cuBLAS {microseconds(case.launches(None)):.1f}"
        fastest = sorted(times, key=times.__getitem__)[:3]
        print(line + "".join(f"; {tuple(map(int, tiles))} {times[tiles]:.1f}" for tiles in fastest), flush=True)
        results[str(tuple(case))] = [(*tiles, time) for tiles, time in times.items()]
        if json_path:
            json_path.write_text(json.dumps(results))
        torch.cuda.empty_cache()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", choices=SHAPES, default=["1b", "8b"])
    parser.add_argument("--rows", nargs="*", type=int, default=[8, 64, 128, 256, 512, 2048])
    parser.add_argument("--no-attention", action="store_true")
    parser.add_argument("--hybrid", action="store_true", help="time Qwen3.5-27B's DeltaNet and attention too")
    parser.add_argument("--json", type=Path, help="a file for every time")
    arguments = parser.parse_args()
    sweep(cases(arguments), arguments.json)


if __name__ == "__main__":
    main()
