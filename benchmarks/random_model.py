"""Writes a Llama checkpoint of a given shape with seeded random bfloat16 weights and SmolLM2's tokenizer."""

import argparse
import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import save_file

from preheat.devices.base import Weights
from preheat.frontend.text_model import TEXT_FILES, read_text_model
from preheat.utils.hub import find_model
from tests.support.gguf_files import convert

SHAPES = {"tiny": (2, 256, 512), "1b": (16, 2048, 8192), "8b": (32, 4096, 14336)}  # layers, width, MLP
HEADS, KV_HEADS, VOCABULARY = 32, 8, 49152


def write_model(folder: Path, shape: str, tokenizer: str) -> None:
    layers, width, inner = SHAPES[shape]
    kv_width = width // HEADS * KV_HEADS
    sizes: dict[str, tuple[int, ...]] = {"model.embed_tokens": (VOCABULARY, width), "model.norm": (width,)}
    sizes["lm_head"] = (VOCABULARY, width)
    for layer in range(layers):
        own = {
            "input_layernorm": (width,),
            "post_attention_layernorm": (width,),
            **{f"self_attn.{name}_proj": (width, width) for name in "qo"},
            **{f"self_attn.{name}_proj": (kv_width, width) for name in "kv"},
            **{f"mlp.{name}_proj": (inner, width) for name in ("gate", "up")},
            "mlp.down_proj": (width, inner),
        }
        sizes |= {f"model.layers.{layer}.{name}": size for name, size in own.items()}

    def tensor(seed: int, size: tuple[int, ...]) -> Weights:
        values = np.random.default_rng(seed).standard_normal(size, np.float32) * 0.02
        return (values + (len(size) == 1)).astype(ml_dtypes.bfloat16)

    folder.mkdir(parents=True, exist_ok=True)
    (folder / "generation_config.json").write_text('{"eos_token_id": 2}')
    with ThreadPoolExecutor() as threads:
        tensors = threads.map(tensor, range(len(sizes)), sizes.values())
        named = {f"{name}.weight": values for name, values in zip(sizes, tensors, strict=True)}
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(find_model(tokenizer, TEXT_FILES) / name, folder / name)
    # So that a greedy reply never ends, and is text: llama-server gives up on bytes that are not UTF-8.
    vocabulary = read_text_model(folder, VOCABULARY).byte_vocabulary
    odd = [token for token, own in enumerate(vocabulary.tokens) if not own.isascii() or not own.decode().isprintable()]
    named["lm_head.weight"][[*odd, *vocabulary.special_token_ids]] = 0
    save_file(named, folder / "model.safetensors", metadata={"format": "pt"})
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "vocab_size": VOCABULARY,
        "max_position_embeddings": 65536,
        "rope_theta": 500000.0,
        "rms_norm_eps": 1e-5,
        "eos_token_id": 2,
    }
    (folder / "config.json").write_text(json.dumps(config, indent=2))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, default="1b")
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub id or a folder")
    parser.add_argument("--gguf", type=Path, help="also write it there, as float16")
    arguments = parser.parse_args()
    write_model(arguments.folder, arguments.shape, arguments.tokenizer)
    if arguments.gguf:
        convert(arguments.folder, arguments.gguf)
