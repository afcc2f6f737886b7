import shutil

import pytest

from preheat.devices import open_device
from preheat.devices.webgpu.context import find_adapter
from preheat.errors import PreheatError
from preheat.utils.hub import find_model
from tests.support.gguf_files import write_tiny
from tests.support.models import SMOLLM2, tiny
from tests.support.needs import missing
from tests.support.server import Server


@pytest.fixture(scope="session")
def adapter():
    try:
        return find_adapter(allow_software=True)
    except PreheatError as error:
        missing(f"{error}; on Debian, mesa-vulkan-drivers has a software one")


@pytest.fixture(scope="session", params=["cpu", "gpu"])
def device(request):
    if request.param == "gpu":
        request.getfixturevalue("adapter")
    return open_device(request.param)


@pytest.fixture(scope="session")
def smollm2():
    """The real model's folder."""
    try:
        return find_model(SMOLLM2, ["*.json", "*.safetensors"])
    except PreheatError as error:
        missing(str(error))


@pytest.fixture(scope="session")
def smollm2_server(smollm2):
    with Server(SMOLLM2, "--device", "cpu", "--device-cache", "1GiB") as server:
        yield server


@pytest.fixture(scope="session")
def llama_server():
    return shutil.which("llama-server") or missing("llama-server is not on PATH; conda-forge's llama.cpp has it")


@pytest.fixture(scope="session")
def valkey_server():
    program = shutil.which("valkey-server") or shutil.which("redis-server")
    return program or missing("valkey-server is not on PATH; conda-forge has it, and Debian has redis-server")


@pytest.fixture(scope="session")
def gguf(tmp_path_factory):
    """Tiny GGUF models, by architecture."""
    folder = tmp_path_factory.mktemp("gguf")
    architectures = ("llama", "lfm2", "gemma2", "qwen35", "deepseek2")
    return {name: write_tiny(folder / f"{name}.gguf", name) for name in architectures}


@pytest.fixture(scope="session")
def tiny_server():
    with Server(tiny("qwen3"), "--device", "cpu", "--max-body", "1MiB", "--max-messages", "50") as server:
        yield server


@pytest.fixture(scope="session")
def tiny_llama(llama_server, gguf):
    with Server(gguf["llama"], "--llama-args", "-np 2 -t 1") as server:
        yield server


@pytest.fixture(scope="session", params=["embedded", "llama.cpp"])
def local_server(request):
    """A tiny model on each backend for which preheat makes the prompt and reads the reply."""
    return request.getfixturevalue("tiny_server" if request.param == "embedded" else "tiny_llama")
