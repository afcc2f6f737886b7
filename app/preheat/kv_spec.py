"""Describes what a model of the embedded engine keeps for a sequence: each layer's KV or recurrent state.

A model declares one `CacheSpec`. Devices allocate their stores from it, pools are sized by it, and the lower tiers get
their row layout and part of their identity from it.
"""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from preheat.kv_layout import PAGE_SIZE, RowLayout
from preheat.rope import Rope

_FLOAT16_BYTES = 2
_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class AttentionSpec:
    """An attention layer, whose keys and values are kept in pages."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float | None = None
    """Scores are multiplied by this before the softmax. None stands for the usual 1 / sqrt(head_size)."""
    window: int | None = None
    """With a sliding window, a query sees only this many keys, its own included."""
    rope: Rope | None = None
    """Without RoPE, queries and keys are not rotated."""
    keeps_only_window: bool = False
    """If set, the KV before the window is dropped. The layer can then be resumed only from a checkpoint."""

    @property
    def group_size(self) -> int:
        """This many query heads share one KV head (grouped-query attention)."""
        return self.heads // self.kv_heads

    @property
    def query_width(self) -> int:
        return self.heads * self.head_size

    @property
    def kv_width(self) -> int:
        """One token's key has this many elements, over all KV heads, and so has its value."""
        return self.kv_heads * self.head_size

    @property
    def score_scale(self) -> float:
        return self.head_size**-0.5 if self.scale is None else self.scale


class StateSpec(ABC):
    """A recurrent layer, whose state has a fixed size and can be resumed only from a checkpoint."""

    @property
    @abstractmethod
    def tensors(self) -> tuple[tuple[int, ...], ...]:
        """These are the shapes of the float32 tensors that the layer keeps for one sequence, in their stored order."""

    @property
    def state_bytes(self) -> int:
        return sum(math.prod(shape) for shape in self.tensors) * _FLOAT32_BYTES


@dataclass(frozen=True)
class ConvolutionSpec(StateSpec):
    """A short convolution, which keeps its latest inputs in a rolling buffer, the oldest first."""

    taps: int
    width: int

    @property
    def tensors(self) -> tuple[tuple[int, ...], ...]:
        return ((self.taps - 1, self.width),)


@dataclass(frozen=True)
class DeltaNetSpec(StateSpec):
    """A Gated DeltaNet layer, which keeps a convolution's rolling buffer, and a memory for each value head."""

    taps: int
    key_heads: int
    value_heads: int
    key_size: int
    value_size: int

    @property
    def group_size(self) -> int:
        """This many consecutive value heads share one query head and one key head."""
        return self.value_heads // self.key_heads

    @property
    def key_width(self) -> int:
        return self.key_heads * self.key_size

    @property
    def value_width(self) -> int:
        return self.value_heads * self.value_size

    @property
    def convolved_width(self) -> int:
        """The convolution takes a token's queries, keys and values, which have this many elements together."""
        return 2 * self.key_width + self.value_width

    @property
    def tensors(self) -> tuple[tuple[int, ...], ...]:
        return (self.taps - 1, self.convolved_width), (self.value_heads, self.key_size, self.value_size)


LayerSpec = AttentionSpec | StateSpec | None
"""None stands for a layer that keeps nothing, such as one that reads an earlier layer's KV."""


@dataclass(frozen=True)
class CacheSpec:
    """What each of a model's layers keeps, from the first layer to the last."""

    dtype: ClassVar[str] = "f16"
    """KV is rounded to this type on every device, so that snapshots are portable."""

    layers: tuple[LayerSpec, ...]
    window: int | None = None
    """This is set only in another spec's `windows`. No layer sees more keys than this, and older pages are dropped."""

    @cached_property
    def attention_layers(self) -> dict[int, AttentionSpec]:
        """These are the attention layers that keep all their KV, by their index in the model."""
        return {
            index: layer
            for index, layer in enumerate(self.layers)
            if isinstance(layer, AttentionSpec) and not layer.keeps_only_window
        }

    @cached_property
    def windows(self) -> "CacheSpec | None":
        """This describes any layers that keep only their window, as a store of their own sees them."""
        layers: list[AttentionSpec | None] = []
        for layer in self.layers:
            if isinstance(layer, AttentionSpec) and layer.keeps_only_window:
                layers.append(replace(layer, keeps_only_window=False))
            else:
                layers.append(None)
        sizes = [layer.window for layer in layers if layer and layer.window]
        return CacheSpec(tuple(layers), max(sizes)) if sizes else None

    @cached_property
    def state_layers(self) -> dict[int, StateSpec]:
        """These are the recurrent layers, by their index in the model. Only a hybrid model has any."""
        return {index: layer for index, layer in enumerate(self.layers) if isinstance(layer, StateSpec)}

    def page_bytes(self, element_bytes: int = _FLOAT16_BYTES) -> int:
        """Returns the size of one page, over all layers, where a KV element takes `element_bytes`."""
        token_elements = sum(2 * layer.kv_width for layer in self.attention_layers.values())
        return PAGE_SIZE * token_elements * element_bytes

    @property
    def state_bytes(self) -> int:
        """One sequence's recurrent state has this size, over all layers."""
        return sum(layer.state_bytes for layer in self.state_layers.values())

    @property
    def row_layout(self) -> RowLayout:
        """One token's KV has this layout outside the device."""
        sizes = [layer.kv_width * _FLOAT16_BYTES for layer in self.attention_layers.values()]
        return RowLayout(self.dtype, tuple((size, size) for size in sizes))

    @property
    def identity(self) -> str:
        """Spells the RoPE settings for the model's namespaces: once if all layers agree, and else for each layer.

        Shapes, scales and windows are left out, since the fingerprint of config.json covers them.
        """
        attention = [layer for layer in self.layers if isinstance(layer, AttentionSpec)]
        ropes = [layer.rope.identity if layer.rope else "null" for layer in attention]
        if len(set(ropes)) == 1:
            return ropes[0]
        return f"[{','.join(ropes)}]"
