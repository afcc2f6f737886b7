"""Chooses how the matrix products and attention are cut into tiles on a card.

`python -m benchmarks.cuda_tiles` times the alternatives. Cards other than Hopper get tiles that fit in 99 KiB of shared
memory, which is the least that any supported card has.
"""

from typing import NamedTuple

from triton import cdiv, next_power_of_2

from preheat.devices.cuda.context import Card

MAX_SPLITS = 8
_REGISTERS = 1 << 16  # of one multiprocessor


class MatmulTiles(NamedTuple):
    """The shape of one program's work in kernels/matmul.py."""

    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    """Loads run this many blocks ahead of the arithmetic, each in shared memory of its own."""
    splits: int = 1
    uses_tma: bool = False
    flatten: bool = False

    def count(self, rows: int, outputs: int) -> int:
        """Returns how many tiles a result of this shape has."""
        return int(cdiv(rows, self.rows) * cdiv(outputs, self.outputs))


class AttentionTiles(NamedTuple):
    """The shape of one program's work in kernels/attention.py."""

    queries: int
    """Each query is one head of one row."""
    keys: int
    warps: int
    stages: int
    programs_per_multiprocessor: int
    """Keys are split until there are about this many."""
    mode: int = 0

    @property
    def registers(self) -> int:
        """Each thread may use this many registers, so that all the programs of a multiprocessor run at once."""
        return min(_REGISTERS // (self.programs_per_multiprocessor * self.warps * 32) // 8 * 8, 255)


def matmul_tiles(card: Card, rows: int, outputs: int, inputs: int) -> MatmulTiles:
    """Returns the tiles for a product. With few rows, it is bound by reading the weights, and else by arithmetic."""
    if rows > 256:
        if card.is_hopper:
            return MatmulTiles(128, 256, 64, warps=8, stages=3, uses_tma=True)
        return MatmulTiles(128, 128, 32, warps=4, stages=4)
    if rows <= 16:
        tiles = MatmulTiles(16, 64, 128, warps=4, stages=4)
    else:
        tiles = MatmulTiles(64, 64, 64, warps=4, stages=4)
    splits = 1
    while splits < MAX_SPLITS and tiles.count(rows, outputs) * splits < card.multiprocessors * 3 // 4:
        if inputs < 4 * splits * tiles.inputs:
            break
        splits *= 2
    return tiles._replace(splits=splits)


def attention_tiles(card: Card, queries: int, head_size: int) -> AttentionTiles:
    """Returns the tiles for a step that has at most so many queries for each KV head."""
    head_size = next_power_of_2(head_size)
    if head_size > 128:
        return AttentionTiles(16 if queries <= 16 else 64, 32, warps=4, stages=2, programs_per_multiprocessor=1)
    if queries <= 16:
        return AttentionTiles(16, 64, warps=4, stages=3, programs_per_multiprocessor=2)
    if queries <= 512 or not card.is_hopper:
        return AttentionTiles(64, 64, warps=4, stages=3, programs_per_multiprocessor=2)
    return AttentionTiles(128, 64, warps=8, stages=3, programs_per_multiprocessor=1)
