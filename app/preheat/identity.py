"""Names for cached state, the same in every process and on every machine."""

from dataclasses import dataclass
from typing import NewType

from blake3 import blake3

from preheat.utils.tokens import TOKEN_BYTES

Key = NewType("Key", bytes)

STATE_MARK = b"\xff" * TOKEN_BYTES
"""No model has this token. It starts the label of a state's snapshot."""


@dataclass(frozen=True)
class ModelIdentity:
    """Everything but the tokens that decides a model's state."""

    fingerprint: bytes
    layout_version: int
    dtype: str
    layers: range
    settings: str

    @property
    def tag(self) -> int:
        """64 bits of the fingerprint, which tell an operator whose snapshot it is. Matching never relies on it."""
        return int.from_bytes(self.fingerprint[:8], "little")


@dataclass(frozen=True)
class CacheScope:
    """Who may share a request's state. The salt and the partition can only narrow the tenant."""

    tenant: str
    salt: str = ""
    partition: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Namespace:
    key: Key
    tenant: str
    model: int
    """`ModelIdentity.tag`"""


def derive_namespace(model: ModelIdentity, scope: CacheScope) -> Namespace:
    fields = [
        str(model.layout_version),
        model.dtype,
        f"{model.layers.start}:{model.layers.stop}",
        model.settings,
        scope.tenant,
        scope.salt,
        *(text for pair in sorted(scope.partition) for text in pair),
    ]
    hasher = blake3()
    for field in (b"preheat namespace v1", model.fingerprint, *(text.encode() for text in fields)):
        hasher.update(len(field).to_bytes(8, "little") + field)
    return Namespace(Key(hasher.digest()), scope.tenant, model.tag)


def page_key(parent: Key, tokens: bytes) -> Key:
    """A namespace's key is the parent of its first pages."""
    return Key(blake3(parent + tokens).digest())
