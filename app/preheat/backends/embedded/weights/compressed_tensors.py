"""Reads layers as compressed-tensors writes them, and FP8 layers from any maker, which differ only in one name.

For a matrix of the shape [outputs, inputs], whose 16-bit tensor would be called W:

    W              a byte for each weight: a float8_e4m3fn, or a signed integer
    W_packed       in place of W: 32-bit words, each with the unsigned codes of 8 or 4 inputs, the first in its low bits
    W_scale        one for the matrix, for each output, for each output's groups, or for each block
    W_scale_inv    in place of W_scale. In spite of its name, it multiplies the codes too
    W_zero_point   if asymmetric: signed bytes in the scales' shape; or words as in W_packed, but along the outputs
    W_g_idx        with activation ordering: each input's group

Experts that share one tensor give each of these a first axis more.
"""

from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from preheat.backends.embedded.weights.unpacking import QuantizedLayer, StoredMatrix, split_words
from preheat.devices.base import Bytes
from preheat.devices.quantized import SYMMETRIC_ZERO, CodeFormat
from preheat.errors import StartupError

_CODES_PER_WORD: dict[CodeFormat, int] = {"int4": 8, "int8": 4}


def read_compressed_tensors(layer: QuantizedLayer) -> StoredMatrix:
    code_format, codes = _read_codes(layer)
    scale_name = f"{layer.name}_scale_inv" if f"{layer.name}_scale_inv" in layer.files else f"{layer.name}_scale"
    stored_scales = layer.read_scales(scale_name)
    scales = _by_expert(layer, scale_name, stored_scales)
    zeros = None
    # Early versions of compressed-tensors also stored the zero points of FP8, which are all 0.
    if code_format != "fp8" and (layer.quantization.needs_zero_points or f"{layer.name}_zero_point" in layer.files):
        zeros = _read_zeros(layer, code_format, stored_scales.shape).reshape(scales.shape)
    return layer.assemble(code_format, codes.reshape(-1, codes.shape[-1]), scales, zeros, f"{layer.name}_g_idx")


def _read_codes(layer: QuantizedLayer) -> tuple[CodeFormat, Bytes]:
    if f"{layer.name}_packed" in layer.files:
        shapes = {name: (*layer.shape[:-1], layer.inputs // codes) for name, codes in _CODES_PER_WORD.items()}
        code_format, words = layer.find_codes(f"{layer.name}_packed", shapes)
        return code_format, words.read().view(np.uint8)
    dtypes = ["F8_E4M3"] if layer.quantization.packing == "fp8" else ["F8_E4M3", "I8"]
    tensor = layer.files.find(layer.name, dtypes, layer.shape)
    codes = tensor.read().view(np.uint8)
    if tensor.dtype == "F8_E4M3":
        return "fp8", codes
    codes += SYMMETRIC_ZERO["int8"]  # This wraps around, and so makes the signed codes unsigned.
    return "int8", codes


def _by_expert(layer: QuantizedLayer, name: str, scales: NDArray[Any]) -> NDArray[Any]:
    """Gives scales the shape [experts, output blocks, input blocks]. A maker may leave out last axes of length 1."""
    experts = layer.shape[:-2]
    blocks = scales.shape[len(experts) :]
    if scales.shape[: len(experts)] != experts or len(blocks) > 2:
        raise StartupError(f"{name} has shape {list(scales.shape)}, which does not fit {list(layer.shape)} weights.")
    return scales.reshape(prod(experts), *(*blocks, 1, 1)[:2])


def _read_zeros(layer: QuantizedLayer, code_format: CodeFormat, shape: tuple[int, ...]) -> Bytes:
    """Returns the unsigned zero points for scales of this shape."""
    name = f"{layer.name}_zero_point"
    if layer.files.find(name, ["I8", "I32"]).dtype == "I8" or len(shape) < 2:
        signed: NDArray[np.int8] = layer.files.find(name, ["I8"], shape).read()
        return signed.view(np.uint8) + np.uint8(SYMMETRIC_ZERO[code_format])
    *experts, outputs, groups = shape
    words = layer.files.find(name, ["I32"], (*experts, -(-outputs // _CODES_PER_WORD[code_format]), groups)).read()
    return split_words(code_format, words.swapaxes(-1, -2))[..., :outputs].swapaxes(-1, -2)
