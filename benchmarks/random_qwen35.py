"""Writes a GGUF with the shape and vocabulary size of a Qwen3.5, and seeded random Q4_0 weights.

It has the tokens of `benchmarks.random_checkpoint`'s Qwen3.5, and by default a head in 16 bits, as that has.
"""

import argparse
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from benchmarks.random_blocks import normal_block, repeat_block
from benchmarks.random_text import QWEN_MARKERS, add_text_arguments, padded_vocabulary, whole_words
from benchmarks.shapes import QWEN35_SHAPES
from preheat.frontend.text_model import TEXT_FILES
from preheat.utils.hub import find_model
from tests.support.gguf_files import finish_model, smollm_text, start_model, stays_float32

_CONTEXT = 262_144
_Q6_K_BLOCKS = 8191  # This is prime, like the length of any other block that is repeated.


def write_model(path: Path, shape_name: str, head: str, tokenizer: str, template: str | None) -> None:
    """Writes the model, with the chat template of the tokenizer's repository unless another is given."""
    shape, vocabulary = QWEN35_SHAPES[shape_name]
    tokens, merges, pre_tokenizer, tokenizers_template = smollm_text(find_model(tokenizer, TEXT_FILES))
    tokens = padded_vocabulary(tokens, QWEN_MARKERS, vocabulary)
    settings = shape.settings | {"context_length": _CONTEXT}
    writer = start_model(path, "qwen35", settings, tokens, merges, pre_tokenizer, template or tokenizers_template)
    random = np.random.default_rng(0)

    @cache  # layers share their values, which changes nothing about speed
    def quantized(outputs: int, inputs: int) -> NDArray[np.uint8]:
        codes_per_block, block_bytes = gguf.GGML_QUANT_SIZES[GGMLQuantizationType.Q4_0]
        blocks = gguf.quants.quantize(normal_block(codes_per_block) * inputs**-0.5, GGMLQuantizationType.Q4_0)
        return repeat_block(blocks, (outputs, inputs // codes_per_block * block_bytes), random)

    sizes = {"token_embd": (vocabulary, shape.width), "output_norm": (shape.width,)}
    for layer in range(shape.layers):
        sizes |= {f"blk.{layer}.{name}": size for name, size in shape.layer_shapes(layer).items()}
    for name, size in sizes.items():
        if not stays_float32(name):
            writer.add_tensor(f"{name}.weight", quantized(*size), raw_dtype=GGMLQuantizationType.Q4_0)
        elif len(size) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(size, np.float32))
        else:
            writer.add_tensor(f"{name}.weight", repeat_block(normal_block(), size, random) / size[-1] ** 0.5)
    shape.add_decay(writer)
    head_type = GGMLQuantizationType[head]
    head_rows = _head(head_type, vocabulary, shape.width, random)
    head_rows[~whole_words(tokens)] = 0  # Only whole words have logits, so a greedy reply is text and never ends.
    writer.add_tensor("output.weight", head_rows, raw_dtype=head_type)
    finish_model(writer, path)


def _head(head_type: GGMLQuantizationType, vocabulary: int, width: int, random: np.random.Generator) -> NDArray[Any]:
    if head_type == GGMLQuantizationType.F16:
        return repeat_block((normal_block() * width**-0.5).astype(np.float16), (vocabulary, width), random)
    # gguf cannot quantize to Q6_K. A block is 6-bit codes and 8-bit scales, all random here, and then a float16 scale.
    codes_per_block, block_bytes = gguf.GGML_QUANT_SIZES[head_type]
    blocks = random.integers(256, size=(_Q6_K_BLOCKS, block_bytes), dtype=np.uint8)
    blocks.view(np.float16)[:, -1] = width**-0.5 / 1024
    return repeat_block(blocks, (vocabulary, width // codes_per_block * block_bytes), random)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--shape", choices=QWEN35_SHAPES, default="27b")
    parser.add_argument("--head", choices=["F16", "Q6_K"], default="F16", help="llama-quantize would make it Q6_K")
    add_text_arguments(parser)
    arguments = parser.parse_args()
    chat_template = arguments.template.read_text() if arguments.template else None
    write_model(arguments.path, arguments.shape, arguments.head, arguments.tokenizer, chat_template)


if __name__ == "__main__":
    main()
