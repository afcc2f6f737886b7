"""Makes the backend that suits each GGUF."""

from collections.abc import Mapping

from preheat.backends.base import Backend
from preheat.backends.llamacpp.backend import LlamaBackend
from preheat.backends.llamacpp.flags import EMBEDDINGS, RERANK, Flags
from preheat.backends.llamacpp.gguf import ModelFacts, Purpose
from preheat.backends.llamacpp.pooling import LlamaPoolingBackend
from preheat.backends.llamacpp.process import find_program
from preheat.backends.llamacpp.server import LlamaServer
from preheat.backends.llamacpp.sources import find_gguf
from preheat.config import ModelSettings, Settings


def open_llamacpp(models: Mapping[str, ModelSettings], settings: Settings) -> dict[str, Backend]:
    program = find_program(settings.llama_server)
    flags = {name: Flags.checked([*settings.llama_args, *model.llama_args]) for name, model in models.items()}
    backends: dict[str, Backend] = {}
    for name, model in models.items():
        path = find_gguf(model.source[0])
        facts, server = ModelFacts.read(path), LlamaServer(program, path)
        purpose = _purpose(facts, flags[name])
        if purpose == "text":
            backends[name] = LlamaBackend(server, flags[name])
        else:
            backends[name] = LlamaPoolingBackend(server, flags[name], facts, purpose)
    return backends


def _purpose(facts: ModelFacts, flags: Flags) -> Purpose:
    """The operator's flags decide for a file that does not say."""
    if flags.has(*RERANK) or flags.value("--pooling") == "rank":
        return "rerank"
    return "embeddings" if flags.has(*EMBEDDINGS) and facts.purpose == "text" else facts.purpose
