"""The engines behind the gateway."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import NamedTuple

from preheat.backends.base import Backend
from preheat.backends.llamacpp.sources import is_gguf
from preheat.backends.onnx.files import is_onnx
from preheat.config import ModelSettings, Settings
from preheat.config.settings import is_url
from preheat.errors import StartupError

Opener = Callable[[Mapping[str, ModelSettings], Settings], Mapping[str, Backend]]
"""An opener gets all the models of its kind at once, since they may share a device."""


class Kind(NamedTuple):
    serves: Callable[[str], bool]
    opener: str
    """The import path of its `Opener`. Only the kinds in use are imported, since each brings slow imports."""
    keys: tuple[str, ...] = ()
    """What a model's table may set besides `source` and `sort_tools`."""


KINDS = [
    Kind(
        is_url,
        "preheat.backends.upstream.backend:open_upstreams",
        ("api_key", "tenant_keys", "upstream_model", "upstream_kind", "tokenizer"),
    ),
    Kind(is_gguf, "preheat.backends.llamacpp.startup:open_llamacpp", ("llama_args",)),
    Kind(is_onnx, "preheat.backends.onnx:open_onnx"),
    Kind(lambda source: True, "preheat.backends.embedded.startup:open_embedded"),
]


def open_backends(settings: Settings) -> dict[str, Backend]:
    models = settings.served_models
    kinds = {name: next(kind for kind in KINDS if kind.serves(model.source[0])) for name, model in models.items()}
    for name, kind in kinds.items():
        for key in models[name].model_fields_set - {"source", "sort_tools", *kind.keys}:
            raise StartupError(f"models.{name}.{key} does not apply to a source like {models[name].source[0]}.")
    backends: dict[str, Backend] = {}
    for kind in KINDS:
        if models_of_kind := {name: model for name, model in models.items() if kinds[name] is kind}:
            opener: Opener = pkgutil.resolve_name(kind.opener)
            backends |= opener(models_of_kind, settings)
    return {name: backends[name] for name in models}
