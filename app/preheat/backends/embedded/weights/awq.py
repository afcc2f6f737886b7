"""Reads layers as AutoAWQ writes them for its GEMM kernels. Their tensors have the inputs on the first axis.

    qweight   [inputs, outputs / 8] 32-bit words, each with the 4-bit codes of 8 outputs
    scales    [groups, outputs]
    qzeros    [groups, outputs / 8] words, each with the zero points of 8 outputs

From its low bits up, a word has the outputs 0, 2, 4, 6, 1, 3, 5 and 7 of its eight.
"""

import numpy as np
from numpy.typing import NDArray

from preheat.backends.embedded.weights.row_blocks import for_row_blocks
from preheat.backends.embedded.weights.unpacking import BLOCK_ROWS, QuantizedLayer, StoredMatrix
from preheat.devices.base import Bytes
from preheat.errors import StartupError

_OUTPUTS_IN_WORD = (0, 2, 4, 6, 1, 3, 5, 7)
_LOW_NIBBLES = np.uint32(0x0F0F0F0F)


def read_awq(layer: QuantizedLayer) -> StoredMatrix:
    outputs, inputs = layer.shape
    if outputs % 8:
        raise StartupError(f"config.json implies {outputs} outputs for {layer.name}, which AWQ cannot have packed.")
    words = layer.files.find(f"{layer.name}.qweight", ["I32"], (inputs, outputs // 8))
    scales = layer.read_scales_by_group(f"{layer.name}.scales")
    zero_words = layer.files.find(f"{layer.name}.qzeros", ["I32"], (len(scales), outputs // 8)).read()
    zeros = np.empty((*zero_words.shape, 8), np.uint8)
    for nibble, output in enumerate(_OUTPUTS_IN_WORD):
        zeros[:, :, output] = zero_words >> 4 * nibble & 15
    codes = _codes_by_output(words.read().view(np.uint32))
    return layer.assemble("int4", codes, scales.T[None], zeros.reshape(scales.shape).T[None], f"{layer.name}.g_idx")


def _codes_by_output(words: NDArray[np.uint32]) -> Bytes:
    """Repacks words of 8 outputs into bytes of 2 inputs. It pairs whole words up, and so never widens a code."""
    inputs, word_columns = words.shape
    codes = np.empty((word_columns, 8, inputs // 2), np.uint8)

    def repack(columns: slice) -> None:
        block = words[:, columns].copy()
        even_inputs, odd_inputs = block[0::2].T.copy(), block[1::2].T.copy()
        even_nibbles = even_inputs & _LOW_NIBBLES | (odd_inputs & _LOW_NIBBLES) << 4
        odd_nibbles = even_inputs >> 4 & _LOW_NIBBLES | odd_inputs & ~_LOW_NIBBLES
        for nibble, output in enumerate(_OUTPUTS_IN_WORD):
            paired = odd_nibbles if nibble % 2 else even_nibbles
            codes[columns, output] = paired >> 8 * (nibble // 2)  # The assignment keeps the lowest byte.

    for_row_blocks(word_columns, BLOCK_ROWS // 8, repack)
    return codes.reshape(8 * word_columns, -1)
