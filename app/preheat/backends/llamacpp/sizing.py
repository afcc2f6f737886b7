"""Chooses the number of slots and their context, where the operator has not."""

from collections.abc import Mapping
from typing import NamedTuple

from preheat.utils.units import GIB

AGENT_CONTEXT = 32768
MOST_SLOTS = 4
SMALL_CONTEXT = 8192
"""A model whose own context is no longer than this gets all of it in every slot, with no measuring."""

_DEVICE_MARGIN = 3 * GIB // 2  # for each GPU; llama-server moves layers off one that has under 1 GiB to spare
_HOST_SHARE = 0.5  # the rest is for the RAM tier, slot files and other programs
_COMPUTE_OVERHEAD = 1.1  # attention masks and scratch buffers grow with the context too
_GRANULE = 1024


class Size(NamedTuple):
    slots: int
    context: int
    """Each slot holds this many tokens."""


class Room(NamedTuple):
    """The bytes that are left for KV once the weights are loaded."""

    device: int | None
    host: int

    @classmethod
    def left(cls, before: Mapping[str, int], loaded: Mapping[str, int], host: int, weights: int) -> "Room":
        """`before` and `loaded` are each GPU's free bytes. `host` was available before the model was loaded.

        Some drivers do not count another process's memory, so the weights are taken off in any case.
        """
        if not loaded:
            return cls(None, int((host - weights) * _HOST_SHARE))
        free = min(sum(loaded.values()), sum(before.values()) - weights)
        weights_on_host = max(weights - sum(before.values()), 0)
        return cls(free - _DEVICE_MARGIN * len(loaded), int((host - weights_on_host) * _HOST_SHARE))

    def less(self, size: int) -> "Room":
        """Returns what is left once so many more bytes of weights are loaded."""
        return Room(None, self.host - size) if self.device is None else Room(self.device - size, self.host)


def choose_size(own_context: int, token_bytes: int, room: Room, slots: int | None) -> Size:
    """Gives each slot the model's own context if memory allows. Slots are given up before the context is cut.

    A second slot is kept as long as both fit an agent. Where the GPU cannot hold even one such context and the host
    can, llama-server makes room by moving layers to the CPU.
    """
    cost = max(token_bytes, 1) * _COMPUTE_OVERHEAD
    least = min(own_context, AGENT_CONTEXT)
    tokens = int(room.host / cost)
    if room.device is not None:
        tokens = max(int(room.device / cost), min(tokens, least * (slots or 1)))
    if slots is None:
        slots = min(max(tokens // own_context, 2), MOST_SLOTS) if tokens >= 2 * least else 1
    fitting = tokens // slots // _GRANULE * _GRANULE
    return Size(slots, own_context if tokens // slots >= own_context else min(max(fitting, 4 * _GRANULE), own_context))
