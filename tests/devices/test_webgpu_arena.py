"""An arena's slices never overlap, and at published sizes they leave wgpu next to nothing to waste."""

from collections import defaultdict
from itertools import pairwise
from unittest.mock import patch

import pytest

from preheat.devices.webgpu.arena import Arena, allocate_equal_slices
from preheat.devices.webgpu.context import Context
from preheat.utils.units import GIB, MIB

WGPU_BLOCK = 256 * MIB


class UnbackedBuffer:
    """Stands for a buffer that is too large for a software adapter."""

    def __init__(self, size):
        self.size = size


@pytest.fixture(scope="module")
def large_context(adapter):
    context = Context(adapter)
    with patch.object(context, "binding_limit", 2 * GIB), patch.object(context, "allocate", UnbackedBuffer):
        yield context


def int4_sizes(*shapes):
    """Returns the bytes of these matrices' codes and scales, in groups of 128."""
    return [size for outputs, inputs in shapes for size in (outputs * inputs // 2, outputs * inputs // 64)]


def memory_taken(slices):
    """Checks the slices. Returns their large buffers' bytes, with a whole block for each that wgpu puts in one."""
    by_buffer = defaultdict(list)
    for each in slices:
        assert each.offset % 256 == 0
        by_buffer[each.buffer].append((each.offset, each.offset + each.size))
    for buffer, ranges in by_buffer.items():
        ranges.sort()
        assert all(end <= next_start for (_, end), (next_start, _) in pairwise(ranges))
        assert ranges[-1][1] <= buffer.size <= 2 * GIB
    large = sum(buffer.size for buffer in by_buffer if buffer.size > MIB * 32)
    return large + sum(WGPU_BLOCK - buffer.size for buffer in by_buffer if MIB * 32 < buffer.size < WGPU_BLOCK)


@pytest.mark.parametrize(
    "sizes",
    [
        [2 * GIB, 377 * MIB] * 2 + int4_sizes((34816, 5120), (5120, 17408), (16384, 5120), (5120, 6144)) * 64,
        [594 * MIB] * 2 + int4_sizes((5120, 2048), (2048, 4096), (128 * 1536, 2048), (128 * 2048, 768)) * 48,
        [1002 * MIB] * 2 + [48 * MIB, 32 * MIB, 224 * MIB, 112 * MIB] * 32,
    ],
    ids=["qwen3.5-27b", "qwen3-30b-a3b", "llama-8b"],
)
def test_a_model_takes_little_more_than_its_weights(large_context, sizes):
    arena = Arena(large_context, sum(sizes))
    slices = [arena.allocate(size) for size in sizes]
    assert [each.size for each in slices] == sizes
    assert memory_taken(slices) < 1.05 * sum(sizes)


@pytest.mark.parametrize("size", [97 * MIB + 4, 129 * MIB, 1100 * MIB])
def test_a_store_takes_little_more_than_its_layers(large_context, size):
    assert memory_taken(allocate_equal_slices(large_context, 32, size)) < 1.05 * 32 * size


def test_slices_beyond_the_estimate_get_buffers_of_their_own(large_context):
    arena = Arena(large_context, 4 * MIB)
    slices = [arena.allocate(2 * MIB) for _ in range(4)]
    assert [each.buffer.size // MIB for each in slices] == [4, 4, 2, 2]
    assert [each.offset // MIB for each in slices] == [0, 2, 0, 0]
