"""Chooses how the matrix products and attention are cut into tiles on a card.

`python -m benchmarks.cuda_tiles` and `benchmarks.cuda_weight_tiles` time the alternatives. Cards other than Hopper get
tiles that fit in 99 KiB of shared memory, which is the least that any supported card has.
"""

from functools import lru_cache
from itertools import product
from math import inf
from typing import NamedTuple

from triton import cdiv

from preheat.devices.cuda.context import Card
from preheat.utils.units import MIB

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

    def count_for(self, rows: int, outputs: int) -> int:
        """Returns how many tiles a result of this shape has."""
        return int(cdiv(rows, self.rows) * cdiv(outputs, self.outputs))

    @property
    def constants(self) -> dict[str, object]:
        """Every product's kernel is launched with these."""
        sizes = {"ROWS": self.rows, "OUTPUTS": self.outputs, "INPUTS": self.inputs}
        return {**sizes, "num_warps": self.warps, "num_stages": self.stages}


class AttentionTiles(NamedTuple):
    """The shape of one program's work in kernels/attention.py."""

    queries: int
    """Each query is one head of one row."""
    keys: int
    warps: int
    stages: int
    programs_per_multiprocessor: int
    """Keys are split until there are about this many."""

    @property
    def registers(self) -> int:
        """Each thread may use this many registers, so that all the programs of a multiprocessor run at once."""
        return min(_REGISTERS // (self.programs_per_multiprocessor * self.warps * 32) // 8 * 8, 255)


class _Candidate(NamedTuple):
    """A shape of tile, with the microseconds that one program took on an H200. Only their ratios matter."""

    tiles: MatmulTiles
    for_1024_inputs: float
    to_start_and_store: float
    to_add_splits: float


_FEW_ROWS = MatmulTiles(16, 64, 128, warps=4, stages=6)
_CANDIDATES = (
    _Candidate(MatmulTiles(128, 256, 64, warps=8, stages=3), 11.3, 3.0, inf),
    _Candidate(MatmulTiles(128, 128, 64, warps=8, stages=5), 6.2, 2.0, 7.0),
    _Candidate(MatmulTiles(64, 128, 128, warps=4, stages=4), 4.2, 2.0, 6.0),
    _Candidate(MatmulTiles(64, 64, 128, warps=4, stages=5), 2.7, 1.7, 4.5),
    _Candidate(MatmulTiles(64, 32, 128, warps=4, stages=6), 2.1, 1.7, 2.5),
)
_SPLITS = (1, 2, 4)
MAX_SPLIT_TILES_PER_MULTIPROCESSOR = 8
"""No product with more tiles than this is split."""

# A product of quantized weights takes the first of these that has its rows, or else the last. Beside each is how many
# programs a multiprocessor should get, for which the inputs are split. The inputs are for 4-bit weights.
_PACKED_TILES = (
    (MatmulTiles(8, 128, 128, warps=2, stages=4), 12),
    (MatmulTiles(16, 128, 128, warps=2, stages=4), 5),
    (MatmulTiles(32, 128, 128, warps=4, stages=4), 3),
    (MatmulTiles(64, 128, 128, warps=8, stages=4), 1),
    (MatmulTiles(128, 128, 128, warps=8, stages=3), 1),
)
_TALL_PACKED_ROWS = 256  # Tiles of so many rows unpack each weight half as often, but fit only on Hopper, in 4 bits.
_MAX_PACKED_SPLITS = 16
_LEAST_BLOCKS_PER_SPLIT = 2
_LEAST_UNPACKED_ROWS = 640
_MAX_UNPACKED_BYTES = 448 * MIB  # Gemma 4 31B's gate and up projection fit.

MAX_UNGROUPED_ROWS = 8
"""Up to so many rows seldom have an expert in common, so each of them reads the weights of its own."""
_UNGROUPED_TILES = MatmulTiles(8, 32, 256, warps=2, stages=4)
# A grouped product takes the first of these that has twice an expert's average rows, or else the last.
_GROUPED_TILES = (
    MatmulTiles(8, 64, 256, warps=2, stages=3),
    MatmulTiles(16, 128, 128, warps=2, stages=4),
    MatmulTiles(32, 128, 128, warps=4, stages=3),
    MatmulTiles(64, 128, 128, warps=4, stages=3),
)


@lru_cache(maxsize=4096)
def matmul_tiles(card: Card, rows: int, outputs: int, inputs: int) -> MatmulTiles:
    """Returns the tiles for a product. They depend on the rows only as rounded up to 16, or to a multiple of 64."""
    if rows <= _FEW_ROWS.rows:
        # Reading the weights is all that takes time, and that is at full speed once most multiprocessors take part.
        count = _FEW_ROWS.count_for(rows, outputs)
        splits = next((splits for splits in _SPLITS if count * splits > card.multiprocessors * 0.7), _SPLITS[-1])
        tiles = _FEW_ROWS._replace(splits=splits)
    else:
        estimates = {}
        for candidate, splits in product(_CANDIDATES, _SPLITS):
            waves = cdiv(candidate.tiles.count_for(rows, outputs) * splits, card.multiprocessors)
            program = candidate.for_1024_inputs * inputs / splits / 1024 + candidate.to_start_and_store
            if splits == 1 or waves == 1:
                adding = candidate.to_add_splits if splits > 1 else 0
                estimates[candidate.tiles._replace(splits=splits)] = waves * program + adding
        tiles = min(estimates, key=estimates.__getitem__)
    if not card.is_hopper:
        return tiles._replace(inputs=tiles.inputs // 2)
    if tiles.rows == 128 and tiles.splits == 1:
        return tiles._replace(uses_tma=True, stages=max(tiles.stages, 4))
    return tiles


@lru_cache(maxsize=4096)
def packed_tiles(card: Card, rows: int, outputs: int, inputs: int, weight_bits: int) -> MatmulTiles:
    """Returns the tiles for a product of quantized weights."""
    tiles, programs = next((entry for entry in _PACKED_TILES if rows <= entry[0].rows), _PACKED_TILES[-1])
    tiles = for_weight_bits(card, tiles, weight_bits)
    if card.is_hopper and weight_bits == 4 and rows % _TALL_PACKED_ROWS == 0:
        tiles = tiles._replace(rows=_TALL_PACKED_ROWS)
    wanted_splits = programs * card.multiprocessors // tiles.count_for(rows, outputs)
    most_splits = min(inputs // (_LEAST_BLOCKS_PER_SPLIT * tiles.inputs), _MAX_PACKED_SPLITS)
    return tiles._replace(splits=max(min(wanted_splits, most_splits), 1))


def unpacking_bytes(card: Card) -> int:
    """Returns the size of the buffer into which matrices are unpacked. Slower tensor cores gain nothing from one."""
    return _MAX_UNPACKED_BYTES if card.is_hopper else 0


def is_worth_unpacking(card: Card, rows: int, outputs: int, inputs: int) -> bool:
    """Says whether to unpack a whole quantized matrix to float16 for one product, which can then use TMA."""
    return rows >= _LEAST_UNPACKED_ROWS and 2 * outputs * inputs <= unpacking_bytes(card)


def expert_tiles(card: Card, rows: int, rows_per_expert: float, weight_bits: int) -> MatmulTiles:
    """Returns the tiles for either product of a mixture, in which the average expert gets `rows_per_expert`."""
    if rows <= MAX_UNGROUPED_ROWS:
        return for_weight_bits(card, _UNGROUPED_TILES, weight_bits)
    tiles = next((tiles for tiles in _GROUPED_TILES if 2 * rows_per_expert <= tiles.rows), _GROUPED_TILES[-1])
    return for_weight_bits(card, tiles, weight_bits)


def for_weight_bits(card: Card, tiles: MatmulTiles, weight_bits: int) -> MatmulTiles:
    """Adapts tiles for 4-bit weights to wider ones, of which fewer fit in shared memory."""
    if weight_bits == 4:
        return tiles
    if weight_bits == 8 and tiles.warps == 8:
        # Triton loads scales ahead of the arithmetic only if each thread has two of them to copy.
        return tiles if card.is_hopper else tiles._replace(rows=64, inputs=tiles.inputs // 2, warps=4)
    return tiles._replace(inputs=tiles.inputs // 2)


# By whether the card is a Hopper and by the padded head size, these are for up to 16 queries, up to 512, and more.
# Hopper's for heads of 256 are timed. The others are about the largest that fit in shared memory and in registers.
_TILES_OF_LARGE_HEADS = {
    (True, 256): (AttentionTiles(16, 64, 4, 3, 1), AttentionTiles(128, 32, 8, 3, 1), AttentionTiles(128, 64, 8, 2, 1)),
    (True, 512): (AttentionTiles(16, 32, 8, 3, 1), AttentionTiles(64, 32, 8, 2, 1), AttentionTiles(64, 32, 8, 2, 1)),
    (False, 256): (AttentionTiles(16, 32, 4, 3, 1), AttentionTiles(64, 32, 4, 2, 1), AttentionTiles(64, 32, 4, 2, 1)),
    (False, 512): (AttentionTiles(16, 32, 8, 2, 1), AttentionTiles(32, 32, 8, 2, 1), AttentionTiles(32, 32, 8, 2, 1)),
}


def attention_tiles(card: Card, queries: int, head_size: int) -> AttentionTiles:
    """Returns the tiles for a step that has at most so many queries for each KV head."""
    if head_size > 128:
        for_few, for_some, for_many = _TILES_OF_LARGE_HEADS[card.is_hopper, 256 if head_size <= 256 else 512]
        return for_few if queries <= 16 else for_some if queries <= 512 else for_many
    height = 16 if queries <= 16 else 64
    keys = 64 if head_size <= 64 else 32
    if not card.is_hopper:
        return AttentionTiles(height, keys, warps=4, stages=3, programs_per_multiprocessor=2)
    if queries <= 16:
        return AttentionTiles(16, 64, warps=4, stages=3, programs_per_multiprocessor=2)
    if queries <= 32:
        return AttentionTiles(64, keys, warps=4, stages=3, programs_per_multiprocessor=3)
    if queries <= 512:
        return AttentionTiles(64, 2 * keys, warps=4, stages=3, programs_per_multiprocessor=2)
    if head_size <= 64:
        return AttentionTiles(128, 64, warps=4, stages=3, programs_per_multiprocessor=2)
    return AttentionTiles(128, 128, warps=8, stages=3, programs_per_multiprocessor=1)


DELTA_NET_BLOCK = 64
"""Chunked prefill takes this many tokens at once. It is a power of two."""
MAX_SHORT_CHUNK = 16
"""DeltaNet takes a chunk of up to this many tokens one token at a time."""


class DeltaNetTiles(NamedTuple):
    """The shape of the programs' work in kernels/delta_net.py."""

    scan_values: int
    """A program of `scan_blocks` takes this many of a memory's columns."""
    scan_warps: int
    scan_stages: int
    solve_warps: int = 4
    token_warps: int = 8
    token_registers: int = 128
    """With so few for each thread, a multiprocessor holds two programs of `scan_tokens`, and one can always load."""
    short_chunks_at_once: int = 32
    """The grid has room for so many chunks, and any others take turns. Even a program without work takes time."""
    long_chunks_at_once: int = 4


def delta_net_tiles(card: Card) -> DeltaNetTiles:
    if card.is_hopper:
        return DeltaNetTiles(scan_values=64, scan_warps=4, scan_stages=3)
    return DeltaNetTiles(scan_values=32, scan_warps=4, scan_stages=2)
