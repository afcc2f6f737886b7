"""What each kind of server does with a namespace's secret value. docs/backends.md gives the sources."""

from collections.abc import Collection
from typing import NamedTuple

from preheat.backends.base import Isolation
from preheat.config.settings import UpstreamKind


class Traits(NamedTuple):
    salt_field: str | None
    isolation: Isolation
    owner: str | None = None
    """The `owned_by` in its list of models."""


TRAITS: dict[UpstreamKind, Traits] = {
    "vllm": Traits("cache_salt", "delegated", "vllm"),
    "sglang": Traits("cache_salt", "delegated", "sglang"),
    "preheat": Traits("cache_salt", "delegated", "preheat"),
    "openai": Traits("prompt_cache_key", "absent"),  # it steers routing, and is not promised to keep keys apart
    "llama.cpp": Traits(None, "absent", "llamacpp"),
    "ollama": Traits(None, "absent", "library"),
    "other": Traits(None, "absent"),  # a strict server refuses a field that it does not know
}


def detect_kind(host: str, owners: Collection[object]) -> UpstreamKind:
    if host == "api.openai.com":
        return "openai"
    return next((kind for kind, traits in TRAITS.items() if traits.owner and traits.owner in owners), "other")
