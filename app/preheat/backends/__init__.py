"""A backend answers the requests for one model. This module picks the kind that suits each source, and opens it."""

import pkgutil
from collections.abc import Callable, Mapping
from typing import NamedTuple

from preheat.backends.base import Backend
from preheat.backends.llamacpp.model.sources import is_gguf
from preheat.backends.onnx.files import is_onnx
from preheat.config import ModelSettings, Settings
from preheat.config.settings import is_url, is_vllm
from preheat.errors import StartupError

Opener = Callable[[Mapping[str, ModelSettings], Settings], Mapping[str, Backend]]
"""An opener makes the backends for all the models of its kind at once, since they may share a device."""

_COMMON_KEYS = ("source", "sort_tools", "defer", "defaults")


class BackendKind(NamedTuple):
    """One row of the table of backends."""

    serves: Callable[[str], bool]
    """This function says whether a model's source is of this kind."""
    opener: str
    """The import path of the kind's `Opener`. Only the kinds in use are imported, since each brings slow imports."""
    keys: tuple[str, ...] = ()
    """The config keys that a model of this kind may set, besides those that every model may."""


KINDS = [
    BackendKind(is_vllm, "preheat.backends.vllm.startup:open_vllm", ("vllm_args",)),
    BackendKind(
        is_url,
        "preheat.backends.upstream.backend:open_upstreams",
        ("api_key", "tenant_keys", "upstream_model", "upstream_kind", "tokenizer"),
    ),
    BackendKind(is_gguf, "preheat.backends.llamacpp.startup:open_llamacpp", ("llama_args",)),
    BackendKind(is_onnx, "preheat.backends.onnx:open_onnx"),
    BackendKind(lambda source: True, "preheat.backends.embedded.startup:open_embedded", ("quantize",)),
]
"""A source belongs to the first kind that serves it, so the embedded engine gets whatever no other kind claims."""


def open_backends(settings: Settings) -> dict[str, Backend]:
    """Returns each configured model's backend, by name and in the config's order. None of them has been started."""
    models = settings.served_models
    kinds = {name: _kind_of(model) for name, model in models.items()}
    for name, model in models.items():
        _check_keys(name, model, kinds[name])
        _check_quantize(settings, model, kinds[name])
    backends: dict[str, Backend] = {}
    for kind in KINDS:
        models_of_kind = {name: model for name, model in models.items() if kinds[name] is kind}
        if models_of_kind:
            opener: Opener = pkgutil.resolve_name(kind.opener)
            backends |= opener(models_of_kind, settings)
    return {name: backends[name] for name in models}


def _kind_of(model: ModelSettings) -> BackendKind:
    return next(kind for kind in KINDS if kind.serves(model.source[0]))


def _check_keys(name: str, model: ModelSettings, kind: BackendKind) -> None:
    """Refuses a config key that the model's kind of backend would ignore."""
    ignored_keys = sorted(model.model_fields_set - {*_COMMON_KEYS, *kind.keys})
    if ignored_keys:
        raise StartupError(f"models.{name}.{ignored_keys[0]} does not apply to a source like {model.source[0]}.")


def _check_quantize(settings: Settings, model: ModelSettings, kind: BackendKind) -> None:
    """Refuses --quantize if one of the models would ignore it."""
    if settings.quantize and "quantize" not in kind.keys:
        raise StartupError(
            f"--quantize applies only to Hugging Face checkpoints, and not to a source like {model.source[0]}. "
            "Leave it out, or set quantize in the tables of the models that it is for."
        )
