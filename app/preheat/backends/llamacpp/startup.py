"""Makes the backend that suits each GGUF: one that generates text, or one that embeds or reranks."""

from collections.abc import Mapping

from preheat.backends.base import Backend
from preheat.backends.llamacpp.backend import LlamaBackend
from preheat.backends.llamacpp.model.gguf import ModelFacts, Purpose
from preheat.backends.llamacpp.model.sources import find_gguf
from preheat.backends.llamacpp.pooling import LlamaPoolingBackend
from preheat.backends.llamacpp.server.flags import EMBEDDINGS, RERANK, Flags
from preheat.backends.llamacpp.server.program import find_program
from preheat.backends.llamacpp.server.supervisor import LlamaServer
from preheat.config import ModelSettings, Settings


def open_llamacpp(models: Mapping[str, ModelSettings], settings: Settings) -> dict[str, Backend]:
    """Returns a backend for each model, with a llama-server of its own that is not yet running."""
    program = find_program(settings.llama_server)
    # Every model's flags are checked first, since finding a GGUF may mean a long download.
    flags = {name: Flags.checked([*settings.llama_args, *model.llama_args]) for name, model in models.items()}
    backends: dict[str, Backend] = {}
    for name, model in models.items():
        path = find_gguf(model.source[0])
        facts = ModelFacts.read(path)
        server = LlamaServer(program, path)
        purpose = _purpose(facts, flags[name])
        if purpose == "text":
            backends[name] = LlamaBackend(server, flags[name])
        else:
            backends[name] = LlamaPoolingBackend(server, flags[name], facts, purpose)
    return backends


def _purpose(facts: ModelFacts, flags: Flags) -> Purpose:
    """Returns what a model is served for. The operator's flags decide for a file that does not say."""
    if flags.has(*RERANK) or flags.value("--pooling") == "rank":
        return "rerank"
    if flags.has(*EMBEDDINGS) and facts.purpose == "text":
        return "embeddings"
    return facts.purpose
