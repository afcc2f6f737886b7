"""The engines behind the gateway."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from preheat.backends.base import Backend
from preheat.backends.embedded.startup import open_embedded
from preheat.backends.llamacpp.sources import is_gguf
from preheat.backends.llamacpp.startup import open_llamacpp
from preheat.backends.onnx import open_onnx
from preheat.backends.onnx.files import is_onnx
from preheat.backends.upstream.backend import open_upstreams
from preheat.cache.prefix_cache import PrefixCache
from preheat.config import ModelSettings, Settings
from preheat.config.settings import is_url
from preheat.errors import StartupError


class Kind(NamedTuple):
    serves: Callable[[str], bool]
    open: Callable[[Mapping[str, ModelSettings], Settings, PrefixCache], Mapping[str, Backend]]
    """Gets all of its models at once, since they may share a device."""
    keys: tuple[str, ...] = ()
    """What a model's table may set besides `source` and `sort_tools`."""


KINDS = [
    Kind(is_url, open_upstreams, ("api_key", "tenant_keys", "upstream_model", "upstream_kind", "tokenizer")),
    Kind(is_gguf, open_llamacpp, ("llama_args",)),
    Kind(is_onnx, open_onnx),
    Kind(lambda source: True, open_embedded),
]


def open_backends(settings: Settings, cache: PrefixCache) -> dict[str, Backend]:
    models = settings.served_models
    kinds = {name: next(kind for kind in KINDS if kind.serves(model.source[0])) for name, model in models.items()}
    for name, kind in kinds.items():
        for key in models[name].model_fields_set - {"source", "sort_tools", *kind.keys}:
            raise StartupError(f"models.{name}.{key} does not apply to a source like {models[name].source[0]}.")
    backends: dict[str, Backend] = {}
    for kind in KINDS:
        if own := {name: model for name, model in models.items() if kinds[name] is kind}:
            backends |= kind.open(own, settings, cache)
    return {name: backends[name] for name in models}
