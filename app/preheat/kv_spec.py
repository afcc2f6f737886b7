"""Rotary position embeddings: the angle per position of each pair of a head's dimensions."""

from typing import Literal, Self

import numpy as np
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, model_validator

from preheat.devices.base import Floats

_RELEASED_FIELDS = {
    "rope_type",
    "rope_theta",
    "partial_rotary_factor",
    "factor",
    "low_freq_factor",
    "high_freq_factor",
    "original_max_position_embeddings",
}


class Rope(BaseModel, frozen=True):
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
        """This string enters every namespace, so stored snapshots depend on it.

        A new field belongs in it only when it is not at its default.
        """
        return self.model_dump_json(include=_RELEASED_FIELDS)

    def frequencies(self, head_size: int) -> Floats:
        plain = self.rope_theta ** -(np.arange(0, head_size, 2) / head_size)
        if self.rope_type == "llama3":  # slows the long waves, keeps the short ones, and blends those between
            turns = plain * self.original_max_position_embeddings / (2 * np.pi)
            kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clip(0, 1)
        else:
            kept = np.full_like(plain, self.rope_type == "default")
        return np.asarray(plain * (kept + (1 - kept) / self.factor), np.float32)
