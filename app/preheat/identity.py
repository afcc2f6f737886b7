"""These types and hashes name cached state. A name is the same in every process, on every machine and in every release.

A namespace's key hashes all that decides the state apart from the tokens. Each page's key then hashes its parent's
key and its own tokens, so it stands for the whole prefix that ends with that page.
"""

import secrets
from dataclasses import dataclass
from typing import NewType

from blake3 import blake3

from preheat.utils.tokens import TOKEN_BYTES

Key = NewType("Key", bytes)
"""A key is the 32-byte BLAKE3 hash that names a namespace or a page."""

STATE_MARK = b"\xff" * TOKEN_BYTES
"""No model has this token id, so it starts the label that a checkpoint has in place of tokens."""


@dataclass(frozen=True)
class ModelIdentity:
    """A model's identity holds everything but the tokens that decides the bytes of its state."""

    fingerprint: bytes
    """This is a hash of the weights' content."""
    layout_version: int
    dtype: str
    layers: range
    settings: str
    """This text spells out the settings that change KV, such as the RoPE parameters."""

    @property
    def tag(self) -> int:
        """Returns 64 bits of the fingerprint, which show an operator whose snapshot a file is. No match uses them."""
        return int.from_bytes(self.fingerprint[:8], "little")


@dataclass(frozen=True)
class CacheScope:
    """A scope says who may share a request's state. The salt and the partition can only narrow the tenant."""

    tenant: str
    salt: str = ""
    partition: tuple[tuple[str, str], ...] = ()
    """These are the names and values of the request fields that `partition_by` lists."""


@dataclass(frozen=True)
class Namespace:
    """A namespace is one model within one scope. Only prompts of the same namespace share pages."""

    key: Key
    tenant: str
    model: int
    """This is the model's `ModelIdentity.tag`."""


def derive_namespace(model: ModelIdentity, scope: CacheScope) -> Namespace:
    """Hashes a model and a scope into a namespace. The fields and their order are a stored format."""
    text_fields = [
        str(model.layout_version),
        model.dtype,
        f"{model.layers.start}:{model.layers.stop}",
        model.settings,
        scope.tenant,
        scope.salt,
    ]
    for name, value in sorted(scope.partition):
        text_fields += [name, value]
    hasher = blake3()
    for field in (b"preheat namespace v1", model.fingerprint, *(text.encode() for text in text_fields)):
        # Without the length, the same bytes cut into other fields would give the same key.
        hasher.update(len(field).to_bytes(8, "little") + field)
    return Namespace(Key(hasher.digest()), scope.tenant, model.tag)


def private_namespace(model: ModelIdentity, tenant: str) -> Namespace:
    """Returns a random namespace, in which a prompt that is not to be cached shares nothing with any other."""
    return derive_namespace(model, CacheScope(tenant, salt=secrets.token_hex(16)))


def page_key(parent: Key, tokens: bytes) -> Key:
    """Returns the key of the page with these packed tokens. The parent of a first page is its namespace's key."""
    return Key(blake3(parent + tokens).digest())
