"""Reads a `CacheSpec` for a device whose store needs all layers of a kind to have one shape."""

from collections.abc import Sequence

import numpy as np

from preheat.devices.base import Floats
from preheat.errors import DeviceError
from preheat.kv_spec import CacheSpec, StateSpec


class UnsupportedSpec(DeviceError):
    """The device has no kernels for the layers that a `CacheSpec` describes."""


class UniformSpec:
    """A spec whose attention layers share their heads and RoPE, and whose recurrent layers are all alike.

    Windows and scales may differ between layers. Any other spec is refused, rather than computed wrongly.
    """

    def __init__(self, spec: CacheSpec) -> None:
        self.spec = spec
        self.attention_index = {layer: index for index, layer in enumerate(spec.attention_layers)}
        """This maps a layer's index in the model to its index among the attention layers."""
        self.recurrent_index = {layer: index for index, layer in enumerate(spec.state_layers)}
        """This maps a layer's index in the model to its index among the recurrent layers."""

        if not spec.attention_layers:
            raise UnsupportedSpec("it has no attention layer, and the store needs at least one")
        first, *others = spec.attention_layers.values()
        for other in others:
            if (other.heads, other.kv_heads, other.head_size) != (first.heads, first.kv_heads, first.head_size):
                raise UnsupportedSpec("its attention layers differ in their heads, and the store holds only one shape")
            if other.rope != first.rope:
                raise UnsupportedSpec("its attention layers differ in their RoPE, and a step has only one table")
        self.heads = first.heads
        self.kv_heads = first.kv_heads
        self.head_size = first.head_size
        self.group_size = first.group_size
        self.frequencies = np.zeros(first.head_size // 2, np.float32)
        """RoPE turns each pair of a head's dimensions by this angle for each position."""
        if first.rope:
            self.frequencies = first.rope.frequencies(first.head_size)
        if len(set(spec.state_layers.values())) > 1:
            raise UnsupportedSpec("its recurrent layers are not all of one kind and shape")
        self.recurrent: StateSpec | None = next(iter(spec.state_layers.values()), None)
        """Every recurrent layer has this spec."""

    def rotations(self, positions: Sequence[int]) -> Floats:
        """Returns RoPE's cosines and sines, in the shape [rows, 2, head_size / 2].

        The host computes them for wgpu too, since those of WGSL are too coarse at large angles.
        """
        angles = np.array(positions, np.float32)[:, None, None] * self.frequencies
        return np.concatenate([np.cos(angles), np.sin(angles)], axis=1)
