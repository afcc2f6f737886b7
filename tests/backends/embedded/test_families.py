"""How each family reads its makers' checkpoints. test_logits.py has the comparisons with transformers."""

import json
from dataclasses import replace

import ml_dtypes  # noqa: F401  It lets safetensors read bfloat16.
import numpy as np
import pytest
from safetensors.numpy import load_file

from preheat.backends.embedded.layers import Linear, Projection, RMSNorm
from preheat.backends.embedded.models import describe_model
from preheat.devices import open_device
from preheat.devices.quantized import QuantizedWeights
from preheat.errors import StartupError
from preheat.frontend.text_model import read_text_model
from preheat.kv_spec import DeltaNetSpec
from preheat.utils.units import KIB, MIB
from tests.support.contract import EPSILON, normal, rms_norm
from tests.support.models import FAMILIES, TINY_END, altered, tiny


def config_of(family, **changes):
    """Returns a tiny model's config.json, with some keys of its text half changed. None removes a key."""
    config = json.loads((tiny(family) / "config.json").read_text())
    text_config = config.get("text_config", config)
    text_config.update(changes)
    for key, value in changes.items():
        if value is None:
            del text_config[key]
    return config


@pytest.mark.parametrize("family", FAMILIES)
def test_no_tensor_of_a_fixture_is_at_a_neutral_value(family):
    for path in tiny(family).glob("*.safetensors"):
        for name, tensor in load_file(path).items():
            assert not np.isin(tensor.astype(np.float32), (0, 1)).all(), name


def test_qwen35_27b_keeps_150_mib_of_state_and_64_kib_for_each_token():
    shape = {"num_hidden_layers": 64, "num_attention_heads": 24, "num_key_value_heads": 4, "head_dim": 256}
    delta_net = {"linear_num_key_heads": 16, "linear_num_value_heads": 48}
    defaults = dict.fromkeys(["layer_types", "linear_key_head_dim", "linear_value_head_dim"])
    spec = describe_model(config_of("qwen3.5", **shape, **delta_net, **defaults)).cache_spec
    assert list(spec.attention_layers) == list(range(3, 64, 4))
    assert set(spec.state_layers.values()) == {DeltaNetSpec(4, 16, 48, 128, 128)}
    assert spec.row_layout.token_bytes == 64 * KIB
    assert round(spec.state_bytes / MIB) == 150


def test_googles_spelling_of_the_global_heads_means_what_that_of_transformers_does():
    googles = config_of("gemma4", per_layer_config=None, global_head_dim=32, num_global_key_value_heads=1)
    assert describe_model(googles).cache_spec == describe_model(config_of("gemma4")).cache_spec


def test_only_gemmas_global_layers_take_room_in_a_page():
    spec = describe_model(config_of("gemma4-small")).cache_spec
    assert list(spec.attention_layers) == [1]
    assert list(spec.windows.attention_layers) == [0]
    assert spec.windows.window == 24


@pytest.mark.parametrize("family", ["qwen3.5", "qwen3.5-moe", "gemma4"])
def test_a_text_half_that_is_published_alone_is_the_same_model(family):
    config = config_of(family)
    assert describe_model(config["text_config"]).config == describe_model(config).config


def test_the_unified_gemma_has_no_per_layer_embeddings_unless_it_says_so():
    config = config_of("gemma4", hidden_size_per_layer_input=None) | {"model_type": "gemma4_unified"}
    assert describe_model(config).config.hidden_size_per_layer_input == 0


def test_a_multimodal_checkpoint_with_no_generation_config_ends_at_its_text_halfs_token(tmp_path):
    folder = altered("qwen3.5", tmp_path, **config_of("qwen3.5", eos_token_id=7))
    (folder / "generation_config.json").unlink()
    assert read_text_model(folder).end_tokens == {7, TINY_END}


def test_yarn_stretches_the_context_as_qwens_instructions_write_it():
    scaling = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
    config = config_of("qwen3", max_position_embeddings=40960)
    stretched = describe_model(config | {"rope_scaling": scaling})
    assert (describe_model(config).context, stretched.context) == (40960, 131072)
    assert stretched.cache_spec.identity != describe_model(config).cache_spec.identity


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        ("gemma4", {"enable_moe_block": True}, "enable_moe_block = True"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention = 'all'"),
        ("gemma4", {"per_layer_config": {"2": {"sliding_window": 8}}}, "per_layer_config.2.sliding_window"),
        ("gemma4-small", {"num_kv_shared_layers": 4}, "num_kv_shared_layers"),
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate = False"),
        ("qwen3.5", {"linear_num_value_heads": 3}, "multiple of linear_num_key_heads"),
        ("qwen3.5", {"layer_types": ["linear_attention"] * 3}, "full attention among them"),
        ("qwen3.5-moe", {"shared_expert_intermediate_size": None}, "no shared_expert_intermediate_size"),
        ("qwen3-moe", {"num_experts_per_tok": 7}, "num_experts_per_tok"),
    ],
)
def test_a_variant_that_is_not_implemented_is_refused_by_name(family, changes, named):
    with pytest.raises(StartupError, match=named):
        describe_model(config_of(family, **changes))


def packed_layer(seed, input_order=None):
    codes = np.random.default_rng(seed).integers(256, size=(8, 32), dtype=np.uint8)
    return Projection(f"layer{seed}", QuantizedWeights("int4", codes, normal(seed, 8, 2) / 50), input_order)


def test_layers_are_computed_together_however_each_is_stored(caplog):
    device = open_device("cpu")
    x = normal(0, 3, 64)
    gain = normal(1, 64)
    order, other_order = (np.random.default_rng(seed).permutation(64) for seed in range(2))
    ordered = packed_layer(2, order)
    symmetric = packed_layer(3)
    asymmetric = symmetric._replace(weights=replace(symmetric.weights, zeros=np.full((8, 2), 3, np.uint8)))
    for parts, is_widened in [
        ([ordered, packed_layer(4, order)], False),
        ([ordered, packed_layer(4, other_order)], True),
        ([symmetric, ordered], True),
        ([symmetric, asymmetric], True),
        ([Projection("plain", normal(5, 8, 64) / 8), ordered], True),
    ]:
        caplog.clear()
        normed = rms_norm(x, gain)
        expected = []
        for part in parts:
            weights = part.weights if part.name == "plain" else part.weights.dequantized()
            expected.append((normed if part.input_order is None else normed[:, part.input_order]) @ weights.T)
        result = Linear(device, parts)(x, norm=RMSNorm(device, gain, EPSILON))
        np.testing.assert_allclose(result, np.hstack(expected), atol=1e-5)
        assert ("kept in 16 bits" in caplog.text) == is_widened


@pytest.mark.parametrize(
    ("group_size", "width", "stays_packed"), [(32, 64, True), (192, 64, True), (64, 96, False), (32, 16, False)]
)
def test_a_quantized_table_is_cut_into_one_for_each_layer(group_size, width, stays_packed, caplog):
    rng = np.random.default_rng(0)
    groups = (5, 192 // group_size)
    codes = rng.integers(256, size=(5, 96), dtype=np.uint8)
    table = QuantizedWeights("int4", codes, normal(0, *groups), rng.integers(16, size=groups, dtype=np.uint8))
    parts = list(Projection("table", table).split_inputs(width))
    assert {isinstance(part.weights, QuantizedWeights) for part in parts} == {stays_packed}
    assert bool(caplog.text) != stays_packed
    np.testing.assert_array_equal(np.hstack([part.widened() for part in parts]), table.dequantized())
