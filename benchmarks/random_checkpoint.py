"""Writes a checkpoint of a published shape with seeded random weights, packed in 4 bits as compressed-tensors does.

Embeddings, the head, routers and a DeltaNet's gates stay in bfloat16, as makers leave them. A multimodal model gets
only its text half.
"""

import argparse
import json
import zlib
from functools import cache, partial
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from benchmarks.random_blocks import normal_block, repeat_block
from benchmarks.random_text import add_text_arguments, whole_words, write_text_files
from benchmarks.shapes import SHAPES, Checkpoint, TensorSpec
from benchmarks.shards import write_shards
from preheat.devices.base import Weights
from preheat.frontend.text_model import TEXT_FILES
from preheat.utils.hub import find_model
from preheat.utils.units import format_size

_GROUP_SIZE = 128
_CODES_PER_WORD = 8
_CODE_DEVIATION = 2.6  # The largest weight of a normal group, whose code is 7, lies about 2.7 deviations out.
# With this much, no token but a word comes first. It is no less, since a head may be the embedding too.
_UNWANTED_GAIN = 0.5


def write_checkpoint(folder: Path, checkpoint: Checkpoint, tokenizer: Path, template: str | None) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    is_word = whole_words(write_text_files(folder, tokenizer, checkpoint.markers, checkpoint.vocabulary, template))
    parameters = {}
    for name, spec in checkpoint.tensors.items():
        if spec.role == "head":
            parameters[name] = partial(_head, name, spec, is_word)
        else:
            parameters[name] = partial(_packed if spec.role == "linear" else _unquantized, name, spec)
    write_shards(folder, parameters)
    config = checkpoint.config | {"dtype": "bfloat16", "quantization_config": _quantization_config(checkpoint)}
    (folder / "config.json").write_text(json.dumps(config, indent=2))


def _quantization_config(checkpoint: Checkpoint) -> dict[str, Any]:
    weights = {"type": "int", "num_bits": 4, "symmetric": True, "strategy": "group", "group_size": _GROUP_SIZE}
    matrices = {name: spec for name, spec in checkpoint.tensors.items() if len(spec.shape) == 2}
    ignored = [name.removesuffix(".weight") for name, spec in matrices.items() if spec.role != "linear"]
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": sorted({*ignored, "lm_head"}),
    }


def _generator(name: str) -> np.random.Generator:
    """Seeds each tensor by its name, so that a model's first layers are the same however many are written."""
    return np.random.default_rng(zlib.crc32(name.encode()))


@cache
def _packed_block() -> NDArray[np.int32]:
    """Returns words of codes whose mean stands for 0. Any other mean would pile up from layer to layer."""
    codes = np.rint(normal_block(_CODES_PER_WORD) * _CODE_DEVIATION).clip(-7, 7).astype(np.int8) + 8
    unsigned = codes.view(np.uint8)
    return (unsigned[:, 0::2] | unsigned[:, 1::2] << 4).view(np.int32)


def _packed(name: str, spec: TensorSpec) -> dict[str, Weights]:
    random = _generator(name)
    outputs, inputs = spec.shape
    scales = (0.75 + random.random((outputs, inputs // _GROUP_SIZE), np.float32) / 2) * spec.deviation / _CODE_DEVIATION
    return {
        f"{name}_packed": repeat_block(_packed_block(), (outputs, inputs // _CODES_PER_WORD), random),
        f"{name}_scale": scales.astype(ml_dtypes.bfloat16),
        f"{name}_shape": np.array(spec.shape, np.int64),
    }


def _unquantized(name: str, spec: TensorSpec) -> dict[str, Weights]:
    block = (normal_block() * spec.deviation + spec.mean).astype(ml_dtypes.bfloat16)
    return {name: repeat_block(block, spec.shape, _generator(name))}


def _head(name: str, spec: TensorSpec, is_word: NDArray[np.bool_]) -> dict[str, Weights]:
    """Gives whole words the largest logits, so that a greedy reply is text and never ends."""
    [head] = _unquantized(name, spec._replace(deviation=spec.deviation * _UNWANTED_GAIN)).values()
    [words] = _unquantized(name, spec._replace(shape=(np.count_nonzero(is_word), spec.shape[1]))).values()
    head[is_word] = words
    return {name: head}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shape", choices=SHAPES, required=True)
    parser.add_argument("--layers", type=int, help="write only so many: a multiple of 4 for Qwen3.5, or 6 for Gemma")
    add_text_arguments(parser)
    arguments = parser.parse_args()
    template = arguments.template.read_text() if arguments.template else None
    checkpoint = SHAPES[arguments.shape](arguments.layers)
    write_checkpoint(arguments.folder, checkpoint, find_model(arguments.tokenizer, TEXT_FILES), template)
    print(f"Wrote {format_size(sum(path.stat().st_size for path in arguments.folder.glob('*.safetensors')))}.")


if __name__ == "__main__":
    main()
