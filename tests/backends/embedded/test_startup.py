"""Starting an embedded model: what is refused and how, and what decides its identity."""

import json
from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from preheat.backends.embedded.allocation import start_runner
from preheat.backends.embedded.models import describe_model
from preheat.backends.embedded.models.llama_config import LlamaConfig
from preheat.backends.embedded.store_size import StoreSize
from preheat.backends.embedded.weights import ModelWeights
from preheat.devices.webgpu.context import Context
from preheat.devices.webgpu.device import GpuDevice
from preheat.errors import OutOfDeviceMemory, StartupError
from preheat.frontend.text_model import read_text_model
from preheat.rope import Rope
from tests.support.engine import load_model
from tests.support.models import altered, tiny
from tests.support.startup import start


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"model_type": "gemma3", "architectures": ["Gemma3ForCausalLM"]}, "Gemma3ForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"rope_scaling": {"type": "longrope", "factor": 4}}, "rope_scaling.type = 'longrope'"),
        ({"rope_scaling": {"type": "yarn"}}, "rope_scaling.factor = None"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "rope_parameters.rope_type = 'dynamic'"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor = 0.5"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu'"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"layer_types": ["conv", "full_attention"]}, "layer_types.0 = 'conv'"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        ({"intermediate_size": 96}, r"gate_proj.weight has shape \[80, 64\]"),
        ({"num_hidden_layers": 3}, "no tensor model.layers.2"),
        ({"tie_word_embeddings": False}, "no tensor lm_head.weight"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(tmp_path, changes, named):
    with pytest.raises(StartupError, match=named):
        start(altered("llama3", tmp_path, **changes))


@pytest.mark.parametrize(
    ("file", "named"),
    [
        ("config.json", "config.json"),
        ("tokenizer.json", "tokenizer.json"),
        ("model-00002-of-00002.safetensors", "model-00002-of-00002"),
        ("model.safetensors.index.json", "index.json"),
    ],
)
@pytest.mark.parametrize("damage", ["missing", "truncated"])
def test_a_damaged_folder_is_refused_with_the_files_name(tmp_path, file, named, damage):
    path = altered("mistral", tmp_path) / file
    if damage == "missing":
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(StartupError, match=named):
        start(tmp_path)


def test_a_broken_chat_template_is_refused(tmp_path):
    (altered("mistral", tmp_path) / "chat_template.jinja").write_text("{% for")
    with pytest.raises(StartupError, match="chat template"):
        start(tmp_path)


@pytest.mark.parametrize(
    ("source", "message"),
    [("./no/such/folder", "neither a folder"), (__file__, "is a file")],
)
def test_a_wrong_source_is_explained(source, message):
    with pytest.raises(StartupError, match=message):
        start(source)


def test_a_model_larger_than_memory_is_refused(monkeypatch):
    monkeypatch.setattr("preheat.devices.cpu.device.available_memory", lambda: 100_000)
    with pytest.raises(StartupError, match="does not fit"):
        start(tiny("llama3"))


def test_a_model_larger_than_the_gpu_is_refused(adapter, monkeypatch):
    def full(*_):
        raise OutOfDeviceMemory("Not enough memory left")

    monkeypatch.setattr(Context, "constant", full)
    monkeypatch.setattr("preheat.devices.webgpu.device.Projector", lambda *_: None)
    with pytest.raises(StartupError, match="llama3 does not fit on the device"):
        start(tiny("llama3"), device="gpu")


def test_layers_that_the_device_cannot_run_are_refused(monkeypatch):
    def layer_spec(config, layer):
        return replace(config.attention_spec(), rope=Rope(rope_theta=10.0 + layer))

    monkeypatch.setattr(LlamaConfig, "layer_spec", layer_spec)
    with pytest.raises(StartupError, match="cannot run on this device: its attention layers differ in their RoPE"):
        start(tiny("llama3"))


def test_a_pool_too_small_for_a_prompt_is_refused():
    with pytest.raises(StartupError, match="512 B is too small"):
        start(tiny("llama3"), device_cache="512")


def test_the_pool_shrinks_until_it_fits(adapter):
    device = GpuDevice(Context(adapter))
    model = load_model("qwen3", device)
    real_store = device.store

    def store(spec, pages, *others):
        if pages > 100:
            raise OutOfDeviceMemory("Not enough memory left")
        return real_store(spec, pages, *others)

    device.store = store
    assert 66 <= start_runner(model, device, StoreSize(1000)).store.pages <= 100


def test_transformers_4_spells_rope_differently_and_means_the_same():
    config = json.loads((tiny("llama3") / "config.json").read_text())
    old = config | {"rope_scaling": dict(config["rope_parameters"]), "rope_parameters": None}
    old["rope_theta"] = old["rope_scaling"].pop("rope_theta")
    assert describe_model(old).cache_spec.identity == describe_model(config).cache_spec.identity


def test_the_fingerprint_follows_content_and_not_the_path(tmp_path):
    first = altered("llama-biased", tmp_path / "first")
    second = altered("llama-biased", tmp_path / "second")
    original = ModelWeights(first).fingerprint()
    assert ModelWeights(second).fingerprint() == original
    weights = load_file(second / "model.safetensors")
    weights["model.norm.weight"] = np.nextafter(weights["model.norm.weight"], np.float32(9))
    save_file(weights, second / "model.safetensors", metadata={"format": "pt"})
    assert ModelWeights(second).fingerprint() != original
    assert ModelWeights(altered("llama-biased", first, rms_norm_eps=1e-3)).fingerprint() != original


def test_generation_defaults_and_end_tokens_come_from_the_model(tmp_path):
    folder = altered("qwen3", tmp_path, "generation_config.json", temperature=0.6, top_k=20, eos_token_id=[5, 6])
    text = read_text_model(folder, 294)
    assert (text.defaults.temperature, text.defaults.top_k, text.end_tokens) == (0.6, 20, {5, 6, 291})
    greedy = altered("qwen3", tmp_path, "generation_config.json", do_sample=False, temperature=0.6)
    assert read_text_model(greedy, 294).defaults.temperature == 0
