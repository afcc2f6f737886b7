"""Says how preheat and each peer are started for a comparison, so that all have the same room for KV."""

import re
import shlex
import shutil
import sys
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product, takewhile
from pathlib import Path

from benchmarks.devices import kv_bytes_per_token
from benchmarks.results import PREHEAT
from benchmarks.rows import ROWS
from benchmarks.workloads import LONG_PROMPT_FACTOR, LONGEST_REPLY
from preheat.frontend.text_model import TEXT_FILES
from preheat.utils.hub import find_model, read_json
from preheat.utils.units import GIB

_SLOTS = 8
_SPARE_TOKENS = 1024  # the room in each slot beyond a prompt, for replies and later turns
_RAM_FACTOR = 3  # RAM holds this many times the device's KV. The 32 conversations need nearly twice.

FlagSets = Mapping[str, Collection[str]]
"""Maps each set of a peer's flags to the rows that it may win."""

LLAMA_ROWS = ROWS.keys() - {"64-streams", "64-sampled", "unrelated", "stall", "long-turn"}  # those exceed its slots
_LLAMA_SHARED_ROWS = {"conversations", "conversations-ids", "one-round", "overflow", "burst"}
# --sweep tries every combination of llama-server's flags for slot selection, its RAM cache and a unified KV cache.
LLAMA_SWEEP = [
    " ".join(flags)
    for flags in product(["-sps 0.1", "-sps 0"], ["--cache-ram 0", "--cache-ram 65536"], ["-no-kvu", "-kvu"])
]
# These flags won that sweep on an H200. With `-sps 0` a lone conversation loses its slot every turn.
LLAMA_FLAGS: FlagSets = {
    "--cache-ram 0": LLAMA_ROWS - _LLAMA_SHARED_ROWS,
    "--cache-ram 0 -sps 0 -ub 2048": _LLAMA_SHARED_ROWS | {"prefill", "prefill-ids"},
}

_VLLM_EMPTY_TOKENS = 64  # vLLM keeps one block empty, and this is the largest block below
# These were chosen from vLLM 0.35's source. Async scheduling and CUDA graphs are its defaults, and it has no cascade
# attention. `{ram}` stands for the GiB of RAM that preheat gets too.
VLLM_FLAGS: FlagSets = {
    # For concurrent requests it gets four front-end processes, which send up to 8 tokens in a chunk.
    "--api-server-count 4 --stream-interval 8 --max-num-batched-tokens 16384": ROWS.keys() - {"overflow", "stall"},
    # Its front end in Rust is optional, and several times as fast. Larger blocks need fewer hashes and copies.
    # The threshold shortens a prompt's steps only while others are running.
    "VLLM_USE_RUST_FRONTEND=1 --kv-offloading-size {ram} --block-size 64 --long-prefill-token-threshold 1024": ROWS,
}


@dataclass(frozen=True)
class Setup:
    """A model, and the length of prompts from which the room for its KV follows."""

    model: str
    length: int

    @property
    def name(self) -> str:
        return Path(self.model).name

    @property
    def kv_tokens(self) -> int:
        return _SLOTS * (self.length + _SPARE_TOKENS)

    @property
    def ram_bytes(self) -> int:
        return _RAM_FACTOR * self.kv_tokens * kv_bytes_per_token(self.model)


@dataclass(frozen=True)
class Contender:
    """A server to measure. Its command lacks only `--port`."""

    setup: Setup
    program: str
    variant: str
    command: Sequence[object]
    rows: Collection[str]
    environment: Mapping[str, str] = field(default_factory=dict)
    stop_seconds: float = 2
    """The server gets this long to clean up after SIGTERM."""

    @property
    def label(self) -> str:
        return f"{self.setup.name}/{self.variant}"


def preheat(setup: Setup, device: str) -> Contender:
    pool_bytes = setup.kv_tokens * kv_bytes_per_token(setup.model, device)
    command = [sys.executable, "-m", "preheat", "serve", setup.model, "--device", device]
    command += ["--device-cache", str(pool_bytes), "--ram-cache", str(setup.ram_bytes)]
    return Contender(setup, PREHEAT, device, command, ROWS)


def llama_servers(setup: Setup, program: str, gguf: str, flag_sets: FlagSets, *, on_gpu: bool) -> list[Contender]:
    command = [program, "-m", gguf, "-np", _SLOTS, "-c", setup.kv_tokens]
    if on_gpu:
        command += ["-ngl", 99, "-fa", "on"]
    return [
        Contender(setup, "llama-server", f"llama-{number}", [*command, *shlex.split(flags)], rows)
        for number, (flags, rows) in enumerate(flag_sets.items(), 1)
    ]


def vllm_servers(setup: Setup, program: str, flag_sets: FlagSets, all_ram_bytes: int) -> list[Contender]:
    """Returns a vLLM for each set of flags. As in a shell, a set may open with variables, as NAME=VALUE.

    `all_ram_bytes` is the RAM to which all vLLMs that run at once may offload.
    """
    contenders = []
    for number, (flags, rows) in enumerate(flag_sets.items(), 1):
        words = shlex.split(flags.replace("{ram}", str(setup.ram_bytes / GIB)))
        variables = list(takewhile(re.compile(r"\w+=").match, words))
        # Servers that compile at the same time must not write the same files.
        environment = {"VLLM_CACHE_ROOT": str(Path.home() / ".cache" / "vllm" / f"{setup.name}-{number}")}
        if "--kv-offloading-size" in words and shutil.disk_usage("/dev/shm").free < all_ram_bytes:
            print("/dev/shm is too small for vLLM's default offloading, so it gets its simple one.")
            environment["VLLM_USE_SIMPLE_KV_OFFLOAD"] = "1"
        environment |= dict(variable.split("=", 1) for variable in variables)
        command = [program, "serve", setup.model, *_vllm_common_flags(setup), *words[len(variables) :]]
        contenders.append(Contender(setup, "vLLM", f"vllm-{number}", command, rows, environment, stop_seconds=15))
    return contenders


def _vllm_common_flags(setup: Setup) -> list[object]:
    model_context = read_json(find_model(setup.model, TEXT_FILES) / "config.json")["max_position_embeddings"]
    context = min(model_context, LONG_PROMPT_FACTOR * setup.length + LONGEST_REPLY)
    # Given the KV's size, it does not profile memory, which other servers would upset.
    # The utilization is then only the share of the GPU that must be free when it starts.
    kv_bytes = (setup.kv_tokens + _VLLM_EMPTY_TOKENS) * kv_bytes_per_token(setup.model)
    return [
        *("--host", "127.0.0.1", "--dtype", "bfloat16", "--max-model-len", context, "--max-num-seqs", 64),
        *("--block-size", 16, "--kv-cache-memory-bytes", kv_bytes, "--gpu-memory-utilization", 0.05),
        *("--disable-log-stats", "--disable-uvicorn-access-log", "--enable-prompt-tokens-details"),
        *("--shutdown-timeout", 5),
    ]
