"""Finds the vLLM program, checks its version, and gives it its environment."""

import logging
import os
import re
import shutil
import subprocess
from pathlib import Path

from preheat.errors import StartupError

logger = logging.getLogger(__name__)

SUPPORTED_RELEASE = "0.35"
"""The interface through which vLLM hands over its KV changes with nearly every release."""

_INSTALL_ADVICE = (
    f"Install it in an environment of its own, with `python3 -m venv vllm && vllm/bin/pip install "
    f"'vllm=={SUPPORTED_RELEASE}.*'`, and pass --vllm vllm/bin/vllm."
)
_VERSION_LINE = re.compile(r"^\d+\.\d+\S*$", re.MULTILINE)
_VERSION_TIMEOUT_SECONDS = 300
_HIDDEN_VARIABLES = (
    # These would lock preheat out, or keep a server up whose engine has died.
    "VLLM_API_KEY",
    "VLLM_HTTP_TIMEOUT_KEEP_ALIVE",
    "VLLM_KEEP_ALIVE_ON_ENGINE_DEATH",
    # These would put prompts, replies or media where no purge reaches them.
    "VLLM_DEBUG_LOG_API_SERVER_RESPONSE",
    "VLLM_MEDIA_CACHE",
    "VLLM_USE_SIMPLE_KV_OFFLOAD",
)
_DEFAULT_VARIABLES = {
    "VLLM_NO_USAGE_STATS": "1",
    # vLLM's ranks talk to each other over TCP, and would otherwise listen on the machine's public address.
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "PYTHONUNBUFFERED": "1",
}


def find_program(configured: str) -> Path:
    """Returns the path of a vLLM whose version is not known to be wrong, or raises a `StartupError`.

    `configured` names the program, or the environment that has it.
    """
    path = os.path.expanduser(configured)
    found = shutil.which(path) or shutil.which(os.path.join(path, "bin", "vllm"))
    if not found:
        raise StartupError(f"A vllm: model needs vLLM, and {configured} was not found. {_INSTALL_ADVICE}")
    program = Path(found).absolute()
    if version := _installed_version(program) or _printed_version(program):
        check_version(version)
    return program


def check_version(version: str) -> None:
    if version.split(".")[:2] != SUPPORTED_RELEASE.split("."):
        raise StartupError(
            f"This is vLLM {version}, and preheat supports only {SUPPORTED_RELEASE}. {_INSTALL_ADVICE} "
            "Any version can be served by its URL, with its own cache."
        )


def environment(program: Path, module_folder: Path, socket_folder: Path) -> dict[str, str]:
    """Returns vLLM's environment: the operator's, as if vLLM's own had been activated, with our module on its path."""
    hidden = [name for name in os.environ if name.startswith(_HIDDEN_VARIABLES)]
    if hidden:
        logger.warning("vLLM is not given %s, since preheat cannot work safely with that", ", ".join(hidden))
    variables = _DEFAULT_VARIABLES | {
        name: value for name, value in os.environ.items() if name not in hidden and not name.startswith("PREHEAT_")
    }
    for name, folder in (("PATH", program.resolve().parent), ("PYTHONPATH", module_folder)):
        variables[name] = os.pathsep.join(filter(None, [str(folder), variables.get(name)]))
    return variables | {"VLLM_RPC_BASE_PATH": str(socket_folder)}


def _installed_version(program: Path) -> str | None:
    """Reads the version from the program's environment, since vLLM takes many seconds to print it."""
    prefix = program.resolve().parent.parent
    records = list(prefix.glob("lib/python*/*-packages/vllm-*.dist-info"))
    if program.resolve().name != "vllm" or len(records) != 1:
        return None
    return records[0].name.removeprefix("vllm-").removesuffix(".dist-info")


def _printed_version(program: Path) -> str | None:
    """Asks the program. A script that wraps vLLM may not answer, and is then checked once it has started."""
    try:
        answer = subprocess.run(
            [program, "--version"], stdin=subprocess.DEVNULL, capture_output=True, timeout=_VERSION_TIMEOUT_SECONDS
        )
    except OSError as error:
        raise StartupError(f"Cannot run {program}: {error.strerror}.") from error
    except subprocess.TimeoutExpired:
        return None
    versions = _VERSION_LINE.findall(answer.stdout.decode(errors="replace"))
    return versions[-1] if versions else None
