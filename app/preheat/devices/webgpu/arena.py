"""Packs long-lived data into a few large buffers.

wgpu puts every buffer of up to 256 MiB into a block of that size, and leaves gaps that add a third to a large model. A
buffer that is larger gets exactly its own memory.
"""

from dataclasses import dataclass

from preheat.devices.webgpu.context import Buffer, BufferSlice, Context
from preheat.utils.units import MIB

_WGPU_BLOCK_BYTES = 256 * MIB
_ALIGNMENT = 256  # No adapter needs more of a binding's offset.


@dataclass
class _Block:
    buffer: Buffer
    used: int = 0


class Arena:
    """Hands out slices of zero bytes. A buffer is freed once the arena and all the slices of it are gone.

    WebGPU lets one kernel bind several slices of a buffer only if it declares all of them read-only, or none.
    """

    def __init__(self, context: Context, expected_bytes: int = 0) -> None:
        """The buffers are sized to hold `expected_bytes` in all. Each slice beyond that gets a buffer of its own."""
        self.context = context
        self._expected_bytes = expected_bytes
        self._blocks: list[_Block] = []  # These were made for more than one slice.

    def allocate(self, size: int) -> BufferSlice:
        aligned_size = _aligned(size)
        block = next((block for block in self._blocks if block.used + size <= block.buffer.size), None)
        if block is None:
            block = _Block(self.context.allocate(self._next_buffer_size(size)))
            if block.buffer.size > size:
                self._blocks.append(block)
        allocated = BufferSlice(block.buffer, size, block.used)
        block.used += aligned_size
        self._expected_bytes -= aligned_size
        return allocated

    def _next_buffer_size(self, size: int) -> int:
        """Returns the size of a buffer that starts with a slice of this size, and that more like it would fill."""
        room = sum(block.buffer.size - block.used for block in self._blocks)
        unplaced_bytes = min(self._expected_bytes - room, self.context.binding_limit)
        if size > _WGPU_BLOCK_BYTES or unplaced_bytes < 2 * _aligned(size):
            return size
        return unplaced_bytes // _aligned(size) * _aligned(size)


def allocate_equal_slices(context: Context, count: int, size: int) -> list[BufferSlice]:
    """Returns so many slices of one size, which leave no gaps in their buffers."""
    arena = Arena(context, count * _aligned(size))
    return [arena.allocate(size) for _ in range(count)]


def _aligned(size: int) -> int:
    return size + -size % _ALIGNMENT
