"""Rotary position embeddings (RoPE): their parameters, the angles that follow, and their part of an identity."""

import json
import math
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, model_validator

_YARN_FIELDS = {"attention_factor", "beta_fast", "beta_slow", "mscale", "mscale_all_dim", "truncate"}


class Rope(BaseModel, frozen=True):
    """The parameters of RoPE, under the names that config.json gives them.

    Every device pairs dimension i of a head with i + head_size / 2. If only a part of the head turns, that part is the
    first pairs, and a family whose checkpoints have another order puts its weights into this one.
    """

    rope_type: Literal["default", "linear", "llama3", "yarn", "proportional"] = Field(
        default="default", validation_alias=AliasChoices("rope_type", "type")
    )
    rope_theta: PositiveFloat = 10000.0
    partial_rotary_factor: float = Field(default=1.0, gt=0, le=1)
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192
    # Only YaRN has these.
    attention_factor: PositiveFloat | None = None
    beta_fast: PositiveFloat | None = None
    beta_slow: PositiveFloat | None = None
    mscale: float | None = None
    mscale_all_dim: float | None = None
    truncate: bool = True

    @model_validator(mode="after")
    def _bands_are_ordered(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("high_freq_factor must be above low_freq_factor")
        return self

    @property
    def identity(self) -> str:
        """Spells the parameters as every namespace hashes them. Changing a byte orphans all stored snapshots.

        A new field may therefore be appended only for a kind of RoPE that no release could run.
        """
        yarn = ""
        if self.rope_type == "yarn":
            fields = self.model_dump(include=_YARN_FIELDS)
            yarn = "".join(f',"{name}":{json.dumps(fields[name])}' for name in sorted(fields))
        return (
            f'{{"rope_type":"{self.rope_type}",'
            f'"rope_theta":{_spell_float(self.rope_theta)},'
            f'"partial_rotary_factor":{_spell_float(self.partial_rotary_factor)},'
            f'"factor":{_spell_float(self.factor)},'
            f'"low_freq_factor":{_spell_float(self.low_freq_factor)},'
            f'"high_freq_factor":{_spell_float(self.high_freq_factor)},'
            f'"original_max_position_embeddings":{self.original_max_position_embeddings}{yarn}}}'
        )

    def turning_pairs(self, head_size: int) -> int:
        """Returns how many of a head's pairs of dimensions turn."""
        return int(head_size * self.partial_rotary_factor) // 2

    def frequencies(self, head_size: int) -> NDArray[np.float32]:
        """Returns the angle by which each pair of a head's dimensions turns from one position to the next."""
        pairs = self.turning_pairs(head_size)
        # Proportional RoPE has the shortest waves of a whole head. The others spread all the waves over fewer pairs.
        spread = head_size // 2 if self.rope_type == "proportional" else pairs
        unscaled = self.rope_theta ** -(np.arange(pairs) / spread)
        if self.rope_type == "llama3":
            # Llama 3 slows the long waves, keeps the short ones, and blends those between.
            turns = unscaled * self.original_max_position_embeddings / (2 * np.pi)
            kept = ((turns - self.low_freq_factor) / (self.high_freq_factor - self.low_freq_factor)).clip(0, 1)
        elif self.rope_type == "yarn":
            kept = self._kept_by_yarn(pairs)
        elif self.rope_type == "default":
            kept = np.ones_like(unscaled)
        else:
            kept = np.zeros_like(unscaled)
        frequencies = np.asarray(unscaled * (kept + (1 - kept) / self.factor), np.float32)
        return np.pad(frequencies, (0, head_size // 2 - pairs))

    @property
    def score_factor(self) -> float:
        """YaRN multiplies the turning dimensions' part of each score by this. Devices leave that to the model."""
        if self.rope_type != "yarn":
            return 1.0
        if self.attention_factor:
            return self.attention_factor**2
        growth = 0.1 * math.log(max(self.factor, 1))
        if self.mscale and self.mscale_all_dim:
            return ((1 + growth * self.mscale) / (1 + growth * self.mscale_all_dim)) ** 2
        return (1 + growth) ** 2

    def _kept_by_yarn(self, pairs: int) -> NDArray[np.float64]:
        """Returns 1 for the pairs that turn often in the original context, 0 for the slow ones, and a ramp between."""

        def pair_that_turns(times: float) -> float:
            wavelength = self.original_max_position_embeddings / times
            return pairs * math.log(wavelength / (2 * math.pi), self.rope_theta)

        last_fast = pair_that_turns(self.beta_fast or 32)
        first_slow = pair_that_turns(self.beta_slow or 1)
        if self.truncate:
            last_fast, first_slow = math.floor(last_fast), math.ceil(first_slow)
        last_fast, first_slow = max(last_fast, 0), min(first_slow, 2 * pairs - 1)
        ramp = (np.arange(pairs) - last_fast) / (first_slow - last_fast or 0.001)
        return np.asarray(1 - ramp.clip(0, 1))


def _spell_float(value: float) -> str:
    """Spells a positive number as the first release did. That differs from `repr` only for extreme values."""
    if math.isinf(value):
        return "null"
    if 1e-5 <= value < 1e16:
        return np.format_float_positional(value, trim="0")
    return np.format_float_scientific(value, trim="-", exp_digits=1)
