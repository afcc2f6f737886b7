"""Tests the memory that weights are expected to take, and what start-up says while it loads them."""

import logging
import re

import pytest

from preheat.backends.embedded.models import describe_model
from preheat.backends.embedded.weights import ModelWeights
from preheat.devices.cpu.device import CpuDevice
from preheat.devices.quantized import QuantizedWeights
from preheat.errors import OutOfDeviceMemory, StartupError
from tests.support.models import altered, tiny
from tests.support.quantized import quantized, read_tensors, replace_tensors
from tests.support.startup import start


class CountingDevice:
    """Counts the bytes that CUDA would take for what it is given, and keeps nothing."""

    weight_bytes = 2

    def __init__(self, keeps_weights_packed):
        self.keeps_weights_packed = keeps_weights_packed
        self.loaded_bytes = 0

    def expect_weights(self, weight_bytes):
        self.expected_bytes = weight_bytes

    def matrix(self, weights, bias=None, *, gated=False):
        if isinstance(weights, QuantizedWeights) and self.keeps_weights_packed:
            zero_points = 0 if weights.zeros is None else weights.zeros.size
            self.loaded_bytes += weights.codes.nbytes + weights.scales.nbytes + 2 * zero_points
        else:
            self.loaded_bytes += self.weight_bytes * weights.shape[0] * weights.shape[1]

    def experts(self, gate_and_up, down, count):
        self.matrix(gate_and_up)
        self.matrix(down)

    def vector(self, weights):
        self.loaded_bytes += self.weight_bytes * weights.size


def assert_takes_what_is_expected(weights, keeps_weights_packed):
    device = CountingDevice(keeps_weights_packed)
    describe_model(weights.config).load(weights, device)
    assert device.expected_bytes == weights.device_bytes(device, weights.quantize)
    assert device.expected_bytes == pytest.approx(device.loaded_bytes, rel=0.04)


@pytest.mark.parametrize("keeps_weights_packed", [True, False])
@pytest.mark.parametrize("quantize", [None, "int8", "int4"])
@pytest.mark.parametrize("family", ["qwen3", "qwen3.5-moe", "gemma4"])
def test_the_memory_for_a_16_bit_checkpoint_is_foreseen(family, quantize, keeps_weights_packed):
    assert_takes_what_is_expected(ModelWeights(tiny(family), quantize), keeps_weights_packed)


@pytest.mark.parametrize("keeps_weights_packed", [True, False])
@pytest.mark.parametrize("case", ["awq-experts", "fp8-block", "gptq8-desc-act", "compressed-packed4"])
def test_the_memory_for_a_quantized_checkpoint_is_foreseen(case, keeps_weights_packed, tmp_path):
    assert_takes_what_is_expected(ModelWeights(quantized(case, tmp_path)), keeps_weights_packed)


def test_towers_speculative_heads_and_a_tied_head_are_not_counted(tmp_path):
    embedding = read_tensors(altered("qwen3", tmp_path) / "model.safetensors")[1]["model.embed_tokens.weight"]
    names = ["lm_head.weight", "mtp.fc.weight", "model.visual.pos_embed.weight", "model.audio_tower.out.weight"]
    replace_tensors(tmp_path, dict.fromkeys(names, embedding))
    device = CountingDevice(keeps_weights_packed=True)
    assert ModelWeights(tmp_path).device_bytes(device, None) == ModelWeights(tiny("qwen3")).device_bytes(device, None)


@pytest.fixture
def make_the_cpu_a_small_card(monkeypatch):
    def make(free_bytes):
        monkeypatch.setattr(CpuDevice, "keeps_weights_packed", True)
        monkeypatch.setattr(CpuDevice, "weight_bytes", 2)
        monkeypatch.setattr(CpuDevice, "room_for_pages", lambda _, weights: free_bytes and free_bytes - weights)

    return make


@pytest.mark.parametrize(
    ("free_bytes", "quantize", "suggested"),
    [(250_000, None, ["int8", "int4"]), (160_000, None, ["int4"]), (160_000, "int8", ["int4"]), (50_000, None, [])],
)
def test_a_model_that_does_not_fit_is_told_each_quantize_that_would(
    free_bytes, quantize, suggested, make_the_cpu_a_small_card
):
    make_the_cpu_a_small_card(free_bytes)
    with pytest.raises(StartupError, match="does not fit") as refusal:
        start(tiny("qwen3-moe"), quantize=quantize)
    assert re.findall(r"--quantize (\w+)", str(refusal.value)) == suggested


def test_a_model_that_fits_only_when_quantized_starts(make_the_cpu_a_small_card):
    make_the_cpu_a_small_card(250_000)
    start(tiny("qwen3-moe"), quantize="int4")


def test_quantize_is_suggested_when_a_device_that_cannot_tell_its_room_runs_out(make_the_cpu_a_small_card, monkeypatch):
    def full(*_, **__):
        raise OutOfDeviceMemory("Not enough memory left")

    make_the_cpu_a_small_card(None)
    monkeypatch.setattr(CpuDevice, "matrix", full)
    with pytest.raises(StartupError, match=r"Not enough memory left\. Try --quantize int8"):
        start(tiny("qwen3-moe"))


def test_quantize_is_not_suggested_for_a_quantized_checkpoint(make_the_cpu_a_small_card, tmp_path):
    make_the_cpu_a_small_card(200_000)
    with pytest.raises(StartupError, match=r"does not fit.*\. Use a smaller model"):
        start(quantized("awq-experts", tmp_path))


def test_the_cpu_says_that_quantized_weights_save_no_memory(monkeypatch, caplog):
    start(tiny("qwen3-moe"), quantize="int4")
    assert "save no memory" in caplog.text
    monkeypatch.setattr("preheat.devices.cpu.device.available_memory", lambda: 400_000)
    with pytest.raises(StartupError, match=r"does not fit.*save no memory"):
        start(tiny("qwen3-moe"), quantize="int4")


def test_the_log_says_once_that_activations_are_not_quantized(tmp_path, caplog):
    with caplog.at_level(logging.INFO):
        start(quantized("fp8-block", tmp_path))
    assert caplog.text.count("asks for quantized activations") == 1


def test_a_slow_load_logs_its_progress_and_a_quick_one_does_not(tmp_path, monkeypatch, caplog):
    folder = quantized("awq-experts", tmp_path)
    with caplog.at_level(logging.INFO):
        monkeypatch.setattr("preheat.backends.embedded.weights.progress._INTERVAL_SECONDS", 3600)
        start(folder)
        assert "Loading" not in caplog.text
        monkeypatch.setattr("preheat.backends.embedded.weights.progress._INTERVAL_SECONDS", 0)
        start(folder)
    percentages = [int(percent) for percent in re.findall(r"Loading \S+: (\d+)% of", caplog.text)]
    assert percentages == sorted(percentages)
    assert percentages[0] < 50
    assert percentages[-1] == 100


def test_files_that_change_while_they_load_are_refused(tmp_path):
    weights = ModelWeights(altered("qwen3", tmp_path))
    path = tmp_path / "model.safetensors"
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(StartupError, match="changed while it was loading"):
        weights.tensor("model.norm.weight", 64)
    with pytest.raises(StartupError, match="changed while they were loading"):
        weights.fingerprint()
