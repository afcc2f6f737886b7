"""Starts a real preheat that manages a real vLLM, and looks at that vLLM's processes."""

from pathlib import Path

import psutil

from tests.support import cpu_vllm
from tests.support.chat import explain
from tests.support.managed import details, is_running
from tests.support.models import tiny
from tests.support.server import Server, bearer, wait_until

BLOCK = 16


def serve(family, cache_dir, *arguments, vllm_args="", in_rust=False, **options):
    """`in_rust` chooses vLLM's other front end. The model then has a process of its own, as with tensor parallelism."""
    flags = ["--vllm", cpu_vllm.PROGRAM, "--vllm-args", f"{cpu_vllm.FLAGS} --kv-offloading-size 0.125 {vllm_args}"]
    # Without its bytecode cache, each of vLLM's processes would compile PyTorch's modules again.
    environment = cpu_vllm.ENVIRONMENT | {"PYTHONDONTWRITEBYTECODE": ""}
    environment["VLLM_USE_RUST_FRONTEND"] = environment["VLLM_ENABLE_V1_MULTIPROCESSING"] = str(int(in_rust))
    return Server(f"vllm:{tiny(family)}", "--cache-dir", cache_dir, *flags, *arguments, env=environment, **options)


def whole_blocks(tokens):
    return tokens // BLOCK * BLOCK


def tenant_of(server, key):
    response = server.http.post("/cache/explain", json={"prompt": [1]}, headers=bearer(key))
    return response.headers["x-preheat-tenant"]


def stats_of(server, key):
    """Returns the figures of this key's tenant alone. In open mode, every key sees all of them."""
    return server.stats()["tenants"][tenant_of(server, key)]


def system_tokens(server, system):
    """Returns about how many tokens a prompt has up to the end of this system text: at most one block fewer."""
    return explain(server, prompt=system)["prompt_tokens"]


def wait_until_stored(server, key, messages):
    """Waits until the tiers have all of a prompt that vLLM hands over, which it does after the answer."""
    wait_until(lambda: explain(server, key, messages=messages)["reason"] is None)


def engine_core(server):
    children = psutil.Process(details(server)["pid"]).children()
    return next(child for child in children if "EngineCore" in child.name() + "".join(child.cmdline()))


class Traces:
    """These are the processes that a server has started, and all their files in shared memory."""

    def __init__(self, server):
        self.processes = psutil.Process(server.process.pid).children(recursive=True)
        mapped = {region.path for process in self.processes for region in process.memory_maps()}
        self.files = {Path(path) for path in mapped if path.startswith("/dev/shm/") and Path(path).exists()}
        socket = psutil.Process(details(server)["pid"]).cmdline()[-1].removeprefix("--uds=")
        self.folder = Path(socket).parents[1]

    def wait_until_gone(self):
        wait_until(lambda: not any(map(is_running, self.processes)) and not self.folder.exists())
        assert [path for path in self.files if path.exists()] == []
