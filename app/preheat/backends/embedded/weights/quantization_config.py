"""Reads what config.json says of a checkpoint's quantization, and refuses by name each variant that is not built.

Which layers are quantized, and to how many bits, is not taken from here: each layer's own tensors show that.
"""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, NoReturn

from preheat.config.settings import QuantizeChoice
from preheat.devices.quantized import GROUP_ALIGNMENT
from preheat.errors import StartupError

Packing = Literal["fp8", "compressed-tensors", "awq", "gptq", "gptq_v2"]
Table = Mapping[str, Any]

_WHOLE_ROW = -1  # This stands in for a group size where each output has one scale.
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized", "mixed-precision")
_AUTO_ROUND_PACKINGS: dict[str, Packing] = {
    "auto": "gptq",
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
}


@dataclass(frozen=True)
class Quantization:
    """What it takes, beside their tensors, to read a checkpoint's quantized layers."""

    packing: Packing
    blocks: frozenset[tuple[int, int]] = frozenset()
    """One scale may cover a block of so many outputs and inputs. It may always cover an output, or a whole matrix."""
    also_quantizes: tuple[str, ...] = ()
    """The checkpoint asks for these to be quantized too, which preheat keeps in 16 bits or more."""
    needs_zero_points: bool = False
    """This is set if all of compressed-tensors' layers are asymmetric, so that one with no zero points is damaged."""
    packed_bits: int = 4
    """Most codes that are packed into words have so many bits. This serves only to estimate the model's size."""


def read_quantization(config: Table, quantize: QuantizeChoice | None = None) -> Quantization | None:
    """Returns how the checkpoint with this config.json is quantized, or None if it is not.

    One that is cannot be quantized again, so `quantize` must then be None.
    """
    # A multimodal checkpoint has these keys either at the top level or beside its text model's.
    tables = [table for table in (config, config.get("text_config")) if isinstance(table, dict)]
    if any(table.get("quantization") for table in tables):
        raise StartupError(
            "This checkpoint is quantized for MLX (config.json has the key quantization), which the embedded engine "
            "does not read. Name a GGUF of the model; or serve this one with mlx_lm.server, and give preheat its URL."
        )
    keys = ("quantization_config", "compression_config")  # The second is compressed-tensors' former key.
    settings = next((table[key] for key in keys for table in tables if table.get(key)), None)
    if settings is None:
        return None
    try:
        method = settings.get("quant_method")
        if method not in _READERS:
            _refuse(_name_method(settings))
        quantization = _READERS[method](settings)
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        problem = f"it has no {error}" if isinstance(error, KeyError) else str(error)
        raise StartupError(f"In config.json, quantization_config is malformed: {problem}.") from error
    if quantize:
        raise StartupError(
            f"--quantize {quantize} is for 16-bit checkpoints, and this one is quantized already, with {method}. "
            "Leave it out, or name the model's 16-bit checkpoint."
        )
    return quantization


def _refuse(variant: str) -> NoReturn:
    raise StartupError(
        f"This checkpoint is quantized with {variant}, which is not implemented. The embedded engine reads FP8, and "
        "4 and 8 bits from compressed-tensors, AWQ and GPTQ. Name a GGUF of the model, or its 16-bit checkpoint with "
        "--quantize; or serve this one with vLLM, and give preheat its URL."
    )


def _name_method(settings: Table) -> str:
    """Names a method that is not built. Early bitsandbytes and ModelOpt configs have no `quant_method`."""
    if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
        return "bitsandbytes"
    names = [str(settings[key]) for key in ("quant_method", "quant_algo") if settings.get(key)]
    return " ".join(names) or "a method that its quantization_config does not name"


def _require(method: str, settings: Table, key: str, *allowed: object) -> None:
    """Refuses a setting that is given, and has none of the allowed values."""
    value = settings.get(key)
    if value is not None and (value.lower() if isinstance(value, str) else value) not in allowed:
        _refuse(f"{method} with {key} = {json.dumps(value)}")


def _blocks(method: str, outputs: int, inputs: int | None) -> frozenset[tuple[int, int]]:
    """Returns the block that a config declares, as a set that is empty if a scale covers all of an output's inputs."""
    if inputs is None or inputs == _WHOLE_ROW:
        return frozenset()
    if inputs <= 0 or inputs % GROUP_ALIGNMENT or outputs <= 0:
        _refuse(f"{method} in groups of {inputs} weights (not a multiple of {GROUP_ALIGNMENT})")
    return frozenset({(outputs, inputs)})


def _read_fp8(settings: Table) -> Quantization:
    _require("FP8", settings, "fmt", "e4m3")
    _require("FP8", settings, "expert_dtype", "fp8")
    outputs, inputs = settings.get("weight_block_size") or (1, None)
    also_quantizes = ("activations", "KV") if settings.get("kv_cache_scheme") else ("activations",)
    return Quantization("fp8", _blocks("FP8", outputs, inputs), also_quantizes)


def _read_awq(settings: Table) -> Quantization:
    for key in ("version", "format", "checkpoint_format"):
        _require("AWQ", settings, key, "gemm")
    if settings.get("backend") == "llm-awq":
        _refuse("llm-awq's packing of AWQ")
    return _read_grouped_integers("AWQ", settings, "awq")


def _read_gptq(settings: Table) -> Quantization:
    for key in ("checkpoint_format", "format"):
        _require("GPTQ", settings, key, "gptq", "gptq_v2")
    _require("GPTQ", settings, "is_marlin_format", False)
    _require("GPTQ", settings, "pack_dtype", "int32")
    for key in ("rotation", "adapter"):
        _require("GPTQ", settings, key)
    is_v2 = str(settings.get("checkpoint_format") or settings.get("format")).lower() == "gptq_v2"
    return _read_grouped_integers("GPTQ", settings, "gptq_v2" if is_v2 else "gptq")


def _read_auto_round(settings: Table) -> Quantization:
    _require("auto-round", settings, "data_type", "int")
    packing_key = "packing_format" if settings.get("packing_format") else "backend"  # The second is its former name.
    _require("auto-round", settings, packing_key, *_AUTO_ROUND_PACKINGS)
    for key in ("rotation_config", "hadamard_config", "transform_config", "spinquant_config"):
        if settings.get(key):
            _refuse(f"auto-round with rotations ({key})")
    packing = _AUTO_ROUND_PACKINGS[(settings.get(packing_key) or "auto").lower()]
    quantization = _read_grouped_integers("auto-round", settings, packing)
    return replace(quantization, also_quantizes=("activations",) if (settings.get("act_bits") or 16) < 16 else ())


def _read_grouped_integers(method: str, settings: Table, packing: Packing) -> Quantization:
    """Checks the bits and groups of AWQ and GPTQ, along with those that some layers have in their place."""
    allowed_bits = (4,) if packing == "awq" else (4, 8)
    exceptions = [*(settings.get("dynamic") or {}).values(), *(settings.get("extra_config") or {}).values()]
    blocks: frozenset[tuple[int, int]] = frozenset()
    for layer_settings in [{"group_size": 128, **settings}, *filter(None, exceptions)]:
        bits = layer_settings.get("bits") or settings.get("bits") or 4
        if bits >= 16:
            continue
        if bits not in allowed_bits:
            _refuse(f"{method} in {bits} bits")
        _require(method, layer_settings, "data_type", "int")
        blocks |= _blocks(method, 1, layer_settings.get("group_size"))
    return Quantization(packing, blocks, packed_bits=settings.get("bits") or 4)


def _read_compressed_tensors(settings: Table) -> Quantization:
    sparsity = settings.get("sparsity_config") or {}
    # Pruned weights that are stored densely, zeros and all, need nothing special.
    if sparsity.get("format", "dense") != "dense":
        _refuse(f"compressed-tensors' sparsity ({sparsity['format']})")
    if settings.get("moe_sparsity_config"):
        _refuse("compressed-tensors' sparsity (moe_sparsity_config)")
    if settings.get("transform_config"):
        _refuse("compressed-tensors' rotations (transform_config)")
    groups = list((settings.get("config_groups") or {}).values())
    blocks: frozenset[tuple[int, int]] = frozenset()
    for group in groups:
        if group.get("weights"):
            for table in (settings, group):
                _require("compressed-tensors", table, "format", *_COMPRESSED_FORMATS)
            blocks |= _read_compressed_weights(group["weights"])
    asked = {
        "activations": any(group.get("input_activations") or group.get("output_activations") for group in groups),
        "KV": settings.get("kv_cache_scheme"),
    }
    also_quantizes = tuple(name for name, is_asked in asked.items() if is_asked)
    schemes = [group["weights"] for group in groups if group.get("weights")]
    needs_zero_points = not any(scheme.get("symmetric", True) for scheme in schemes)
    fewest_bits = min((scheme.get("num_bits", 8) for scheme in schemes), default=8)
    return Quantization("compressed-tensors", blocks, also_quantizes, needs_zero_points, fewest_bits)


def _read_compressed_weights(weights: Table) -> frozenset[tuple[int, int]]:
    """Checks one of compressed-tensors' schemes for weights, and returns the block that it declares."""
    number_type, bits = weights.get("type", "int"), weights.get("num_bits", 8)
    if (number_type, bits) not in (("int", 4), ("int", 8), ("float", 8)):
        _refuse(f"compressed-tensors in {bits} bits of the type {number_type}")
    if number_type == "float":
        _require("compressed-tensors' FP8", weights, "symmetric", True)
    _require("compressed-tensors", weights, "strategy", "tensor", "channel", "group", "block")
    block = weights.get("block_structure") or (1, weights.get("group_size"))
    outputs, inputs = map(int, block.split("x")) if isinstance(block, str) else block
    return _blocks("compressed-tensors", outputs, inputs)


_READERS: dict[str, Callable[[Table], Quantization]] = {
    "fp8": _read_fp8,
    "fbgemm_fp8": _read_fp8,
    "compressed-tensors": _read_compressed_tensors,
    "awq": _read_awq,
    "gptq": _read_gptq,
    "auto-round": _read_auto_round,
}
