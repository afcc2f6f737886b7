from array import array
from dataclasses import replace

import pytest
from blake3 import blake3

from preheat.identity import CacheScope, ModelIdentity, derive_namespace, page_key
from preheat.utils.tokens import common_prefix, pack_tokens

MODEL = ModelIdentity(b"weights", 1, "f16", range(30), "rope")
SCOPE = CacheScope("acme", "salt", (("user", "u"),))


def test_keys_are_stable():
    fields = [b"preheat namespace v1", b"weights", b"1", b"f16", b"0:30", b"rope", b"acme", b"salt", b"user", b"u"]
    namespace = blake3(b"".join(len(field).to_bytes(8, "little") + field for field in fields)).digest()
    assert derive_namespace(MODEL, SCOPE).key == namespace
    assert page_key(namespace, pack_tokens([1, 258])) == blake3(namespace + b"\1\0\0\0\2\1\0\0").digest()


def test_every_field_makes_another_namespace():
    models = [
        replace(MODEL, **change)
        for change in (
            {"fingerprint": b"other"},
            {"layout_version": 2},
            {"dtype": "q8"},
            {"layers": range(1, 30)},
            {"settings": "scaled"},
        )
    ]
    scopes = [
        SCOPE,
        replace(SCOPE, tenant="other"),
        replace(SCOPE, salt=""),
        replace(SCOPE, partition=(("user", "v"),)),
        replace(SCOPE, partition=(("prompt_cache_key", "u"),)),
        replace(SCOPE, tenant="acmes", salt="alt"),  # the same bytes, cut elsewhere
    ]
    keys = [derive_namespace(model, SCOPE).key for model in models]
    keys += [derive_namespace(MODEL, scope).key for scope in scopes]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(("other", "length"), [([1, 2, 3], 3), ([1, 2, 3, 4], 3), ([1, 9], 1), ([], 0)])
def test_a_common_prefix_does_not_depend_on_how_tokens_are_held(other, length):
    assert common_prefix(array("I", [1, 2, 3]), other) == common_prefix([1, 2, 3], other) == length
