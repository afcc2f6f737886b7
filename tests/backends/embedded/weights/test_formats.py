"""Reads quantized checkpoints that their makers' own code packed, and refuses damaged ones."""

import json

import numpy as np
import pytest

from preheat.backends.embedded.weights import ModelWeights
from preheat.devices import open_device
from preheat.devices.quantized import QuantizedWeights
from preheat.errors import StartupError
from tests.support.quantized import (
    CASES,
    as_float32,
    description,
    logits,
    makers_weights,
    quantized,
    read_tensors,
    replace_tensors,
    twin,
)

LAYER = "model.layers.0.self_attn.o_proj"
ONE_OF_EACH_KIND = ["awq-experts", "compressed-fp8-ragged", "gptq8-desc-act"]


def assert_reads_the_makers_weights(folder, case):
    checkpoint = ModelWeights(folder)
    for name, expected in makers_weights(case).items():
        order = None
        if expected.ndim == 3:
            weights = checkpoint.fused_experts(name, *expected.shape)
        else:
            assert checkpoint.has_matrix(name.removesuffix(".weight"))
            weights, order = checkpoint.matrix(name.removesuffix(".weight"), *expected.shape, "layer")
        assert isinstance(weights, QuantizedWeights)
        expected = expected.reshape(weights.shape)
        np.testing.assert_array_equal(weights.dequantized(), expected if order is None else expected[:, order])


@pytest.mark.parametrize("case", CASES)
def test_packed_weights_are_exactly_those_that_their_maker_reads(case, tmp_path):
    assert_reads_the_makers_weights(quantized(case, tmp_path), case)


@pytest.mark.parametrize("case", ["awq", "gptq4-desc-act", "gptq8-desc-act"])
def test_a_matrix_is_the_same_when_threads_unpack_it_in_blocks(case, tmp_path, monkeypatch):
    for module in ("awq", "gptq", "unpacking"):
        monkeypatch.setattr(f"preheat.backends.embedded.weights.{module}.BLOCK_ROWS", 24)
    assert_reads_the_makers_weights(quantized(case, tmp_path), case)


def assert_gives_the_logits_of_its_twin(case, folder, device, tolerance):
    expected = logits(ModelWeights(twin(case, folder / "twin")), open_device("cpu"))
    actual = logits(ModelWeights(quantized(case, folder / "packed")), device)
    np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("case", CASES)
def test_a_quantized_model_gives_the_logits_of_its_dequantized_twin(case, tmp_path):
    assert_gives_the_logits_of_its_twin(case, tmp_path, open_device("cpu"), 0.002)


@pytest.mark.slow
@pytest.mark.parametrize("case", ONE_OF_EACH_KIND)
def test_each_device_gives_the_logits_of_the_dequantized_twin(case, device, tmp_path):
    assert_gives_the_logits_of_its_twin(case, tmp_path, device, 0.02)


@pytest.mark.parametrize(
    ("case", "config"),
    [
        ("compressed-fp8-tensor", {"quant_method": "fp8", "activation_scheme": "static"}),
        ("compressed-fp8-channel", {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}),
        ("compressed-fp8-ragged", {"quant_method": "fp8", "weight_block_size": [48, 96]}),
        ("awq", {"quant_method": "auto-round", "group_size": 32, "packing_format": "auto_round:auto_awq"}),
        ("gptq4-symmetric", {"quant_method": "auto-round", "group_size": 64, "packing_format": "auto_round:auto_gptq"}),
        ("gptq8-desc-act", {"quant_method": "gptq", "dynamic": {"-:.*mlp": {}, ".*": {"bits": 8, "group_size": 32}}}),
    ],
)
def test_makers_that_store_the_same_tensors_are_read_alike(case, config, tmp_path):
    assert_reads_the_makers_weights(quantized(case, tmp_path, quantization_config=config), case)


def test_a_multimodal_checkpoint_may_describe_its_quantization_in_its_text_config(tmp_path):
    path = quantized("awq", tmp_path) / "config.json"
    config = json.loads(path.read_text())
    config["text_config"]["quantization_config"] = config.pop("quantization_config")
    path.write_text(json.dumps(config))
    assert_reads_the_makers_weights(tmp_path, "awq")


def test_fused_experts_may_be_packed_into_words(tmp_path):
    """compressed-tensors packs each expert's matrix as it would a layer's, and stacks them."""
    case = "compressed-packed4-zeros"
    _, tensors = read_tensors(quantized(case, tmp_path) / "model.safetensors")
    parts = {suffix: tensors[f"{LAYER}.weight_{suffix}"] for suffix in ("packed", "scale", "zero_point")}
    replace_tensors(
        tmp_path, {f"all_{key}": (dtype, [2, *shape], 2 * data) for key, (dtype, shape, data) in parts.items()}
    )
    expected = makers_weights(case)[f"{LAYER}.weight"]
    fused = ModelWeights(tmp_path).fused_experts("all", 2, *expected.shape)
    np.testing.assert_array_equal(fused.dequantized(), np.tile(expected, (2, 1)))


def test_symmetric_gptq_weights_need_neither_zero_points_nor_an_order(tmp_path):
    weights, order = ModelWeights(quantized("gptq4-symmetric", tmp_path)).matrix(LAYER, 64, 128, "layer")
    assert (weights.zeros, order, weights.group_size) == (None, None, 64)


def words(*shape):
    return "I32", shape, np.zeros(shape, np.int32).tobytes()


@pytest.mark.parametrize(
    ("case", "tensor", "damaged", "message"),
    [
        ("gptq4-v2", "qzeros", None, "has no tensor .*qzeros"),
        ("gptq4-v2", "qzeros", words(4, 4), r"qzeros has shape \[4, 4\]"),
        ("gptq4-v2", "qweight", words(12, 64), r"\[12, 64\], but config.json implies \[16, 64\] for int4"),
        ("gptq4-v2", "qweight", as_float32(np.ones((16, 64))), "qweight is F32"),
        ("gptq4-v2", "scales", as_float32(np.ones((64, 4))), r"scales has shape \[64, 4\]"),
        ("gptq4-v2", "scales", as_float32(np.full((4, 64), np.nan)), "scales that are not finite"),
        ("gptq4-v2", "g_idx", words(128), "g_idx does not put 32 inputs in each group"),
        ("compressed-fp8-channel", "weight_scale", None, "has no tensor .*weight_scale"),
        ("compressed-fp8-channel", "weight_scale", as_float32(np.ones((64, 2))), "fits no group or block size"),
        ("compressed-fp8-channel", "weight_scale", as_float32(np.ones((64, 1, 1))), r"has shape \[64, 1, 1\]"),
        ("compressed-fp8-channel", "weight", as_float32(np.ones((64, 128))), "weight is F32"),
        ("compressed-fp8-channel", "weight", ("F8_E5M2", [64, 128], bytes(64 * 128)), "weight is F8_E5M2"),
        ("compressed-packed4-zeros", "weight_zero_point", words(64, 4), r"zero_point has shape \[64, 4\]"),
        ("compressed-packed4-zeros", "weight_zero_point", None, "has no tensor .*weight_zero_point"),
    ],
)
def test_a_damaged_tensor_is_refused_by_name(case, tensor, damaged, message, tmp_path):
    replace_tensors(quantized(case, tmp_path), {f"{LAYER}.{tensor}": damaged})
    with pytest.raises(StartupError, match=message):
        ModelWeights(tmp_path).matrix(LAYER, 64, 128, "layer")


@pytest.mark.parametrize(
    ("case", "config", "message"),
    [
        ("gptq4-v2", None, "config.json has no quantization_config"),
        ("compressed-fp8-channel", None, "config.json has no quantization_config"),
        ("gptq4-v2", {"quant_method": "fp8"}, "is not stored as fp8"),
        ("gptq4-v2", description("awq")["quantization_config"], r"qweight has shape \[16, 64\]"),
        ("gptq4-v2", {"quant_method": "gptq", "group_size": 64}, "fits no group or block size"),
    ],
)
def test_tensors_that_disagree_with_the_config_are_refused(case, config, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        ModelWeights(quantized(case, tmp_path, quantization_config=config)).matrix(LAYER, 64, 128, "layer")
