"""Quantizes 16-bit weights as they load, for --quantize. It needs no calibration text.

The codes decide the stored KV, so every machine must arrive at the same ones. Hence this uses only operations that
IEEE 754 rounds in one way, and adds in a fixed order: no BLAS, and no sum along an array's last axis.
"""

from math import prod
from typing import Literal, NamedTuple

import numpy as np

from preheat.backends.embedded.weights.files import StoredTensor
from preheat.backends.embedded.weights.row_blocks import for_row_blocks
from preheat.backends.embedded.weights.unpacking import join_nibbles
from preheat.config.settings import QuantizeChoice
from preheat.devices.base import Floats
from preheat.devices.quantized import SYMMETRIC_ZERO, QuantizedWeights
from preheat.errors import StartupError

METHOD_VERSION = 1
"""This enters the identity. Raise it if any weight would get another value, as it would from a change of its role."""

Role = Literal["layer", "vocabulary", "control"]
"""A matrix's role decides what --quantize makes of it.

An embedding table and the head are `vocabulary`, and never get fewer than 8 bits. A router or a recurrent layer's gates
are `control`: they are small, and their errors count for much, so they stay as they are.
"""

_GROUP_SIZES: dict[QuantizeChoice, tuple[int, ...]] = {"int4": (32,), "int8": (128, 64, 32)}
"""A matrix gets the first of these that divides its inputs."""
_INT4_SPANS = (15.0, 15.5, 16.0, 14.5)
"""The search tries to spread a group's range over so many steps. Beyond 15, its ends may be clipped."""
_BLOCK_WEIGHTS = 1 << 17  # A block's few arrays fit in a core's own cache.
_SMALLEST_SCALE = np.float32(2**-24)  # of a float16


class Scheme(NamedTuple):
    """Says how one matrix is quantized. Its scales are float16, and only int4 has zero points."""

    format: QuantizeChoice
    group_size: int


class Recipe(NamedTuple):
    """Chooses the scheme for each of one model's matrices."""

    choice: QuantizeChoice
    layers: int

    def scheme(self, tensor: StoredTensor, role: Role) -> Scheme | None:
        """Returns None if the matrix's role or its width leaves it as it is."""
        if role == "control":
            return None
        code_format: QuantizeChoice = "int8" if role == "vocabulary" or self._is_sensitive(tensor) else self.choice
        fitting_sizes = (size for size in _GROUP_SIZES[code_format] if tensor.shape[-1] % size == 0)
        return next((Scheme(code_format, size) for size in fitting_sizes), None)

    def _is_sensitive(self, tensor: StoredTensor) -> bool:
        """Says whether a matrix belongs to the first two layers' attention, or to the last layer's MLP.

        In SmolLM2-1.7B these are a twentieth of the weights, and in 4 bits they would cause over a quarter of the loss.
        """
        modules = ("layers.0.self_attn.", "layers.1.self_attn.", f"layers.{self.layers - 1}.mlp.")
        return any(module in tensor.name for module in modules)


def quantize(tensor: StoredTensor, scheme: Scheme) -> QuantizedWeights:
    """Reads and quantizes a tensor block by block, as a matrix whose inputs are its last axis."""
    outputs, inputs = prod(tensor.shape[:-1]), tensor.shape[-1]
    is_int4 = scheme.format == "int4"
    codes = np.empty((outputs, inputs // 2 if is_int4 else inputs), np.uint8)
    scales = np.empty((outputs, inputs // scheme.group_size), np.float16)
    zeros = np.empty(scales.shape, np.uint8) if is_int4 else None

    def quantize_block(rows: slice) -> None:
        # Each group becomes a column, since NumPy is far faster across many groups than along a short one.
        groups = tensor.read_rows(rows).reshape(-1, scheme.group_size).T.copy().astype(np.float32)
        with np.errstate(all="ignore"):
            block_scales, block_zeros = _search_int4(groups) if is_int4 else _fit_int8(groups)
            stored_scales = np.maximum(block_scales, _SMALLEST_SCALE).astype(np.float16)
        if not np.isfinite(stored_scales).all():
            raise StartupError(f"{tensor.name} cannot be quantized: it has weights that are huge, or not finite.")
        levels = _levels(groups, stored_scales.astype(np.float32), block_zeros, 15 if is_int4 else 255)
        levels += block_zeros
        block_codes = levels.astype(np.uint8).T.reshape(-1, inputs)
        codes[rows] = join_nibbles(block_codes) if is_int4 else block_codes
        scales[rows] = stored_scales.reshape(len(block_codes), -1)
        if zeros is not None:
            zeros[rows] = block_zeros.reshape(len(block_codes), -1)

    for_row_blocks(outputs, max(_BLOCK_WEIGHTS // inputs, 1), quantize_block)
    return QuantizedWeights(scheme.format, codes, scales, zeros)


def _levels(groups: Floats, scales: Floats, zeros: Floats, highest_code: int) -> Floats:
    """Returns `code - zero` for the code that is nearest to each weight."""
    levels: Floats = groups * (np.float32(1) / scales)
    np.rint(levels, out=levels)
    np.maximum(levels, -zeros, out=levels)
    np.minimum(levels, highest_code - zeros, out=levels)
    return levels


def _fit_int8(groups: Floats) -> tuple[Floats, Floats]:
    """Returns the scale and the zero point of each column, which give its largest weight the level 127."""
    scales = np.abs(groups).max(axis=0) / np.float32(127)
    return scales, np.full_like(scales, SYMMETRIC_ZERO["int8"])


def _search_int4(groups: Floats) -> tuple[Floats, Floats]:
    """Returns the scale and the zero point of each column, from the one of a few roundings that has the least error.

    Each rounding is judged with the scale that fits its levels best, by least squares. A weight's error counts in
    proportion to its square, since the few large weights matter most to a model.
    """
    squares = groups * groups
    low, high = np.minimum(groups.min(axis=0), 0), np.maximum(groups.max(axis=0), 0)
    best_scales = (high - low) / np.float32(15)
    best_zeros = np.zeros_like(low)
    best_explained = np.zeros_like(low)
    for span in _INT4_SPANS:
        steps = np.maximum((high - low) / np.float32(span), _SMALLEST_SCALE)
        zeros = np.clip(np.rint(np.float32(7.5) - (low + high) / (2 * steps)), 0, 15)
        levels = _levels(groups, steps, zeros, 15)
        weighted_levels = levels * squares
        correlation = (weighted_levels * groups).sum(axis=0)
        weighted_levels *= levels
        scales = correlation / weighted_levels.sum(axis=0)
        # The error is a constant less this. A group of zeros gives NaN, which is never better.
        explained = scales * correlation
        is_better = explained > best_explained
        best_explained = np.where(is_better, explained, best_explained)
        best_scales = np.where(is_better, scales, best_scales)
        best_zeros = np.where(is_better, zeros, best_zeros)
    return best_scales, best_zeros
