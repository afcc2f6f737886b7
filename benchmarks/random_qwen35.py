"""Writes a GGUF with the shape of a Qwen3.5, seeded random Q4_0 weights, and SmolLM2's tokenizer."""

import argparse
from functools import cache
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from preheat.frontend.text_model import TEXT_FILES
from preheat.utils.hub import find_model
from tests.support.gguf_files import TINY_QWEN35, Qwen35Shape, finish_model, smollm_text, start_model, stays_float32

SHAPES = {"tiny": TINY_QWEN35, "27b": Qwen35Shape(64, 5120, 17408, 24, 4, 256, 16, 48, 128)}
_CONTEXT = 262_144
_QUANTIZATION = gguf.GGMLQuantizationType.Q4_0
_SPARE_TOKENS = slice(15, 17)  # two special tokens of SmolLM2's that no chat uses


def write_model(path: Path, shape: Qwen35Shape, tokenizer: str, template: str | None) -> None:
    """Writes the model, with the chat template of the tokenizer's repository unless another is given."""
    tokens, merges, pre_tokenizer, tokenizers_template = smollm_text(find_model(tokenizer, TEXT_FILES))
    tokens[_SPARE_TOKENS] = ["<think>", "</think>"]
    settings = shape.settings | {"context_length": _CONTEXT}
    writer = start_model(path, "qwen35", settings, tokens, merges, pre_tokenizer, template or tokenizers_template)
    random = np.random.default_rng(0)

    def normal(size: tuple[int, ...]) -> NDArray[np.float32]:
        return random.standard_normal(size, np.float32) / np.float32(size[-1] ** 0.5)

    @cache  # layers share their values, which changes nothing about speed
    def quantized(size: tuple[int, ...]) -> NDArray[np.uint8]:
        return gguf.quants.quantize(normal(size), _QUANTIZATION)

    sizes = {"token_embd": (len(tokens), shape.width), "output_norm": (shape.width,)}
    for layer in range(shape.layers):
        sizes |= {f"blk.{layer}.{name}": size for name, size in shape.layer_shapes(layer).items()}
    for name, size in sizes.items():
        if stays_float32(name):
            writer.add_tensor(f"{name}.weight", np.ones(size, np.float32) if len(size) == 1 else normal(size))
        else:
            writer.add_tensor(f"{name}.weight", quantized(size), raw_dtype=_QUANTIZATION)
    shape.add_decay(writer)
    # Only whole words have logits, so a greedy reply is text and never ends.
    is_word = np.array([token[0] == "Ġ" and token[1:].isascii() and token[1:].isalpha() for token in tokens])
    writer.add_tensor("output.weight", (normal((len(tokens), shape.width)) * is_word[:, None]).astype(np.float16))
    finish_model(writer, path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="27b")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--template", type=Path, help="a chat template to use in place of the tokenizer's")
    arguments = parser.parse_args()
    chat_template = arguments.template.read_text() if arguments.template else None
    write_model(arguments.path, SHAPES[arguments.shape], arguments.tokenizer, chat_template)


if __name__ == "__main__":
    main()
