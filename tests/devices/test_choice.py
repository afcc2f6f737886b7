"""Which device --device opens on a machine with no hardware GPU."""

import logging

import pytest

from preheat.devices import open_device
from preheat.errors import StartupError


class FakeAdapter:
    """Stands in for a wgpu adapter of some type."""

    def __init__(self, kind):
        self.info = {"adapter_type": kind, "device": "llvmpipe"}


@pytest.mark.parametrize(("adapters", "reason"), [([], "no Vulkan"), ([FakeAdapter("CPU")], "llvmpipe, is software")])
def test_auto_takes_the_cpu_and_says_why_in_one_line(monkeypatch, caplog, adapters, reason):
    monkeypatch.setattr("preheat.devices.webgpu.context._adapters", lambda: adapters)
    with caplog.at_level(logging.INFO):
        assert open_device("auto").name == "cpu"
    [line] = caplog.messages
    assert reason in line


def test_asking_for_a_gpu_where_there_is_none_stops_start_up(monkeypatch):
    monkeypatch.setattr("preheat.devices.webgpu.context._adapters", list)
    with pytest.raises(StartupError, match="--device cpu"):
        open_device("gpu")
