"""Tests how a vllm: model is named, and what start-up says when vLLM cannot serve it. Scripts play a bad vLLM."""

import asyncio
import os
import shutil
import sys
from pathlib import Path

import psutil
import pytest

from preheat.backends.vllm.model import ModelFiles, fingerprint
from preheat.backends.vllm.server import region
from preheat.backends.vllm.server.flags import Flags
from preheat.config import Settings, load_settings
from preheat.errors import StartupError
from preheat.gateway import Gateway
from preheat.utils.units import GIB, MIB
from tests.support.chat import ask, text
from tests.support.managed import details, is_running
from tests.support.models import altered, tiny
from tests.support.server import Server, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="vLLM runs only on Linux")


def script(folder, commands):
    path = folder / "bin" / "vllm"
    path.parent.mkdir()
    path.write_text(f"#!/bin/sh\n{commands}\n")
    path.chmod(0o755)
    return str(path)


def start(program, source=None, **settings):
    async def run():
        gateway = Gateway(Settings(model=f"vllm:{source or tiny('qwen3')}", vllm=program, **settings))
        try:
            await gateway.start()
        finally:
            await gateway.close()

    asyncio.run(run())


def test_a_model_is_named_without_the_prefix_unless_that_name_is_taken():
    assert list(Settings(model=["vllm:owner/name", f"vllm:{tiny('qwen3')}"]).served_models) == ["owner/name", "qwen3"]
    assert list(Settings(model=["vllm:owner/name", "owner/name"]).served_models) == ["vllm:owner/name", "owner/name"]


def test_a_config_files_relative_paths_start_from_its_folder(tmp_path):
    program = script(tmp_path, "")
    (tmp_path / "weights").mkdir()
    (tmp_path / "preheat.toml").write_text('vllm = "bin/vllm"\n[models.chat]\nsource = "vllm:weights"')
    settings = load_settings({}, str(tmp_path / "preheat.toml"))
    assert (settings.vllm, settings.models["chat"].source) == (program, [f"vllm:{tmp_path}/weights"])


def test_a_missing_program_says_how_to_install_it(tmp_path):
    with pytest.raises(StartupError, match=r"was not found.*pip install.*--vllm"):
        start(str(tmp_path / "vllm"))


def test_another_version_is_refused_whether_it_is_printed_or_installed(tmp_path):
    program = script(tmp_path, "echo 'INFO 1.5 things'; echo 0.26.0")
    with pytest.raises(StartupError, match=r"vLLM 0\.26\.0, and preheat supports only 0\.35"):
        start(program)
    (tmp_path / "lib/python3.12/site-packages/vllm-0.36.1.dist-info").mkdir(parents=True)
    with pytest.raises(StartupError, match=r"vLLM 0\.36\.1"):
        start(program)


def test_a_folder_without_a_model_is_refused(tmp_path):
    program = script(tmp_path, "echo 0.35.0")
    with pytest.raises(StartupError, match=r"no config\.json"):
        start(program, tmp_path)
    shutil.copy(tiny("qwen3") / "config.json", tmp_path)
    with pytest.raises(StartupError, match="no weights"):
        start(program, tmp_path)


def test_a_vllm_that_dies_as_it_loads_is_quoted_and_leaves_nothing_behind(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("VLLM_API_KEY", "secret")
    monkeypatch.delenv("VLLM_NO_USAGE_STATS", raising=False)
    program = script(
        tmp_path,
        f"""[ "$1" = serve ] || exit
        env > {tmp_path}/environment
        region=/dev/shm/vllm_offload_$(echo "$*" | grep -o 'preheat-[0-9a-f]\\{{16\\}}' | head -1).mmap
        touch $region; echo $region > {tmp_path}/region
        sleep 600 & echo $! > {tmp_path}/orphan
        echo '(EngineCore pid=1) ERROR 01-01 00:00:00 [core.py:1] torch.OutOfMemoryError: CUDA out of memory.'
        seq 50; exit 3""",
    )
    with pytest.raises(StartupError, match=r"status 3, having said:\ntorch.OutOfMemoryError: CUDA out of memory"):
        start(program, vllm_args="--kv-offloading-size 0.01")
    orphan = int((tmp_path / "orphan").read_text())
    assert not (psutil.pid_exists(orphan) and is_running(psutil.Process(orphan)))
    region_file = Path((tmp_path / "region").read_text().strip())
    assert "preheat-" in region_file.name
    assert not region_file.exists()
    environment = (tmp_path / "environment").read_text().splitlines()
    assert "VLLM_NO_USAGE_STATS=1" in environment
    assert "VLLM_API_KEY=secret" not in environment
    assert "vLLM is not given VLLM_API_KEY" in caplog.text


@pytest.mark.slow
def test_a_vllm_that_loses_its_link_still_answers_and_is_then_restarted(tmp_path):
    root = Path(__file__).parents[3]
    program = script(tmp_path, f'cd {root}; exec {sys.executable} -m tests.support.faulty_vllm "$@"')
    impatient = (
        "from preheat.backends.vllm import backend; backend._UNLINKED_SECONDS = 0.5; "
        "from preheat.cli import main; main()"
    )
    flags = ["--vllm", program, "--vllm-args", "--kv-offloading-size 0.01"]
    with Server(f"vllm:{tiny('qwen3')}", *flags, program=["-c", impatient]) as server:
        unlinked = psutil.Process(details(server)["pid"])
        assert text(ask(server)) == "Alone."
        wait_until(lambda: details(server)["restarts"] and server.http.get("/health").is_success)
        assert not is_running(unlinked)
        assert server.log.count("has lost its link to the cache") == 1
        assert "ModuleNotFoundError" not in server.log
        response = server.http.post("/v1/completions", json={"prompt": [1, 2, 3]})
        assert response.headers["x-preheat-miss-reason"] == "first_seen"


def test_the_region_fits_the_shared_memory_and_leaves_room_for_the_ram_tier(monkeypatch):
    def size(shared_memory, flags=(), engines=1, **settings):
        usage = shutil.disk_usage("/")._replace(free=shared_memory)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
        return region.region_bytes(Flags.checked(flags), Settings(**settings), engines)

    monkeypatch.setattr(region, "available_memory", lambda: 128 * GIB)
    assert size(64 * GIB) == 16 * GIB
    assert size(64 * GIB, engines=2, ram_cache=96 * GIB) == 2 * GIB
    assert size(4 * GIB) == 3 * GIB
    assert size(64 * GIB, ["--kv_offloading_size=40"]) == 40 * GIB
    for shared_memory, flags in [(64 * MIB, []), (GIB, ["--kv-offloading-size", "2"])]:
        with pytest.raises(StartupError, match="--shm-size"):
            size(shared_memory, flags)
    with pytest.raises(StartupError, match="a number of GiB"):
        size(GIB, ["--kv-offloading-size", "2GiB"])
    monkeypatch.setattr(os, "access", lambda path, mode: False)
    with pytest.raises(StartupError, match="cannot be written"):
        size(GIB)


def test_the_fingerprint_follows_the_weights_and_the_config_but_not_the_folder(tmp_path):
    def of(folder):
        return fingerprint(ModelFiles.fetch(str(folder), Flags(())).start_hashing())

    copy = shutil.copytree(tiny("qwen3"), tmp_path / "copy")
    assert of(copy) == of(tiny("qwen3")) != of(altered("qwen3", tmp_path / "altered", rms_norm_eps=0.5))
    with (copy / "model.safetensors").open("ab") as weights:
        weights.write(b"\0")
    assert of(copy) != of(tiny("qwen3"))
