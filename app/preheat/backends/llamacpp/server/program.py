"""Finds the llama-server program, and asks it which GPUs it can use."""

import os
import re
import shutil
import subprocess

from preheat.errors import StartupError
from preheat.utils.units import MIB

_DEVICE_LINE = re.compile(r"^\s*(\S+): .*\((\d+) MiB, (\d+) MiB free\)", re.MULTILINE)
_LIST_DEVICES_TIMEOUT_SECONDS = 120


def find_program(configured: str) -> str:
    """Returns the path of llama-server, or raises a `StartupError` that says how to install it."""
    if found := shutil.which(os.path.expanduser(configured)):
        return found
    raise StartupError(
        f"A GGUF model needs llama.cpp's server, and {configured} was not found. Install it with "
        "`brew install llama.cpp` or `conda install -c conda-forge llama.cpp`, or from "
        "https://github.com/ggml-org/llama.cpp, and put it on PATH or name it with --llama-server."
    )


def free_device_memory(program: str) -> dict[str, int]:
    """Returns the free bytes of each GPU that llama-server can use, by llama-server's name for the GPU."""
    listing = subprocess.run(
        [program, "--list-devices"], capture_output=True, env=environment(), timeout=_LIST_DEVICES_TIMEOUT_SECONDS
    )
    devices = _DEVICE_LINE.findall(listing.stdout.decode(errors="replace"))
    return {name: int(free_mib) * MIB for name, total_mib, free_mib in devices if int(total_mib) > 0}


def environment() -> dict[str, str]:
    """Returns llama-server's environment, without the variables that could set an option that is refused."""
    hidden = ("LLAMA_ARG_", "LLAMA_API_", "LLAMA_LOG_")
    return {name: value for name, value in os.environ.items() if not name.startswith(hidden)}
