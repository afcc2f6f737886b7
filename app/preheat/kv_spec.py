"""Describes what a model of the embedded engine keeps for a sequence: each layer's KV or recurrent state.

A model declares one `CacheSpec`. Devices allocate their stores from it, pools are sized by it, and the lower tiers get
their row layout and part of their identity from it.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from preheat.kv_layout import PAGE_SIZE, RowLayout

_FLOAT16_BYTES = 2
_FLOAT32_BYTES = 4


class Rope(BaseModel, frozen=True):
    """The parameters of rotary position embeddings (RoPE), under the names that config.json gives them."""

    rope_type: Literal["default", "linear", "llama3"] = Field(
        "default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: float = Field(1.0, ge=1, le=1)
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192

    @model_validator(mode="after")
    def _bands_are_ordered(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        return self

    @property
    def identity(self) -> str:
        """Spells the parameters as every namespace hashes them. Changing a byte orphans all stored snapshots.

        A new field may therefore be appended only when it is not at its default.
        """
        return (
            f'{{"rope_type":"{self.rope_type}",'
            f'"rope_theta":{_spell_float(self.rope_theta)},'
            f'"partial_rotary_factor":{_spell_float(self.partial_rotary_factor)},'
            f'"factor":{_spell_float(self.factor)},'
            f'"low_freq_factor":{_spell_float(self.low_freq_factor)},'
            f'"high_freq_factor":{_spell_float(self.high_freq_factor)},'
            f'"original_max_position_embeddings":{self.original_max_position_embeddings}}}'
        )

    def frequencies(self, head_size: int) -> NDArray[np.float32]:
        """Returns the angle by which each pair of a head's dimensions turns from one position to the next."""
        unscaled = self.rope_theta ** -(np.arange(0, head_size, 2) / head_size)
        if self.rope_type == "llama3":
            # Llama 3 slows the long waves, keeps the short ones, and blends those between.
            turns = unscaled * self.original_max_position_embeddings / (2 * np.pi)
            kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clip(0, 1)
        elif self.rope_type == "linear":
            kept = np.zeros_like(unscaled)
        else:
            kept = np.ones_like(unscaled)
        return np.asarray(unscaled * (kept + (1 - kept) / self.factor), np.float32)


def _spell_float(value: float) -> str:
    """Spells a positive number as the first release did. That differs from `repr` only for extreme values."""
    if math.isinf(value):
        return "null"
    if 1e-5 <= value < 1e16:
        return np.format_float_positional(value, trim="0")
    return np.format_float_scientific(value, trim="-", exp_digits=1)


@dataclass(frozen=True)
class AttentionSpec:
    """An attention layer, whose keys and values are kept in pages and can be cut at any token."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float | None = None
    """Scores are multiplied by this before the softmax. None stands for the usual 1 / sqrt(head_size)."""
    window: int | None = None
    """With a sliding window, a query sees only this many keys, its own included."""
    rope: Rope | None = None
    """Without RoPE, queries and keys are not rotated."""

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


@dataclass(frozen=True)
class StateSpec:
    """A recurrent layer, whose state has a fixed size and can be resumed only from a checkpoint."""

    tensors: tuple[tuple[int, ...], ...]
    """These are the shapes of the float32 tensors that the layer keeps for one sequence."""

    @property
    def state_bytes(self) -> int:
        return sum(math.prod(shape) for shape in self.tensors) * _FLOAT32_BYTES


@dataclass(frozen=True)
class CacheSpec:
    """What each of a model's layers keeps, from the first layer to the last."""

    dtype: ClassVar[str] = "f16"
    """KV is rounded to this type on every device, so that snapshots are portable."""

    layers: tuple[AttentionSpec | StateSpec, ...]

    @cached_property
    def attention_layers(self) -> dict[int, AttentionSpec]:
        """These are the attention layers, by their index in the model."""
        return {index: layer for index, layer in enumerate(self.layers) if isinstance(layer, AttentionSpec)}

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
        ropes = [layer.rope.identity if layer.rope else "null" for layer in self.attention_layers.values()]
        if len(set(ropes)) == 1:
            return ropes[0]
        return f"[{','.join(ropes)}]"
