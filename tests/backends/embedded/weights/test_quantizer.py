"""Tests --quantize: the weights that it gives, the identity, and where it is refused."""

import numpy as np
import pytest
from blake3 import blake3

from preheat.backends import open_backends
from preheat.backends.embedded.weights import ModelWeights, quantizer
from preheat.config import Settings
from preheat.devices import open_device
from preheat.errors import StartupError
from tests.support.models import EXPORTS, altered, tiny
from tests.support.quantized import as_float32, logits, replace_tensors
from tests.support.startup import start


def quantize(weights, choice, folder, role="layer"):
    replace_tensors(altered("qwen3", folder), {"matrix.weight": as_float32(weights)})
    return ModelWeights(folder, choice).matrix("matrix", *weights.shape, role).weights


def normal(*shape):
    return np.random.default_rng(0).normal(0, 0.02, shape).astype(np.float32)


@pytest.mark.parametrize(("choice", "most_error", "bits"), [("int8", 0.007, 8.125), ("int4", 0.081, 4.75)])
def test_quantized_weights_are_small_and_close_to_the_originals(choice, most_error, bits, tmp_path):
    weights = normal(300, 1024)  # These make three blocks.
    packed = quantize(weights, choice, tmp_path)
    assert np.linalg.norm(packed.dequantized() - weights) < most_error * np.linalg.norm(weights)
    parts = [part for part in (packed.codes, packed.scales, packed.zeros) if part is not None]
    assert 8 * sum(part.nbytes for part in parts) == bits * weights.size


@pytest.mark.parametrize("choice", ["int8", "int4"])
def test_groups_that_are_zero_constant_tiny_or_of_one_sign_survive(choice, tmp_path):
    noise = normal(128)
    weights = np.stack([0 * noise, 0 * noise + 3, 0 * noise - 3, 1e-20 * noise, 1 + noise, -1 - noise])
    restored = quantize(weights, choice, tmp_path).dequantized()
    np.testing.assert_allclose(restored, weights, rtol=0.05, atol=1e-15)


@pytest.mark.parametrize("choice", ["int8", "int4"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_weights_that_cannot_be_quantized_are_refused(choice, value, tmp_path):
    weights = normal(2, 64)
    weights[1, 40] = value
    with pytest.raises(StartupError, match=r"matrix\.weight cannot be quantized"):
        quantize(weights, choice, tmp_path)


def test_the_vocabulary_keeps_8_bits_and_control_matrices_stay_as_they_are(tmp_path):
    weights = normal(4, 128)
    assert quantize(weights, "int4", tmp_path, "vocabulary").format == "int8"
    np.testing.assert_array_equal(quantize(weights, "int4", tmp_path, "control"), weights)


def test_the_first_attention_layers_and_the_last_mlp_keep_8_bits():
    weights = ModelWeights(tiny("qwen3.5-moe"), "int4")
    last = weights.config["text_config"]["num_hidden_layers"] - 1
    names = [f"model.language_model.layers.{layer}.mlp.experts.down_proj" for layer in (0, last - 1, last)]
    assert [weights.fused_experts(name, 6, 64, 32).format for name in names] == ["int4", "int4", "int8"]
    attention = ModelWeights(tiny("qwen3"), "int4").matrix("model.layers.1.self_attn.v_proj", 64, 64, "layer")
    assert attention.weights.format == "int8"


def test_an_odd_width_gets_a_smaller_group_or_stays_as_it_is_with_a_warning(tmp_path, caplog):
    assert quantize(normal(4, 96), "int8", tmp_path).group_size == 32
    assert not caplog.text
    np.testing.assert_array_equal(quantize(normal(4, 80), "int8", tmp_path), normal(4, 80))
    assert "of 80 inputs is not quantized" in caplog.text


@pytest.mark.parametrize(("choice", "digest"), [("int8", "33ddf9e5fc987a19"), ("int4", "b83ce2742e756fe4")])
@pytest.mark.parametrize("block_weights", [128, 1 << 20])
def test_every_machine_gets_the_same_weights_from_this_version_of_the_method(
    choice, digest, block_weights, monkeypatch
):
    """Stored KV depends on these weights. A change to them needs a new `METHOD_VERSION`."""
    monkeypatch.setattr(quantizer, "_BLOCK_WEIGHTS", block_weights)
    weights = (
        ModelWeights(tiny("qwen3"), choice).matrix("model.layers.0.mlp.up_proj", 80, 64, "layer").weights.dequantized()
    )
    assert (quantizer.METHOD_VERSION, blake3(weights.tobytes()).hexdigest(8)) == (1, digest)


@pytest.mark.parametrize("family", ["qwen3", "qwen3-moe", "qwen3.5-moe", "gemma4-small", "lfm2"])
def test_a_model_gives_the_logits_of_its_dequantized_weights(family, monkeypatch):
    device = open_device("cpu")
    actual = logits(ModelWeights(tiny(family), "int4"), device)
    assert np.abs(actual - logits(ModelWeights(tiny(family)), device)).max() > 0.1
    pack = quantizer.quantize
    monkeypatch.setattr(quantizer, "quantize", lambda *arguments: pack(*arguments).dequantized())
    np.testing.assert_allclose(actual, logits(ModelWeights(tiny(family), "int4"), device), atol=0.002, rtol=0)


def test_the_fingerprint_follows_the_bits_and_the_version_of_the_method(monkeypatch):
    def fingerprints():
        return {ModelWeights(tiny("qwen3"), choice).fingerprint() for choice in (None, "int8", "int4")}

    first = fingerprints()
    monkeypatch.setattr(quantizer, "METHOD_VERSION", 2)
    assert len(first) == 3
    assert fingerprints() & first == {ModelWeights(tiny("qwen3")).fingerprint()}


def test_a_models_own_setting_beats_the_flag_and_enters_its_identity():
    own_settings = {"plain": {}, "same": {"quantize": "int8"}, "other": {"quantize": "int4"}}
    models = {name: {"source": str(tiny("qwen3"))} | settings for name, settings in own_settings.items()}
    backends = open_backends(Settings(models=models, quantize="int8", device="cpu", device_cache="3MiB"))
    assert backends["plain"].identity == backends["same"].identity != backends["other"].identity


@pytest.mark.parametrize("source", ["http://127.0.0.1:1/v1", "model.gguf", EXPORTS / "llama"])
def test_quantize_is_refused_for_what_is_no_checkpoint(source):
    with pytest.raises(StartupError, match="--quantize applies only to Hugging Face checkpoints"):
        start(source, quantize="int8")
    with pytest.raises(StartupError, match=r"models\.x\.quantize does not apply"):
        start("x", models={"x": {"source": str(source), "quantize": "int8"}})
