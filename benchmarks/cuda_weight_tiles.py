"""Times the tiles of the CUDA device's quantized products and mixtures of experts, for devices/cuda/tiling.py.

For each case it prints the time of the present choice, and of the fastest tiles. Tiles of all zeros stand for unpacking
the matrix first. With TRITON_INTERPRET=1 it runs each case once on the CPU, which only shows that it works.
"""

import argparse
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import product
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import torch
from triton import next_power_of_2

from benchmarks.cuda_tiles import ROTATED_BYTES, Launches, device, random_halves, sweep
from preheat.devices.base import Routing
from preheat.devices.cuda.experts import CudaExperts
from preheat.devices.cuda.kernels.packed import RUN_WORDS
from preheat.devices.cuda.tiling import MatmulTiles, expert_tiles, for_weight_bits, is_worth_unpacking, packed_tiles
from preheat.devices.cuda.weights import CudaMatrix, Packing
from preheat.devices.quantized import CodeFormat


class Scheme(NamedTuple):
    """Says how the weights are stored. Those with no format are in float16."""

    format: CodeFormat | None
    bits: int
    group_size: int = 0
    has_zeros: bool = False


SCHEMES = {
    "int4": Scheme("int4", 4, 32),
    "int4-zeros": Scheme("int4", 4, 32, has_zeros=True),
    "int8": Scheme("int8", 8, 128),
    "fp8": Scheme("fp8", 8, 128),
    "float16": Scheme(None, 16),
}
# These are the outputs and inputs of each linear layer.
DENSE_MODELS = {
    "qwen3.5-27b": {"qkv": (16384, 5120), "output": (5120, 6144), "gate and up": (34816, 5120), "down": (5120, 17408)},
    "tiny": {"gate and up": (64, 256)},
}
# These are the number of experts, how many a row goes to, the model's width, and an expert's.
MIXTURES = {
    "qwen3-30b-a3b": (128, 8, 2048, 768),
    "qwen3.5-35b-a3b": (256, 8, 2048, 512),
    "tiny-moe": (2, 1, 128, 128),
}
UNPACKED = MatmulTiles(0, 0, 0, 0, 0)


@lru_cache(maxsize=2)
def matrix_copies(scheme: Scheme, outputs: int, inputs: int, *, gated: bool) -> list[CudaMatrix]:
    """Returns random matrices, which are made on the card because that is far faster than loading them."""
    context = device().context
    words = inputs * scheme.bits // 32

    def random_matrix() -> CudaMatrix:
        if scheme.format is None:
            return CudaMatrix(random_halves(outputs, inputs), None, gated)
        codes = context.empty(words // RUN_WORDS.value, outputs, RUN_WORDS.value, dtype=torch.int32).random_()
        scales, zeros = random_halves(2, inputs // scheme.group_size, outputs)
        packing = Packing(scheme.format, inputs, scales, zeros if scheme.has_zeros else None, 16.0)
        return CudaMatrix(codes, None, gated, packing)

    copies = 1 if context.is_interpreted else max(ROTATED_BYTES // (4 * words * outputs), 2)
    return [random_matrix() for _ in range(copies)]


def tiles_of(heights: Sequence[int], shapes: Sequence[tuple[int, int, int, int]], scheme: str) -> list[MatmulTiles]:
    """Returns tiles of each number of rows and each shape: the outputs, inputs, warps and stages for 4-bit weights."""
    card, bits = device().context.card, SCHEMES[scheme].bits
    return [for_weight_bits(card, MatmulTiles(height, *shape), bits) for height, shape in product(heights, shapes)]


class QuantizedProduct(NamedTuple):
    """One linear layer with quantized weights, on so many rows."""

    layer: str
    rows: int
    outputs: int
    inputs: int
    scheme: str

    def chosen(self) -> MatmulTiles:
        sizes = (device().context.card, self.rows, self.outputs, self.inputs)
        return UNPACKED if is_worth_unpacking(*sizes) else packed_tiles(*sizes, SCHEMES[self.scheme].bits)

    def candidates(self) -> Iterator[MatmulTiles]:
        card = device().context.card
        heights = [128, 256] if self.rows > 128 else [max(next_power_of_2(self.rows), 8)]
        if self.rows <= 16:
            shapes = [(32, 256, 1, 3), (64, 256, 2, 3), (64, 256, 4, 4), (128, 128, 2, 4), (128, 256, 4, 3)]
        elif self.rows <= 128:
            shapes = [(64, 128, 4, 4), (128, 128, 4, 4), (128, 128, 8, 4)]
        else:
            shapes = [(128, 128, 8, 3)]
        programs_per_multiprocessor = [3, 6, 12] if self.rows <= 16 else [1, 2, 3]
        for tiles, programs in product(tiles_of(heights, shapes, self.scheme), programs_per_multiprocessor):
            splits = programs * card.multiprocessors // tiles.count_for(self.rows, self.outputs)
            yield tiles._replace(splits=max(min(splits, self.inputs // tiles.inputs, 16), 1))
        if self.rows > 128 and card.is_hopper:
            yield UNPACKED

    def launches(self, tiles: MatmulTiles) -> Launches:
        x = random_halves(self.rows, self.inputs)
        gated = self.layer == "gate and up"
        residual = random_halves(self.rows, self.outputs).float() if self.layer in ("output", "down") else None

        def launch(matrix: CudaMatrix) -> object:
            with (
                patch("preheat.devices.cuda.linear.packed_tiles", lambda *_: tiles),
                patch("preheat.devices.cuda.linear.is_worth_unpacking", lambda *_: tiles == UNPACKED),
            ):
                return device().linear(x, matrix, None, "silu" if gated else None, residual)

        matrices = matrix_copies(SCHEMES[self.scheme], self.outputs, self.inputs, gated=gated)
        return [partial(launch, matrix) for matrix in matrices]


class Mixture(NamedTuple):
    """One layer's experts with their routing, on so many rows, which choose among them at random."""

    model: str
    rows: int
    scheme: str

    def chosen(self) -> MatmulTiles:
        count, top_k, _, _ = MIXTURES[self.model]
        return expert_tiles(device().context.card, self.rows, self.rows * top_k / count, SCHEMES[self.scheme].bits)

    def candidates(self) -> list[MatmulTiles]:
        height = self.chosen().rows
        if height <= 16:
            shapes = [(16, 256, 1, 4), (32, 256, 2, 4), (32, 512, 2, 3), (64, 256, 2, 3), (128, 128, 2, 4)]
            return tiles_of([height], shapes, self.scheme)
        return tiles_of([height, 2 * height], [(128, 128, 4, 3), (128, 128, 8, 4), (256, 128, 8, 3)], self.scheme)

    def launches(self, tiles: MatmulTiles) -> Launches:
        count, top_k, width, inner_width = MIXTURES[self.model]
        gate_and_up = matrix_copies(SCHEMES[self.scheme], count * 2 * inner_width, width, gated=True)
        down = matrix_copies(SCHEMES[self.scheme], count * width, inner_width, gated=False)
        layers = [CudaExperts.of(device().context, *pair, count) for pair in zip(gate_and_up, down, strict=False)]
        x = random_halves(self.rows, width).float()

        def launch(experts: CudaExperts, logits: torch.Tensor) -> object:
            with patch("preheat.devices.cuda.experts.expert_tiles", lambda *_: tiles):
                return device().mix_experts(x, logits, experts, Routing(top_k, renormalizes=True), x)

        # Few rows read little of a layer, so they need several routings to get past the L2 cache.
        routings = [random_halves(self.rows, count).float() for _ in range(max(8 // self.rows, 1))]
        return [partial(launch, experts, logits) for logits, experts in product(routings, layers)]


def cases(arguments: argparse.Namespace) -> Iterator[QuantizedProduct | Mixture]:
    for model, scheme in product(arguments.models, arguments.weights):
        if model in MIXTURES:
            yield from (Mixture(model, rows, scheme) for rows in arguments.rows)
        else:
            for (layer, sizes), rows in product(DENSE_MODELS[model].items(), arguments.rows):
                yield QuantizedProduct(layer, rows, *sizes, scheme)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    models = [*DENSE_MODELS, *MIXTURES]
    parser.add_argument("--models", nargs="+", choices=models, default=["qwen3.5-27b", "qwen3-30b-a3b"])
    parser.add_argument("--weights", nargs="+", choices=SCHEMES, default=["int4"])
    parser.add_argument("--rows", nargs="+", type=int, default=[1, 64, 512, 2048])
    parser.add_argument("--json", type=Path, help="a file for every time")
    arguments = parser.parse_args()
    if "float16" in arguments.weights and not MIXTURES.keys() >= set(arguments.models):
        parser.error("float16 is for models with experts; benchmarks.cuda_tiles times dense products in it")
    sweep(cases(arguments), arguments.json)


if __name__ == "__main__":
    main()
