"""The GPU buffers that hold recurrent states, and the copies within them, out of them and into them."""

from collections.abc import Callable

import numpy as np

from preheat.devices.base import Bytes
from preheat.devices.uniform import UniformSpec
from preheat.devices.webgpu.arena import allocate_equal_slices
from preheat.devices.webgpu.context import BufferSlice, Context
from preheat.devices.webgpu.native import Copy
from preheat.utils.units import MIB

_MAX_TRANSFER_BYTES = 32 * MIB  # to or from the host
_UPLOAD_PART_BYTES = MIB  # Several threads share an upload, in parts of this size.


class RecurrentStates:
    """Holds a slice of a buffer for each recurrent layer, with that layer's part of every state.

    States move by buffer copies, which a recording of a step's launches never includes.
    """

    def __init__(self, context: Context, shape: UniformSpec, max_states: int) -> None:
        self._context = context
        self._state_bytes = shape.spec.state_bytes
        self._layer_bytes = layer_bytes = shape.recurrent.state_bytes if shape.recurrent else 0
        self._zeros = context.allocate(layer_bytes)
        self._in_transit = context.allocate(layer_bytes)
        self.count = min(max_states, context.binding_limit // layer_bytes) if layer_bytes else max_states
        slices = allocate_equal_slices(context, len(shape.spec.state_layers), self.count * layer_bytes)
        self.by_layer = dict(zip(shape.spec.state_layers, slices, strict=True))
        """These are the slices, by their layer's index in the model."""

    def zero(self, state_index: int) -> None:
        parts = self._slices(state_index, 0, self._state_bytes)
        self._context.submit([Copy(self._zeros, part.size, 0, part.buffer, part.offset) for part in parts])

    def copy(self, source: int, target: int) -> None:
        """Takes each layer through a second buffer, since WebGPU has no copy within one."""
        copies = []
        for buffer, _, layer_offset in self.by_layer.values():
            copies.append(Copy(buffer, self._layer_bytes, layer_offset + self._offset(source), self._in_transit, 0))
            copies.append(Copy(self._in_transit, self._layer_bytes, 0, buffer, layer_offset + self._offset(target)))
        self._context.submit(copies)

    def read(self, state_index: int, start: int, stop: int) -> Callable[[], Bytes]:
        """Queues copies into staging buffers. Only the function that it returns waits for them."""
        waits = {}
        for first in range(start, stop, _MAX_TRANSFER_BYTES):
            sources = self._slices(state_index, first, min(first + _MAX_TRANSFER_BYTES, stop))
            waits[first - start] = self._context.start_read(sources)

        def collect() -> Bytes:
            data = np.empty(stop - start, np.uint8)
            for offset, wait in waits.items():
                with wait() as mapped:
                    data[offset : offset + len(mapped)] = mapped
            return data

        return collect

    def write(self, state_index: int, start: int, data: Bytes) -> None:
        for offset in range(0, len(data), _MAX_TRANSFER_BYTES):
            transfer = data[offset : offset + _MAX_TRANSFER_BYTES]
            targets = self._slices(state_index, start + offset, start + offset + len(transfer))
            parts = np.split(transfer, range(_UPLOAD_PART_BYTES, len(transfer), _UPLOAD_PART_BYTES))
            self._context.write_parts(targets, parts, _UPLOAD_PART_BYTES)

    def _offset(self, state_index: int) -> int:
        """Returns where a state starts in each layer's slice."""
        if not 0 <= state_index < self.count:
            raise IndexError(f"the store has {self.count} recurrent states, and none has the index {state_index}")
        return state_index * self._layer_bytes

    def _slices(self, state_index: int, start: int, stop: int) -> list[BufferSlice]:
        """Returns where a range of a state's bytes lies, with a slice for each layer that it touches."""
        if start < 0 or stop > self._state_bytes:
            raise ValueError(f"a recurrent state has {self._state_bytes} bytes, and so none from {start} to {stop}")
        slices = []
        for index, layer_states in enumerate(self.by_layer.values()):
            layer_start = index * self._layer_bytes
            first = max(start - layer_start, 0)
            end = min(stop - layer_start, self._layer_bytes)
            if first < end:
                slices.append(layer_states.part(self._offset(state_index) + first, end - first))
        return slices
