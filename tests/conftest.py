"""The fixtures that the whole suite shares: devices, models, outside programs and long-lived servers."""

import os
import shutil

import pytest

from preheat.devices import open_device
from preheat.devices.webgpu.context import find_adapter
from preheat.errors import PreheatError
from preheat.utils.hub import find_model
from tests.support.gguf_files import write_tiny
from tests.support.models import SMOLLM2, tiny
from tests.support.needs import CUDA, missing
from tests.support.server import Server


@pytest.fixture(scope="session")
def adapter():
    """Returns a WebGPU adapter, which may be a software one."""
    try:
        return find_adapter(allow_software=True)
    except PreheatError as error:
        missing(f"{error}; on Debian, mesa-vulkan-drivers has a software one")


@pytest.fixture(scope="session")
def triton():
    """Makes `--device cuda` work, here and in servers: on a card if there is one, and else in Triton's interpreter."""
    try:
        import torch
    except ImportError:
        missing("PyTorch and Triton are not installed; `scripts/install cuda` has them")
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(scope="session", params=["cpu", "gpu", CUDA])
def device(request):
    """Runs a test once on each device."""
    if request.param != "cpu":
        request.getfixturevalue("adapter" if request.param == "gpu" else "triton")
    return open_device(request.param)


@pytest.fixture(scope="session")
def smollm2():
    """Returns the folder of SmolLM2-135M-Instruct, and downloads the model if it is not in the hub's cache."""
    try:
        return find_model(SMOLLM2, ["*.json", "*.safetensors"])
    except PreheatError as error:
        missing(str(error))


@pytest.fixture(scope="session")
def smollm2_server(smollm2):
    """Serves SmolLM2 on the CPU, for tests that need a trained model's replies or a real tokenizer."""
    with Server(SMOLLM2, "--device", "cpu", "--device-cache", "1GiB") as server:
        yield server


@pytest.fixture(scope="session")
def llama_server():
    """Returns the path of the llama-server program."""
    program = shutil.which("llama-server")
    if not program:
        missing("llama-server is not on PATH; conda-forge's llama.cpp has it")
    return program


@pytest.fixture(scope="session")
def valkey_server():
    """Returns the path of the valkey-server program, or of redis-server, which speaks the same protocol."""
    program = shutil.which("valkey-server") or shutil.which("redis-server")
    if not program:
        missing("valkey-server is not on PATH; conda-forge has it, and Debian has redis-server")
    return program


@pytest.fixture(scope="session")
def gguf(tmp_path_factory):
    """Writes tiny GGUF models with random weights, and returns their paths by architecture."""
    folder = tmp_path_factory.mktemp("gguf")
    architectures = ("llama", "lfm2", "gemma2", "qwen35", "deepseek2")
    return {name: write_tiny(folder / f"{name}.gguf", name) for name in architectures}


@pytest.fixture(scope="session")
def tiny_server():
    """Serves the tiny Qwen3 on the embedded engine, with request limits low enough for a test to reach.

    The server is in open mode, where every API key is a tenant, so a test gets an empty cache by using `fresh_key()`.
    """
    with Server(tiny("qwen3"), "--device", "cpu", "--max-body", "1MiB", "--max-messages", "50") as server:
        yield server


@pytest.fixture(scope="session")
def tiny_llama(llama_server, gguf):
    """Serves a tiny GGUF through llama-server, with two slots and one thread."""
    with Server(gguf["llama"], "--llama-args", "-np 2 -t 1") as server:
        yield server


@pytest.fixture(scope="session", params=["embedded", "llama.cpp"])
def local_server(request):
    """Runs a test on the embedded engine and on llama.cpp. For both, preheat makes the prompt and parses the reply."""
    return request.getfixturevalue("tiny_server" if request.param == "embedded" else "tiny_llama")


@pytest.fixture(scope="session")
def router(tiny_server):
    """Starts a server that relays every request to `tiny_server`."""
    with Server(f"{tiny_server.url}/v1") as server:
        yield server


@pytest.fixture(scope="session", params=["tiny_server", "tiny_llama", "router"])
def any_server(request):
    """Runs a test on the embedded engine, on llama.cpp, and in front of an upstream."""
    return request.getfixturevalue(request.param)
