"""Reads layers as AutoGPTQ and GPTQModel write them. Their tensors have the inputs on the first axis.

qweight   [inputs / n, outputs] 32-bit words, each with the codes of n = 8 or 4 inputs, the first in its low bits
scales    [groups, outputs]
qzeros    [groups, outputs / n] words, each with the zero points of n outputs
g_idx     [inputs]: each input's group. With `desc_act`, a group's inputs are scattered
"""

import numpy as np

from preheat.backends.embedded.weights.row_blocks import for_row_blocks
from preheat.backends.embedded.weights.unpacking import BLOCK_ROWS, QuantizedLayer, StoredMatrix, split_words

_ONE_IN_EACH_CODE = {"int4": 0x11111111, "int8": 0x01010101}
"""Version 1 of the format stores each zero point less one.

GPTQModel subtracts this from whole words, so a zero point of 0 wraps around and borrows from the next. Adding it to
whole words undoes both.
"""


def read_gptq(layer: QuantizedLayer) -> StoredMatrix:
    outputs, inputs = layer.shape
    code_format, stored_words = layer.find_codes(
        f"{layer.name}.qweight", {"int4": (inputs // 8, outputs), "int8": (inputs // 4, outputs)}
    )
    codes_per_word = inputs // stored_words.shape[0]
    scales = layer.read_scales_by_group(f"{layer.name}.scales")
    zeros_shape = (len(scales), -(-outputs // codes_per_word))
    zero_words = layer.files.find(f"{layer.name}.qzeros", ["I32"], zeros_shape).read()
    if layer.quantization.packing == "gptq":
        zero_words += _ONE_IN_EACH_CODE[code_format]
    zeros = split_words(code_format, zero_words)[:, :outputs]

    words_by_input = stored_words.read()
    words = np.empty(words_by_input.shape[::-1], np.int32)

    def transpose(rows: slice) -> None:
        # Copying the columns first keeps the transposition within the processor's cache.
        words[rows] = words_by_input[:, rows].copy().T

    for_row_blocks(outputs, BLOCK_ROWS, transpose)
    return layer.assemble(code_format, words.view(np.uint8), scales.T[None], zeros.T[None], f"{layer.name}.g_idx")
