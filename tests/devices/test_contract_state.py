"""The contract of devices/base.py for recurrent state and for windows, on each device, against plain NumPy."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest

from preheat.devices.base import DeltaNetWeights, Norm
from preheat.devices.batch import Batch, SequenceChunk
from preheat.kv_layout import NULL_PAGE
from preheat.kv_spec import AttentionSpec, CacheSpec, ConvolutionSpec, DeltaNetSpec
from preheat.rope import Rope
from tests.support.contract import (
    EPSILON,
    SMALL_ATTENTION,
    assert_products,
    assert_results,
    attention,
    chunk_of,
    normal,
    rms_norm,
    sigmoid,
    silu,
)

DELTA_NET = DeltaNetSpec(taps=4, key_heads=2, value_heads=4, key_size=16, value_size=32)


def delta_net_weights(spec, seed):
    """Returns the taps, the decay and the gain. One head forgets almost at once, and one hardly at all."""
    decay = np.stack([np.geomspace(0.002, 16, spec.value_heads), normal(seed, spec.value_heads)]).astype(np.float32)
    return normal(seed + 1, spec.taps, spec.convolved_width) * 0.5, decay, normal(seed + 2, spec.value_size)


def delta_net(spec, inputs, gates, taps, decay, gain):
    """Returns the results of one whole sequence, which starts from zeros, and the state that it leaves."""
    signal, output_gates = np.split(inputs.astype(np.float64), [spec.convolved_width], axis=1)
    padded = np.pad(signal, ((spec.taps - 1, 0), (0, 0)))
    memory = np.zeros((spec.value_heads, spec.key_size, spec.value_size))
    results = np.zeros((len(inputs), spec.value_heads, spec.value_size))
    for token in range(len(inputs)):
        convolved = silu((padded[token : token + spec.taps] * taps).sum(axis=0))
        queries, keys = convolved[: 2 * spec.key_width].reshape(2, spec.key_heads, -1)
        values = convolved[2 * spec.key_width :].reshape(spec.value_heads, -1)
        for head, (b, a) in enumerate(gates[token].reshape(2, -1).T):
            query, key = queries[head // spec.group_size], keys[head // spec.group_size]
            query = query / np.sqrt(query @ query + 1e-6) / np.sqrt(spec.key_size)
            key = key / np.sqrt(key @ key + 1e-6)
            memory[head] *= np.exp(-decay[0, head] * np.log1p(np.exp(a + decay[1, head])))
            memory[head] += np.outer(key, sigmoid(b) * (values[head] - key @ memory[head]))
            results[token, head] = rms_norm(query @ memory[head], gain)
    state = np.concatenate([padded[len(inputs) :].ravel(), memory.ravel()])
    return results.reshape(len(inputs), -1) * silu(output_gates), state


def check_delta_net(device, spec, steps):
    """Runs sequences through two layers. Each step gives the length of every sequence's next chunk, which may be 0."""
    store = device.store(CacheSpec((spec, SMALL_ATTENTION, spec)), 1, states=9)
    state_indices = [8, 0, 3][: len(steps[0])]
    ends = np.cumsum(steps, axis=0)
    width = spec.convolved_width + spec.value_width
    cases = {}
    for layer, sequence in product((0, 2), range(len(state_indices))):
        tokens = ends[-1, sequence]
        arrays = normal(layer + 10 * sequence, tokens, width), normal(layer + sequence, tokens, 2 * spec.value_heads)
        cases[layer, sequence] = (*arrays, *delta_net(spec, *arrays, *delta_net_weights(spec, layer)))

    for lengths, step_ends in zip(steps, ends, strict=True):
        present = np.flatnonzero(lengths)
        chunks = [chunk_of([0] * lengths[sequence], state_index=state_indices[sequence]) for sequence in present]
        step = store.begin_step(Batch(chunks))
        rows = {sequence: slice(step_ends[sequence] - lengths[sequence], step_ends[sequence]) for sequence in present}
        for layer in (0, 2):
            inputs, gates, expected = (
                np.concatenate([cases[layer, sequence][part][rows[sequence]] for sequence in present])
                for part in range(3)
            )
            taps, decay, gain = map(device.vector, delta_net_weights(spec, layer))
            tensors = [device.upload(inputs), device.upload(gates)]
            result = step.delta_net(*tensors, layer, DeltaNetWeights(taps, decay, Norm(gain, EPSILON)))
            assert_products(device, [result, *tensors], [expected, inputs, gates], in_a_row=4)

    for sequence, index in enumerate(state_indices):
        state = store.read_state(index, 0, 2 * spec.state_bytes)().view("<f4")
        np.testing.assert_allclose(state, np.concatenate([cases[0, sequence][3], cases[2, sequence][3]]), atol=4e-3)


def test_delta_net_carries_each_sequences_state_through_prefill_decode_and_mixed_batches(device):
    check_delta_net(device, DELTA_NET, [(150, 2, 1), (1, 1, 1), (1, 64, 17), (0, 3, 0), (1, 0, 1)])


def test_delta_net_takes_heads_of_the_published_size(device):
    check_delta_net(device, DeltaNetSpec(4, 1, 3, 128, 128), [(70,), (1,)])


@pytest.mark.parametrize("layer", [ConvolutionSpec(3, 8), DELTA_NET], ids=["convolution", "delta-net"])
def test_states_are_written_copied_zeroed_and_read_in_any_ranges(device, layer):
    spec = CacheSpec((layer, SMALL_ATTENTION, layer, layer))
    size = spec.state_bytes
    store = device.store(spec, 1, states=3)
    state = normal(0, size // 4).view(np.uint8)
    cut = layer.state_bytes + 20
    store.write_state(2, cut, state[cut:])
    store.write_state(2, 0, state[:cut])
    store.copy_state(2, 0)
    captured = [store.read_state(2, 0, 4), store.read_state(2, 4, size - 8), store.read_state(2, size - 8, size)]
    store.zero_state(2)
    assert store.states == 3
    np.testing.assert_array_equal(np.concatenate([collect() for collect in captured]), state)
    np.testing.assert_array_equal(store.read_state(0, 0, size)(), state)
    assert not store.read_state(1, 0, size)().any()
    assert not store.read_state(2, 0, size)().any()


GLOBAL = AttentionSpec(4, 1, 64, scale=0.2, rope=Rope(rope_theta=1000))
SLIDING = AttentionSpec(4, 2, 16, window=20, rope=Rope(rope_theta=100), keeps_only_window=True)


def test_sliding_layers_of_another_shape_need_only_the_pages_of_their_window(device):
    specs = {0: SLIDING, 1: GLOBAL, 2: SLIDING}
    store = device.store(CacheSpec((*specs.values(), None)), 19, window_pages=12)
    qkv = {layer: normal(layer, 300, spec.query_width + 2 * spec.kv_width) for layer, spec in specs.items()}
    references = {layer: attention(qkv[layer], spec) for layer, spec in specs.items()}
    for start, end in [(0, 130), (130, 131), (131, 270), (270, 299), (299, 300)]:
        first_needed = max(start + 1 - SLIDING.window, 0) // 16
        window_table = [NULL_PAGE if page < first_needed else 1 + page % 11 for page in range(-(-end // 16))]
        chunk = SequenceChunk([0] * (end - start), start, range(19), False, window_table=window_table)
        step = store.begin_step(Batch([chunk]))
        results = [step.attention(device.upload(qkv[layer][start:end]), layer) for layer in specs]
        assert_results(device, results, [references[layer][start:end] for layer in specs], tolerance=5e-3)

    [rows] = store.windows.read_pages([window_table[-1]], [12])()
    values = np.stack([qkv[layer][288:, -SLIDING.kv_width :] for layer in (0, 2)], axis=1)
    np.testing.assert_allclose(rows.view("<f2").reshape(12, 2, 2, -1)[:, :, 1], values, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("layer", [0, 1], ids=["sliding", "global"])
def test_a_layer_with_only_queries_attends_to_an_earlier_layers_kv(device, layer):
    spec = (SLIDING, GLOBAL)[layer]
    store = device.store(CacheSpec((SLIDING, GLOBAL, None)), 3, window_pages=4)
    qkv = normal(0, 41, spec.query_width + 2 * spec.kv_width)
    queries = normal(1, 41, spec.query_width)
    gains = normal(2, 3, spec.head_size)
    later_gains = np.vstack([normal(3, 1, spec.head_size), gains[1:]])
    expected = attention(np.hstack([queries, qkv[:, spec.query_width :]]), spec, later_gains)
    for start, end in [(0, 40), (40, 41)]:
        step = store.begin_step(
            Batch([SequenceChunk([0] * (end - start), start, [0, 1, 2], False, window_table=[1, 2, 3])])
        )
        step.attention(device.upload(qkv[start:end]), layer, Norm(device.vector(gains), EPSILON))
        query_norm = Norm(device.vector(later_gains[:1]), EPSILON)
        result = step.attention(device.upload(queries[start:end]), layer, query_norm, queries_only=True)
        assert_results(device, [result], [expected[start:end]], tolerance=1e-2)


def test_attention_takes_heads_of_512_dimensions(device):
    spec = replace(GLOBAL, heads=8, head_size=512, scale=None)
    store = device.store(CacheSpec((spec,)), 3)
    qkv = normal(0, 41, 10 * 512)
    expected = attention(qkv, spec)
    for start, end in [(0, 40), (40, 41)]:
        step = store.begin_step(Batch([SequenceChunk([0] * (end - start), start, [2, 0, 1], False)]))
        assert_results(device, [step.attention(device.upload(qkv[start:end]), 0)], [expected[start:end]], 5e-3)
