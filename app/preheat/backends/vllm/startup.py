"""Makes the backend of each `vllm:` model."""

from collections.abc import Mapping

from preheat.backends.base import Backend
from preheat.backends.vllm.backend import VllmBackend
from preheat.backends.vllm.launch import Launcher
from preheat.backends.vllm.model import ModelFiles
from preheat.backends.vllm.server.flags import MEDIA_DOMAINS, Flags
from preheat.backends.vllm.server.program import find_program
from preheat.backends.vllm.server.region import region_bytes
from preheat.backends.vllm.server.supervisor import VllmServer
from preheat.config import ModelSettings, Settings
from preheat.config.settings import VLLM_PREFIX
from preheat.errors import StartupError


def open_vllm(models: Mapping[str, ModelSettings], settings: Settings) -> dict[str, Backend]:
    """Returns a backend for each model, with a vLLM of its own that is not yet running."""
    # Whatever can be refused is refused first, since finding a model may mean a long download.
    if any(model.source[0] == VLLM_PREFIX for model in models.values()):
        raise StartupError(f"Name a model after {VLLM_PREFIX}, as in {VLLM_PREFIX}owner/name.")
    flags = {name: Flags.checked([*settings.vllm_args, *model.vllm_args]) for name, model in models.items()}
    program = find_program(settings.vllm)
    regions = {name: region_bytes(flags[name], settings, len(models)) for name in models}
    backends: dict[str, Backend] = {}
    for name, model in models.items():
        files = ModelFiles.fetch(model.source[0].removeprefix(VLLM_PREFIX), flags[name])
        backends[name] = VllmBackend(
            name,
            VllmServer(program, name),
            Launcher(files, flags[name], regions[name]),
            sorts_tools=model.sort_tools,
            fetches_media=flags[name].has(MEDIA_DOMAINS),
        )
    return backends
