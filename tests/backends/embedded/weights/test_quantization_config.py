"""Tests which variants of quantization are refused, and how."""

import pytest

from preheat.backends.embedded.weights import read_quantization
from preheat.errors import StartupError


def compressed(weights=None, group=None, **settings):
    weights = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128} | (weights or {})
    groups = {"group_0": {"weights": weights} | (group or {})}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups} | settings


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"load_in_8bit": True}, "bitsandbytes"),
        ({"quant_method": "mxfp4"}, "mxfp4"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "modelopt NVFP4"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        ({"quant_method": "fp8", "expert_dtype": "fp4"}, "fp4"),
        ({"quant_method": "awq", "version": "GEMV"}, "GEMV"),
        ({"quant_method": "awq", "version": "marlin"}, "marlin"),
        ({"quant_method": "awq", "bits": 8}, "AWQ in 8 bits"),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ in 3 bits"),
        ({"quant_method": "gptq", "bits": 4, "dynamic": {".*down_proj": {"bits": 2}}}, "GPTQ in 2 bits"),
        ({"quant_method": "gptq", "group_size": 16}, "groups of 16"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "gptq", "is_marlin_format": True}, "marlin"),
        ({"quant_method": "gptq", "pack_dtype": "int16"}, "int16"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "hadamard"),
        ({"quant_method": "auto-round", "data_type": "mx_fp"}, "mx_fp"),
        ({"quant_method": "auto-round", "packing_format": "auto_round:llm_compressor"}, "llm_compressor"),
        ({"quant_method": "auto-round", "backend": "auto_round:exllamav2"}, "exllamav2"),
        (compressed({"type": "float"}, format="nvfp4-pack-quantized"), "nvfp4"),
        (compressed({"type": "float"}, {"format": "mxfp4-pack-quantized"}, format="mixed-precision"), "mxfp4"),
        (compressed({"num_bits": 2}), "2 bits"),
        (compressed({"group_size": 16}), "groups of 16"),
        (compressed(format="marlin-24"), "marlin-24"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {"R1": {"type": "hadamard"}}}), "rotations"),
    ],
)
def test_a_variant_that_is_not_built_is_refused_by_name_with_what_would_run_it(settings, named):
    with pytest.raises(StartupError, match=f"quantized with [^,]*{named}.*GGUF.*vLLM"):
        read_quantization({"quantization_config": settings})


def test_a_checkpoint_for_mlx_is_refused():
    settings = {"group_size": 64, "bits": 4}
    with pytest.raises(StartupError, match=r"MLX.*GGUF"):
        read_quantization({"quantization": settings, "quantization_config": settings})


@pytest.mark.parametrize(
    "settings",
    ["awq", {"quant_method": "fp8", "weight_block_size": [128]}, {"quant_method": "gptq", "group_size": "big"}],
)
def test_a_malformed_config_is_refused(settings):
    with pytest.raises(StartupError, match="quantization_config is malformed"):
        read_quantization({"quantization_config": settings})


def test_settings_that_are_present_but_empty_are_not_refused():
    settings = compressed(sparsity_config={}, transform_config={}, kv_cache_scheme=None)
    assert read_quantization({"quantization_config": settings}).also_quantizes == ()
    assert read_quantization({"quantization_config": None, "quantization": None}) is None


def test_quantized_activations_and_kv_are_noticed():
    settings = compressed(group={"input_activations": {"num_bits": 8}}, kv_cache_scheme={"num_bits": 8})
    assert read_quantization({"quantization_config": settings}).also_quantizes == ("activations", "KV")
