"""What a `CacheSpec` derives. Stored snapshots depend on its identity and its row layout."""

import json

import pytest

from preheat.backends.embedded.models import describe_model
from preheat.kv_layout import RowLayout
from preheat.kv_spec import AttentionSpec, CacheSpec, ConvolutionSpec, DeltaNetSpec
from preheat.rope import Rope
from tests.support.models import HYBRID, tiny


def identity_of(*ropes):
    """Returns the identity of a model that has an attention layer for each RoPE."""
    return CacheSpec(tuple(AttentionSpec(4, 2, 16, rope=rope) for rope in ropes)).identity


def test_the_default_rope_is_spelled_as_in_the_first_release():
    assert identity_of(Rope(), Rope()) == (
        '{"rope_type":"default","rope_theta":10000.0,"partial_rotary_factor":1.0,"factor":1.0,'
        '"low_freq_factor":1.0,"high_freq_factor":4.0,"original_max_position_embeddings":8192}'
    )


def test_a_scaled_rope_is_spelled_as_in_the_first_release():
    rope = Rope(
        rope_type="llama3",
        rope_theta=500000,
        factor=32,
        low_freq_factor=0.5,
        high_freq_factor=3,
        original_max_position_embeddings=64,
    )
    assert identity_of(rope) == (
        '{"rope_type":"llama3","rope_theta":500000.0,"partial_rotary_factor":1.0,"factor":32.0,'
        '"low_freq_factor":0.5,"high_freq_factor":3.0,"original_max_position_embeddings":64}'
    )


@pytest.mark.parametrize(
    ("theta", "spelling"),
    [
        (1e6, "1000000.0"),
        (123456.789, "123456.789"),
        (1e15, "1000000000000000.0"),
        (1e16, "1e+16"),
        (1.5e16, "1.5e+16"),
        (1e-5, "0.00001"),
        (1.25e-7, "1.25e-7"),
        (float("inf"), "null"),
    ],
)
def test_numbers_are_spelled_as_in_the_first_release(theta, spelling):
    assert f'"rope_theta":{spelling},' in identity_of(Rope(rope_theta=theta))


def test_every_parameter_of_rope_enters_the_identity():
    rope = Rope(rope_type="yarn", beta_fast=16)
    assert json.loads(identity_of(rope)) == rope.model_dump()


def test_each_layers_rope_enters_the_identity():
    slow = Rope(rope_theta=1e6)
    orders = [(Rope(), Rope()), (Rope(), slow), (slow, Rope()), (Rope(), None)]
    assert len({identity_of(*ropes) for ropes in orders}) == len(orders)


def test_sizes_add_up_over_layers_of_different_shapes():
    spec = CacheSpec((AttentionSpec(4, 2, 16), DeltaNetSpec(4, 1, 2, 8, 16), AttentionSpec(4, 1, 8)))
    assert spec.row_layout == RowLayout("f16", ((64, 64), (16, 16)))
    assert spec.page_bytes() == 16 * spec.row_layout.token_bytes
    assert spec.page_bytes(element_bytes=4) == 2 * spec.page_bytes()
    assert spec.state_bytes == (3 * 48 + 2 * 8 * 16) * 4


def test_a_hybrid_model_declares_each_layer_in_its_place():
    config = json.loads((tiny(HYBRID) / "config.json").read_text())
    kinds = {"conv": ConvolutionSpec, "full_attention": AttentionSpec}
    declared = [type(layer) for layer in describe_model(config).cache_spec.layers]
    assert declared == [kinds[layer_type] for layer_type in config["layer_types"]]
