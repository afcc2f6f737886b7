"""These tests pin how namespaces and pages are hashed, and how token sequences are compared."""

from array import array
from dataclasses import replace

import pytest
from blake3 import blake3

from preheat.identity import CacheScope, ModelIdentity, derive_namespace, page_key
from preheat.utils.tokens import common_prefix, pack_tokens

MODEL = ModelIdentity(b"weights", 1, "f16", range(30), "rope")
SCOPE = CacheScope("acme", "salt", (("user", "u"),))


def test_namespace_and_page_keys_are_the_documented_hashes():
    fields = [b"preheat namespace v1", b"weights", b"1", b"f16", b"0:30", b"rope", b"acme", b"salt", b"user", b"u"]
    namespace_key = blake3(b"".join(len(field).to_bytes(8, "little") + field for field in fields)).digest()
    assert derive_namespace(MODEL, SCOPE).key == namespace_key
    assert page_key(namespace_key, pack_tokens([1, 258])) == blake3(namespace_key + b"\1\0\0\0\2\1\0\0").digest()


def test_a_change_to_any_field_makes_another_namespace():
    models = [
        replace(MODEL, fingerprint=b"other"),
        replace(MODEL, layout_version=2),
        replace(MODEL, dtype="q8"),
        replace(MODEL, layers=range(1, 30)),
        replace(MODEL, settings="scaled"),
    ]
    scopes = [
        SCOPE,
        replace(SCOPE, tenant="other"),
        replace(SCOPE, salt=""),
        replace(SCOPE, partition=(("user", "v"),)),
        replace(SCOPE, partition=(("prompt_cache_key", "u"),)),
        replace(SCOPE, tenant="acmes", salt="alt"),  # These are the same bytes, cut elsewhere.
    ]
    keys = [derive_namespace(model, SCOPE).key for model in models]
    keys += [derive_namespace(MODEL, scope).key for scope in scopes]
    assert len(set(keys)) == len(keys)


@pytest.mark.parametrize(("other", "length"), [([1, 2, 3], 3), ([1, 2, 3, 4], 3), ([1, 9], 1), ([], 0)])
def test_a_common_prefix_is_the_same_for_an_array_and_a_list(other, length):
    assert common_prefix(array("I", [1, 2, 3]), other) == common_prefix([1, 2, 3], other) == length
