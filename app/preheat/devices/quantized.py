"""The one form in which devices take quantized weights, whichever tool wrote the checkpoint."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

CodeFormat = Literal["int4", "int8", "fp8"]
GROUP_ALIGNMENT = 32
"""The inputs, and the size of a group, are multiples of this."""
SYMMETRIC_ZERO: dict[CodeFormat, int] = {"int4": 8, "int8": 128, "fp8": 0}
"""Without zero points, this code stands for 0."""


@dataclass(frozen=True, eq=False)
class QuantizedWeights:
    """A matrix of the shape [outputs, inputs], in which each weight is `(code - zero) * scale`.

    Each output's inputs are cut into groups of equal size, which have a scale and a zero point of their own. A group
    may be all of the inputs.
    """

    format: CodeFormat
    codes: NDArray[np.uint8]
    """Each output has a row of bytes. An int8 code is an unsigned byte, and an fp8 code the bits of a float8_e4m3fn.

    A byte has two int4 codes, which are unsigned too: an even input's in its low bits, and the next one's in its high.
    """
    scales: NDArray[Any]
    """These have the shape [outputs, groups], and are bfloat16, float16 or float32."""
    zeros: NDArray[np.uint8] | None = None
    """These have the shape of the scales. Symmetric weights have none, and fp8 weights are always symmetric."""

    def __post_init__(self) -> None:
        """Checks the shapes, since kernels read these arrays without bounds checks."""
        outputs, inputs = self.shape
        scale_rows, groups = self.scales.shape
        if scale_rows != outputs or inputs % (groups * GROUP_ALIGNMENT):
            raise ValueError(f"scales of the shape {self.scales.shape} do not fit weights of the shape {self.shape}")
        if self.zeros is not None and (self.zeros.shape != self.scales.shape or self.format == "fp8"):
            raise ValueError(f"zero points of the shape {self.zeros.shape} do not fit these {self.format} weights")

    @property
    def shape(self) -> tuple[int, int]:
        outputs, row_bytes = self.codes.shape
        return outputs, 2 * row_bytes if self.format == "int4" else row_bytes

    @property
    def group_size(self) -> int:
        return int(self.shape[1] // self.scales.shape[1])

    @property
    def scheme(self) -> tuple[CodeFormat, int, str, bool]:
        """Matrices can be stacked if this is equal."""
        return self.format, self.group_size, self.scales.dtype.name, self.zeros is None

    def __getitem__(self, outputs: slice | NDArray[np.intp]) -> Self:
        """Returns some of the outputs, as indexing an array would."""
        zeros = None if self.zeros is None else self.zeros[outputs]
        return replace(self, codes=self.codes[outputs], scales=self.scales[outputs], zeros=zeros)

    def can_cut_inputs(self, width: int) -> bool:
        """Says whether parts of so many inputs are whole groups, or else each lie within one."""
        return width % GROUP_ALIGNMENT == 0 and (width % self.group_size == 0 or self.group_size % width == 0)

    def cut_inputs(self, start: int, width: int) -> Self:
        """Returns the matrix of so many inputs, from a multiple of that number on."""
        codes_per_byte = 2 if self.format == "int4" else 1
        codes = self.codes[:, start // codes_per_byte : (start + width) // codes_per_byte]
        groups = slice(start // self.group_size, (start + width - 1) // self.group_size + 1)
        zeros = None if self.zeros is None else self.zeros[:, groups].copy()
        return replace(self, codes=codes.copy(), scales=self.scales[:, groups].copy(), zeros=zeros)

    @classmethod
    def stack(cls, parts: Sequence[Self]) -> Self:
        """Joins matrices of one scheme along their outputs."""
        if len({part.scheme for part in parts}) != 1:
            raise ValueError("quantized weights of different schemes cannot be stacked")
        codes = np.concatenate([part.codes for part in parts])
        scales = np.concatenate([part.scales for part in parts])
        zeros = [part.zeros for part in parts if part.zeros is not None]
        return cls(parts[0].format, codes, scales, np.concatenate(zeros) if zeros else None)

    def dequantized(self) -> NDArray[np.float32]:
        """Returns the weights that the codes stand for."""
        if self.format == "fp8":
            import ml_dtypes  # It takes half a second to import, which other backends are spared.

            values = self.codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)
        elif self.format == "int4":
            values = np.stack([self.codes & 15, self.codes >> 4], axis=2).astype(np.float32)
        else:
            values = self.codes.astype(np.float32)
        groups = values.reshape(*self.scales.shape, self.group_size)
        groups -= SYMMETRIC_ZERO[self.format] if self.zeros is None else self.zeros[:, :, None]
        groups *= self.scales.astype(np.float32)[:, :, None]
        return np.reshape(groups, self.shape)
