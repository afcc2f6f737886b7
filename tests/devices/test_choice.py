"""Which device --device opens on a machine with no hardware GPU, and what happens where CUDA is missing or fails."""

import asyncio
import logging
import re
import subprocess
import sys

import pytest

from preheat.config import Settings
from preheat.devices import open_device
from preheat.errors import DeviceError, StartupError
from preheat.gateway import Gateway
from tests.support.models import tiny
from tests.support.server import clean_environment


class FakeAdapter:
    """Stands in for a wgpu adapter of some type."""

    def __init__(self, kind):
        self.info = {"adapter_type": kind, "device": "llvmpipe"}


@pytest.mark.parametrize(("adapters", "reason"), [([], "no Vulkan"), ([FakeAdapter("CPU")], "llvmpipe, is software")])
def test_auto_takes_the_cpu_and_says_why_in_one_line(monkeypatch, caplog, adapters, reason):
    monkeypatch.setattr("preheat.devices.webgpu.context._adapters", lambda: adapters)
    monkeypatch.setattr("preheat.devices._has_nvidia_driver", lambda: False)
    with caplog.at_level(logging.INFO):
        assert open_device("auto").name == "cpu"
    [line] = caplog.messages
    assert reason in line


def test_asking_for_a_gpu_where_there_is_none_stops_start_up(monkeypatch):
    monkeypatch.setattr("preheat.devices.webgpu.context._adapters", list)
    with pytest.raises(StartupError, match="--device cpu"):
        open_device("gpu")


@pytest.fixture
def nvidia_card(adapter, monkeypatch, caplog):
    """Makes the machine seem to have NVIDIA's driver, and lets `auto` take its adapter even if that is software."""
    monkeypatch.setattr("preheat.devices._has_nvidia_driver", lambda: True)
    monkeypatch.setattr("preheat.devices.webgpu.context.find_adapter", lambda allow_software: adapter)
    caplog.set_level(logging.INFO)


def test_without_the_extra_auto_takes_wgpu_and_says_what_installing_it_would_gain(nvidia_card, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert open_device("auto").name.startswith("gpu")
    assert "times as fast" in caplog.text
    assert "scripts/install cuda" in caplog.text
    with pytest.raises(StartupError, match=r"needs PyTorch and Triton\. Install the extra `cuda`"):
        open_device("cuda")


@pytest.mark.slow
def test_auto_prefers_cuda_where_it_works(nvidia_card, triton):
    assert open_device("auto").name.startswith("cuda")


@pytest.mark.slow
def test_where_cuda_cannot_be_opened_auto_takes_wgpu_and_says_why(nvidia_card, triton, monkeypatch, caplog):
    def too_old():
        raise DeviceError("the driver is too old")

    monkeypatch.setattr("preheat.devices.cuda.context.open_context", too_old)
    assert open_device("auto").name.startswith("gpu")
    assert "Not using CUDA: the driver is too old" in caplog.text
    with pytest.raises(StartupError, match="Cannot use CUDA: the driver is too old"):
        open_device("cuda")


@pytest.mark.slow
def test_where_a_kernel_does_not_compile_auto_loads_the_model_again_on_wgpu(nvidia_card, triton, monkeypatch, caplog):
    def no_compiler(*_, **__):
        raise RuntimeError("Failed to find C compiler")

    def device_after_start(choice):
        gateway = Gateway(Settings(model=str(tiny("llama3")), device=choice, device_cache="1MiB"))
        [backend] = gateway.backends.values()
        asyncio.run(gateway.close())
        return backend.device

    monkeypatch.setattr("preheat.devices.cuda.step.attend.run", no_compiler)
    assert device_after_start("auto").startswith("gpu")
    assert "Not using CUDA: Triton cannot run attend: Failed to find C compiler" in caplog.text
    with pytest.raises(StartupError, match="Failed to find C compiler"):
        device_after_start("cuda")


@pytest.mark.slow
def test_asking_for_cuda_where_there_is_no_card_stops_start_up_with_the_reason(triton):
    environment = clean_environment(TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="")
    command = [sys.executable, "-m", "preheat", "serve", tiny("llama3"), "--device", "cuda", "--disk-cache", "0"]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert ended.returncode != 0
    assert re.search("Cannot use CUDA: (PyTorch .* was built without CUDA|No CUDA GPUs|Found no NVIDIA)", ended.stderr)
    assert "Traceback" not in ended.stderr
