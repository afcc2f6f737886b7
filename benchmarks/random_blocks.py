"""Makes gigabytes of random weights at the speed of a copy, by repeating a block of them."""

import math
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

# This is prime, so that the rows of a matrix begin at different places in the block, and no two are equal.
BLOCK_LENGTH = 524_287


@cache
def normal_block(width: int = 1) -> NDArray[np.float32]:
    """Returns seeded standard normal values of the shape [BLOCK_LENGTH, width]."""
    return np.random.default_rng(0).standard_normal((BLOCK_LENGTH, width), np.float32)


def repeat_block(block: NDArray[Any], shape: tuple[int, ...], random: np.random.Generator) -> NDArray[Any]:
    """Fills an array with the block's rows, over and over from a random one on. Its last axis is cut into such rows."""
    rows = np.empty((math.prod(shape) // block.shape[1], block.shape[1]), block.dtype)
    first = random.integers(len(block))
    rotated = np.concatenate([block[first : first + len(rows)], block[: min(first, len(rows))]])
    for start in range(0, len(rows), len(rotated)):
        rows[start : start + len(rotated)] = rotated[: len(rows) - start]
    return rows.reshape(shape)
