"""The engines behind the gateway."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from preheat.backends.base import Backend
from preheat.backends.embedded.startup import open_embedded
from preheat.cache.prefix_cache import PrefixCache
from preheat.config import ModelSettings, Settings
from preheat.errors import StartupError


class Kind(NamedTuple):
    serves: Callable[[ModelSettings], bool]
    open: Callable[[Mapping[str, ModelSettings], Settings, PrefixCache], Mapping[str, Backend]]
    """Gets all of its models at once, since they may share a device."""


KINDS = [
    Kind(lambda model: len(model.source) == 1 and "://" not in model.source[0], open_embedded),
]


def open_backends(settings: Settings, cache: PrefixCache) -> dict[str, Backend]:
    models = settings.served_models
    kinds = {name: next((kind for kind in KINDS if kind.serves(model)), None) for name, model in models.items()}
    for name, kind in kinds.items():
        if kind is None:
            raise StartupError(f"{name}: upstream servers are not built yet. Name one Hugging Face id, or one folder.")
    backends: dict[str, Backend] = {}
    for kind in KINDS:
        if own := {name: model for name, model in models.items() if kinds[name] is kind}:
            backends |= kind.open(own, settings, cache)
    return {name: backends[name] for name in models}
