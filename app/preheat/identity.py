"""Names for cached state, the same in every process and on every machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NewType

import numpy as np
from blake3 import blake3

Key = NewType("Key", bytes)

PAGE_SIZE = 16
TOKEN_BYTES = 4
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
class Scope:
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


def derive_namespace(model: ModelIdentity, scope: Scope) -> Namespace:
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


def pack_tokens(tokens: Sequence[int]) -> bytes:
    return np.asarray(tokens, "<u4").tobytes()


def common_prefix(a: Sequence[int], b: Sequence[int]) -> int:
    length = min(len(a), len(b))
    if a[:length] == b[:length]:
        return length
    differing = np.flatnonzero(np.asarray(a[:length]) != np.asarray(b[:length]))
    return int(differing[0]) if len(differing) else length  # a list never equals an array


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_SIZE)
