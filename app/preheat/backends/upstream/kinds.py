"""This module says how each kind of server is recognized, and takes a salt. docs/backends.md gives the sources."""

from collections.abc import Collection
from typing import NamedTuple

from preheat.backends.base import Isolation
from preheat.config.settings import UpstreamKind


class Traits(NamedTuple):
    """These are the ways in which one kind of server differs from the others."""

    salt_field: str | None
    """The namespace's salt is sent in this field of the body. None means that the server has no such field."""
    isolation: Isolation
    owner: str | None = None
    """The server gives this as `owned_by` in its list of models, and is recognized by it."""


TRAITS: dict[UpstreamKind, Traits] = {
    "vllm": Traits("cache_salt", "delegated", "vllm"),
    "sglang": Traits("cache_salt", "delegated", "sglang"),
    "preheat": Traits("cache_salt", "delegated", "preheat"),
    # This field steers OpenAI's routing. OpenAI does not promise that different values keep caches apart.
    "openai": Traits("prompt_cache_key", "absent"),
    "llama.cpp": Traits(None, "absent", "llamacpp"),
    "ollama": Traits(None, "absent", "library"),
    # An unknown server gets no salt, since a strict one refuses a field that it does not know.
    "other": Traits(None, "absent"),
}


def detect_kind(host: str, owners: Collection[object]) -> UpstreamKind:
    """Recognizes a server by its host name, or by the `owned_by` values in its list of models."""
    if host == "api.openai.com":
        return "openai"
    for kind, traits in TRAITS.items():
        if traits.owner and traits.owner in owners:
            return kind
    return "other"
