"""Reads layers as AutoGPTQ and GPTQModel write them. Their tensors have the inputs on the first axis.

qweight   [inputs / n, outputs] 32-bit words, each with the codes of n = 8 or 4 inputs, the first in its low bits
scales    [groups, outputs]
qzeros    [groups, outputs / n] words, each with the zero points of n outputs
g_idx     [inputs]: each input's group. With `desc_act`, a group's inputs are scattered
"""

import numpy as np

from preheat.backends.embedded.weights.row_blocks import for_row_blocks
from preheat.backends.embedded.weights.unpacking import BLOCK_ROWS, QuantizedLayer, StoredMatrix, split_words


def read_gptq(layer: QuantizedLayer) -> StoredMatrix:
    outputs, inputs = layer.shape
    code_format, stored_words = layer.find_codes(
        f"{layer.name}.qweight", {"int4": (inputs // 8, outputs), "int8": (inputs // 4, outputs)}
    )
    codes_per_word = inputs // stored_words.shape[0]
    scales = layer.read_scales_by_group(f"{layer.name}.scales")
    zeros_shape = (len(scales), -(-outputs // codes_per_word))
    zeros = split_words(code_format, layer.files.find(f"{layer.name}.qzeros", ["I32"], zeros_shape).read())[:, :outputs]
    if layer.quantization.packing == "gptq":
        # Version 1 stores each zero point less one, so that 0 wraps around to the highest code.
        zeros = (zeros + 1) & (15 if code_format == "int4" else 255)

    words_by_input = stored_words.read()
    words = np.empty(words_by_input.shape[::-1], np.int32)

    def transpose(rows: slice) -> None:
        # Copying the columns first keeps the transposition within the processor's cache.
        words[rows] = words_by_input[:, rows].copy().T

    for_row_blocks(outputs, BLOCK_ROWS, transpose)
    return layer.assemble(code_format, words.view(np.uint8), scales.T[None], zeros.T[None], f"{layer.name}.g_idx")
