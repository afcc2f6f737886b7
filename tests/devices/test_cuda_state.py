"""Compares CUDA's recurrent layers and windows with the CPU's, in the cases that its own way of working makes hard."""

from dataclasses import replace

import numpy as np
import pytest

from preheat.devices.base import DeltaNetWeights, Norm
from preheat.devices.batch import Batch, SequenceChunk
from preheat.devices.uniform import UnsupportedSpec
from preheat.kv_layout import NULL_PAGE
from preheat.kv_spec import AttentionSpec, CacheSpec, DeltaNetSpec
from tests.support.contract import chunk_of
from tests.support.kernels import ATTENTION_TOLERANCE, CPU, ONE_HEAD, assert_alike, attend, normal, qkv_width, store_of
from tests.support.needs import CUDA

pytestmark = pytest.mark.parametrize("device", [CUDA], indirect=True)

SPEC = DeltaNetSpec(taps=4, key_heads=1, value_heads=2, key_size=32, value_size=16)
STATES = 6


class Layer:
    """One DeltaNet layer on a store of its own, whose states start with random numbers."""

    def __init__(self, device):
        self.device = device
        self.store = store_of(device, ONE_HEAD, SPEC, states=STATES)
        decay = np.array([[1e-4, 0.1], [0, 0]], np.float32)
        taps, gain = normal(0, SPEC.taps, SPEC.convolved_width, scale=0.5), normal(1, SPEC.value_size)
        self._weights = DeltaNetWeights(device.vector(taps), device.vector(decay), Norm(device.vector(gain), 1e-6))
        for index in range(STATES):
            self.store.write_state(index, 0, normal(index, SPEC.state_bytes // 4).view(np.uint8))

    def run(self, step, inputs, gates):
        tensors = self.device.upload(inputs), self.device.upload(gates)
        [result] = self.device.download(step.delta_net(*tensors, 1, self._weights))
        return result

    def states(self):
        return np.stack([self.store.read_state(index, 0, SPEC.state_bytes)().view("<f4") for index in range(STATES)])


def random_rows(seed, rows):
    """Returns a layer's inputs and its gates."""
    return normal(seed, rows, SPEC.convolved_width + SPEC.value_width), normal(seed + 1, rows, 2 * SPEC.value_heads)


def batch_of(lengths):
    """Returns a batch whose chunks take the states from the last one down."""
    return Batch([chunk_of([0] * length, state_index=STATES - 1 - place) for place, length in enumerate(lengths)])


def assert_close(actual, expected):
    """Asserts that no error is over 0.5% of the largest value, and that the CPU's values are all numbers."""
    np.testing.assert_allclose(actual, expected, atol=5e-3 * np.abs(expected).max(), rtol=0, equal_nan=False)


@pytest.mark.parametrize("period", [1, 3])
def test_chunked_prefill_is_stable_where_keys_repeat_and_overwrite_the_memory_in_full(device, period):
    inputs, gates = random_rows(2, 128)
    keys = np.s_[:, : 2 * SPEC.key_width]
    inputs[keys] = inputs[np.arange(128) % period][keys] + 0.01 * inputs[keys]
    gates[:, : SPEC.value_heads] = 8
    on_card, on_cpu = Layer(device), Layer(CPU)
    assert_close(*(layer.run(layer.store.begin_step(batch_of([128])), inputs, gates) for layer in (on_card, on_cpu)))
    assert_close(on_card.states(), on_cpu.states())


def test_the_launches_for_one_number_of_rows_serve_any_mix_of_chunks_and_padding(device):
    from preheat.devices.cuda.step import CudaStep

    on_card, on_cpu = Layer(device), Layer(CPU)
    layout = on_card.store.planner.layout(96, 0)
    step = CudaStep(on_card.store, layout)
    # The first batch has more blocks and more long chunks than the grids have room for.
    for seed, lengths in enumerate([(17, 18, 17, 2, 19), (1, 65), (1, 1, 16)]):
        batch, rows = batch_of(lengths), sum(lengths)
        inputs, gates = random_rows(seed, layout.rows)
        inputs[rows:] = gates[rows:] = np.nan
        on_card.store.upload_plan(batch, layout)
        expected = on_cpu.run(on_cpu.store.begin_step(batch), inputs[:rows], gates[:rows])
        assert_close(on_card.run(step, inputs, gates)[:rows], expected)
        assert_close(on_card.states(), on_cpu.states())


def test_a_sequence_whose_values_are_no_numbers_spoils_no_other(device):
    batch = batch_of([20, 20, 1, 1, 20])
    inputs, gates = random_rows(0, len(batch.tokens))
    on_card, on_cpu = Layer(device), Layer(CPU)
    expected = on_cpu.run(on_cpu.store.begin_step(batch), inputs, gates)
    is_spoiled = np.isin(np.arange(len(inputs)), [*batch.chunk_rows[1], *batch.chunk_rows[3]])
    inputs[is_spoiled] = gates[is_spoiled] = np.nan
    result = on_card.run(on_card.store.begin_step(batch), inputs, gates)
    assert np.isnan(result[is_spoiled]).all()
    assert_close(result[~is_spoiled], expected[~is_spoiled])
    assert_close(on_card.states()[[0, 1, 3, 5]], on_cpu.states()[[0, 1, 3, 5]])


def test_a_write_of_more_pieces_than_there_are_buffers_arrives_whole(device, monkeypatch):
    monkeypatch.setattr("preheat.devices.cuda.states._PIECE_BYTES", 500)
    store = store_of(device, ONE_HEAD, SPEC, states=1)
    state = normal(0, SPEC.state_bytes // 4).view(np.uint8)
    state[:8] = 0
    state.flags.writeable = False
    store.write_state(0, 8, state[8:])
    np.testing.assert_array_equal(store.read_state(0, 0, SPEC.state_bytes)(), state)


def test_windows_far_into_a_sequence_are_split_and_merged(device):
    sliding = AttentionSpec(2, 1, 256, window=600, keeps_only_window=True)
    chunks = [
        SequenceChunk([0] * tokens, start, [0] * 400, False, window_table=[NULL_PAGE] * dropped + [*pages])
        for tokens, start, dropped, pages in [(1, 5000, 275, range(1, 39)), (3, 2, 0, [39])]
    ]
    rows = list(normal(0, 39, 16, 2 * sliding.kv_width).astype("<f2").view(np.uint8))
    stores = [each.store(CacheSpec((sliding, ONE_HEAD)), 1, window_pages=40) for each in (device, CPU)]
    results = []
    for each, store in zip((device, CPU), stores, strict=True):
        store.windows.write_pages(range(1, 40), rows)
        results.append(attend(each, store, Batch(chunks), normal(1, 4, qkv_width(sliding))))
    assert_alike(results[:1], results[1:], ATTENTION_TOLERANCE)
    _, _, merged_rows, _ = stores[0].windows.plan[:4].tolist()
    assert merged_rows == 1


def test_delta_net_heads_of_another_size_are_refused(device):
    with pytest.raises(UnsupportedSpec, match="keys of 96 and values of 16"):
        store_of(device, ONE_HEAD, replace(SPEC, key_size=96))
