"""The card's recurrent states, and their moves to and from the host.

Like pages, states cross the bus on a stream for each direction, beside the steps. A read first takes a copy on the
card, in the steps' stream. A write goes straight to its state, and the steps' stream waits for it only when something
there needs that state.
"""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch

from preheat.devices.base import Bytes
from preheat.devices.cuda.context import Context, Tensor, cuda_errors
from preheat.kv_spec import CacheSpec
from preheat.utils.units import MIB

_PIECE_BYTES = 8 * MIB  # A write is cut up, so that one piece crosses the bus while the host copies the next.
_PIECES_AHEAD = 4


class _UploadBuffer:
    """Pinned memory for one piece of a state on its way to the card."""

    def __init__(self, context: Context, size: int) -> None:
        self.on_host = context.staging(size, dtype=torch.uint8)
        self.arrived = context.runtime.Event()


class RecurrentStates:
    """Holds all of a store's states in one tensor. Each is every recurrent layer's tensors in turn."""

    def __init__(self, context: Context, spec: CacheSpec, count: int) -> None:
        self._context = context
        self._layers = len(spec.state_layers)
        self._bytes = context.zeros(count, spec.state_bytes, dtype=torch.uint8)
        self.stride = spec.state_bytes // torch.float32.itemsize
        """One state has so many numbers. A kernel must multiply this with a state's index in 64 bits."""
        self._piece_bytes = min(_PIECE_BYTES, spec.state_bytes)
        self._buffers = deque(_UploadBuffer(context, self._piece_bytes) for _ in range(_PIECES_AHEAD))
        if count:  # PyTorch has only 32 streams, which it hands out in turn.
            self._upload_stream = context.runtime.Stream()
            self._download_stream = context.runtime.Stream()
        self._writes: dict[int, Any] = {}  # For each state, this event ends the writes that nothing has waited for.

    def of_layer(self, recurrent_index: int) -> Tensor:
        """Returns one layer's numbers in the first state. Those in the others follow at multiples of `stride`."""
        return self._bytes[0].view(torch.float32).view(self._layers, -1)[recurrent_index]

    def await_writes(self, state_indices: Iterable[int]) -> None:
        """Makes whatever is queued from now on wait until these states have arrived. The host does not wait."""
        if self._writes:
            for index in state_indices:
                if index in self._writes:
                    self._writes.pop(index).wait()

    def zero(self, index: int) -> None:
        self.await_writes([index])
        self._bytes[index].view(torch.float32).zero_()

    def copy(self, source: int, target: int) -> None:
        self.await_writes([source, target])
        self._bytes[target].copy_(self._bytes[source])

    def read(self, index: int, start: int, stop: int) -> Callable[[], Bytes]:
        """Copies a range of bytes on the card, and returns a function that brings that copy to the host."""
        runtime = self._context.runtime
        self.await_writes([index])
        on_card = self._bytes[index, start:stop].clone()
        captured = runtime.Event()
        captured.record()

        @cuda_errors
        def collect() -> Bytes:
            nonlocal on_card
            on_host = self._context.staging(len(on_card), dtype=torch.uint8)
            arrived = runtime.Event()
            with runtime.stream(self._download_stream):
                captured.wait()
                on_host.copy_(on_card, non_blocking=True)
                arrived.record()
            arrived.synchronize()
            on_card = None  # The caller may keep this function for longer than the card can spare the memory.
            # PyTorch never gives pinned memory back, so a tier must not keep it.
            data: Bytes = on_host.numpy().copy()
            return data

        return collect

    def write(self, index: int, start: int, data: Bytes) -> None:
        """Queues the copies. It waits only if the bus is several pieces behind."""
        runtime = self._context.runtime
        target = self._bytes[index, start : start + len(data)]
        if index not in self._writes:
            self._upload_stream.wait_stream(runtime.current_stream())  # Queued work may still use the old contents.
        written = self._writes[index] = runtime.Event()
        with runtime.stream(self._upload_stream):
            for offset in range(0, len(data), self._piece_bytes):
                piece = data[offset : offset + self._piece_bytes]
                self._buffers.rotate()
                buffer = self._buffers[0]
                buffer.arrived.synchronize()
                on_host = buffer.on_host[: len(piece)]
                on_host.numpy()[:] = piece
                target[offset : offset + len(piece)].copy_(on_host, non_blocking=True)
                buffer.arrived.record()
            written.record()
