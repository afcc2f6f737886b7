"""Writes a Llama checkpoint of a given shape with seeded random bfloat16 weights and SmolLM2's tokenizer."""

import argparse
import json
import shutil
from functools import partial
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np

from benchmarks.shards import write_shards
from preheat.devices.base import Weights
from preheat.frontend.text_model import TEXT_FILES, read_text_model
from preheat.utils.hub import find_model
from tests.support.gguf_files import convert


class Shape(NamedTuple):
    layers: int
    width: int
    mlp_width: int


SHAPES = {"tiny": Shape(2, 256, 512), "1b": Shape(16, 2048, 8192), "8b": Shape(32, 4096, 14336)}
HEADS = 32
KV_HEADS = 8
VOCABULARY = 49152
_PIECE_VALUES = 1 << 16  # this many are drawn at a time, so that they stay in the processor's cache


def tensor_shapes(shape: Shape) -> dict[str, tuple[int, ...]]:
    """Returns the shape of each of the checkpoint's tensors, by name. A tensor's place in this order is its seed."""
    width = shape.width
    kv_width = width // HEADS * KV_HEADS
    layer_shapes = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (width, width),
        "self_attn.o_proj": (width, width),
        "self_attn.k_proj": (kv_width, width),
        "self_attn.v_proj": (kv_width, width),
        "mlp.gate_proj": (shape.mlp_width, width),
        "mlp.up_proj": (shape.mlp_width, width),
        "mlp.down_proj": (width, shape.mlp_width),
    }
    shapes: dict[str, tuple[int, ...]] = {
        "model.embed_tokens.weight": (VOCABULARY, width),
        "model.norm.weight": (width,),
        "lm_head.weight": (VOCABULARY, width),
    }
    for layer in range(shape.layers):
        for name, tensor_shape in layer_shapes.items():
            shapes[f"model.layers.{layer}.{name}.weight"] = tensor_shape
    return shapes


def random_tensor(seed: int, shape: tuple[int, ...]) -> Weights:
    """Returns small random weights. Those of a vector, which is a norm's gain, lie around 1."""
    generator = np.random.default_rng(seed)
    tensor = np.empty(shape, ml_dtypes.bfloat16)
    flat = tensor.reshape(-1)
    for start in range(0, flat.size, _PIECE_VALUES):
        values = generator.standard_normal(min(_PIECE_VALUES, flat.size - start), np.float32) * 0.02
        flat[start : start + values.size] = values + 1 if len(shape) == 1 else values
    return tensor


def unwanted_tokens(folder: Path) -> list[int]:
    """Returns the special tokens, and those that are not printable ASCII.

    Without them a greedy reply never ends, and is text. llama-server gives up on bytes that are not UTF-8.
    """
    vocabulary = read_text_model(folder, VOCABULARY).byte_vocabulary
    unprintable = [
        token
        for token, spelling in enumerate(vocabulary.tokens)
        if not spelling.isascii() or not spelling.decode().isprintable()
    ]
    return [*unprintable, *vocabulary.special_token_ids]


def stored_tensor(folder: Path, name: str, seed: int, shape: tuple[int, ...]) -> dict[str, Weights]:
    tensor = random_tensor(seed, shape)
    if name == "lm_head.weight":
        tensor[unwanted_tokens(folder)] = 0
    return {name: tensor}


def write_model(folder: Path, shape: Shape, tokenizer: str) -> None:
    """Writes the checkpoint's files, with those of the tokenizer copied from a hub id or a folder."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "generation_config.json").write_text('{"eos_token_id": 2}')
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(find_model(tokenizer, TEXT_FILES) / name, folder / name)

    parameters = {
        name: partial(stored_tensor, folder, name, seed, tensor_shape)
        for seed, (name, tensor_shape) in enumerate(tensor_shapes(shape).items())
    }
    write_shards(folder, parameters)
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": shape.layers,
        "hidden_size": shape.width,
        "intermediate_size": shape.mlp_width,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 65536,
        "rope_theta": 500000.0,
        "rms_norm_eps": 1e-5,
        "eos_token_id": 2,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="1b")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--gguf", type=Path, help="also write it there, as float16")
    arguments = parser.parse_args()
    write_model(arguments.folder, SHAPES[arguments.shape], arguments.tokenizer)
    if arguments.gguf:
        convert(arguments.folder, arguments.gguf)


if __name__ == "__main__":
    main()
