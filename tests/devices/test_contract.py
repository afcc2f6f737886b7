"""The contract of devices/base.py: each operation, on each device, against plain NumPy.

Results are read only after later operations have run, so a device that reused a living tensor's memory would fail.
"""

from itertools import product
from typing import get_args

import numpy as np
import pytest

from preheat.devices.base import Activation, Norm
from preheat.devices.batch import Batch, SequenceChunk
from preheat.devices.uniform import UnsupportedSpec
from preheat.kv_spec import AttentionSpec, CacheSpec, ConvolutionSpec, DeltaNetSpec
from preheat.rope import Rope
from tests.support.contract import (
    ACTIVATIONS,
    EPSILON,
    ROW_COUNTS,
    SMALL_ATTENTION,
    WIDTH,
    assert_products,
    assert_results,
    attention,
    begin_step,
    chunk_of,
    normal,
    rms_norm,
    silu,
    weights,
)


@pytest.mark.parametrize("rows", ROW_COUNTS)
def test_two_linear_results_of_one_width_are_both_kept(device, rows):
    x = normal(0, rows, WIDTH)
    gain = normal(1, WIDTH)
    layers = [weights(2, 48), weights(3, 48)]
    tensor = device.upload(x)
    norm = Norm(device.vector(gain), EPSILON)
    results = [device.linear(tensor, device.matrix(layer), norm) for layer in layers]
    assert_products(device, results, [rms_norm(x, gain) @ layer.T for layer in layers])


@pytest.mark.parametrize("rows", ROW_COUNTS)
def test_one_matrix_follows_the_norm_of_each_call(device, rows):
    x = normal(0, rows, WIDTH)
    gain = normal(1, WIDTH)
    tensor = device.upload(x)
    matrix = device.matrix(weights(2, 48))
    single = device.vector(gain)
    double = device.vector(gain * 2)
    for vector, factor, epsilon in [(single, 1, EPSILON), (double, 2, EPSILON), (double, 2, 1.0)]:
        # Each result is dropped before the next call, which can therefore get the same buffers.
        expected = rms_norm(x, gain * factor, epsilon) @ weights(2, 48).T
        assert_products(device, [device.linear(tensor, matrix, Norm(vector, epsilon))], [expected])


@pytest.mark.parametrize("rows", [3, 40])
@pytest.mark.parametrize("gated", [False, True])
def test_linear_takes_every_combination_of_its_options(device, rows, gated):
    x = normal(0, rows, WIDTH)
    gain = normal(1, WIDTH)
    layer = weights(2, 42)  # Neither 42 nor 21 is a whole number of quads.
    bias = normal(3, 42)
    residual = normal(4, rows, 21 if gated else 42)
    x_tensor = device.upload(x)
    residual_tensor = device.upload(residual)
    matrix = device.matrix(layer, bias, gated=gated)
    norms = [None, Norm(device.vector(gain), EPSILON)]
    for norm, activation, has_residual in product(norms, [None, *get_args(Activation)], [False, True]):
        expected = (rms_norm(x, gain) if norm else x) @ layer.T + bias
        up = 1
        if gated:
            expected, up = np.split(expected, 2, axis=1)
        expected = ACTIVATIONS[activation](expected) * up + (residual if has_residual else 0)
        result = device.linear(x_tensor, matrix, norm, activation, residual_tensor if has_residual else None)
        assert_products(device, [result], [expected])
        assert_results(device, [x_tensor, residual_tensor], [x, residual], tolerance=0)
        del result  # The next call can then get the same buffers, with other options.


@pytest.mark.parametrize("rows", ROW_COUNTS)
def test_one_matrix_follows_the_input_and_the_residual_of_each_call(device, rows):
    arrays = [normal(seed, rows, WIDTH) for seed in range(2)]
    tensors = [device.upload(array) for array in arrays]
    matrix = device.matrix(weights(2, WIDTH))
    for x, residual in product(range(2), repeat=2):
        expected = arrays[residual] + arrays[x] @ weights(2, WIDTH).T
        assert_products(device, [device.linear(tensors[x], matrix, residual=tensors[residual])], [expected])


@pytest.mark.parametrize("rows", ROW_COUNTS)
def test_rms_norm_follows_the_weights_of_each_call(device, rows):
    x = normal(0, rows, 260)
    tensor = device.upload(x)
    cases = [(normal(1, 260), EPSILON), (normal(2, 260), 1.0)]
    results = [device.rms_norm(tensor, Norm(device.vector(gain), epsilon)) for gain, epsilon in cases]
    assert_results(device, [*results, tensor], [*(rms_norm(x, gain, epsilon) for gain, epsilon in cases), x])


@pytest.mark.parametrize("rows", ROW_COUNTS)
def test_add_and_multiply_work_element_by_element(device, rows):
    a = normal(0, rows, 301)
    b = normal(1, rows, 301)
    left = device.upload(a)
    right = device.upload(b)
    results = [device.add(left, right), device.multiply(left, right), device.multiply(left, left), left, right]
    assert_results(device, results, [a + b, a * b, a * a, a, b])


@pytest.mark.parametrize("rows", ROW_COUNTS)
def test_rows_are_scaled_capped_and_reordered(device, rows):
    x = normal(0, rows, 301) * 20
    x[0, :2] = [-1e6, 1e6]
    column = normal(1, rows, 1)
    order = np.random.default_rng(0).permutation(301)
    tensor = device.upload(x)
    results = [
        device.multiply(tensor, device.upload(column)),
        device.scale(tensor, 0.3),
        device.scale(tensor, -7),
        device.soft_cap(tensor, 30),
        device.reorder_columns(tensor, device.vector(order)),
        tensor,
    ]
    assert_results(device, results, [x * column, x * 0.3, x * -7, 30 * np.tanh(x / 30), x[:, order], x])


@pytest.mark.parametrize("rows", ROW_COUNTS)
def test_layers_with_a_separate_gate_and_a_post_norm_can_be_composed(device, rows):
    expected = normal(0, rows, WIDTH)
    gain = normal(1, WIDTH)
    gate, up, down = (weights(seed, WIDTH) for seed in (2, 3, 4))
    x = device.upload(expected)
    norm = Norm(device.vector(gain), EPSILON)
    gate_matrix, up_matrix, down_matrix = (device.matrix(layer) for layer in (gate, up, down))
    for _ in range(3):
        normed = device.rms_norm(x, norm)
        inner = device.multiply(device.linear(normed, gate_matrix, activation="silu"), device.linear(normed, up_matrix))
        x = device.add(x, device.rms_norm(device.linear(inner, down_matrix), norm))

        normed = rms_norm(expected, gain)
        expected = expected + rms_norm((silu(normed @ gate.T) * (normed @ up.T)) @ down.T, gain)
    assert_products(device, [x], [expected], in_a_row=6)


def test_an_uploaded_tensor_does_not_follow_its_array(device):
    array = np.ones((2, WIDTH), np.float32)
    tensor = device.upload(array)
    array[:] = 0
    assert_results(device, [tensor], [np.ones((2, WIDTH))])


def test_tensors_and_weights_of_the_wrong_shape_are_refused(device):
    x = device.upload(normal(0, 3, WIDTH))
    one_row = device.upload(normal(1, 1, WIDTH))
    mistakes = [
        lambda: device.linear(x, device.matrix(weights(2, WIDTH, inputs=128))),
        lambda: device.linear(x, device.matrix(weights(2, WIDTH)), Norm(device.vector(normal(3, 32)), EPSILON)),
        lambda: device.linear(x, device.matrix(weights(2, WIDTH)), residual=one_row),
        lambda: device.add(x, one_row),
        lambda: device.multiply(x, one_row),
    ]
    for mistake in mistakes:
        with pytest.raises(ValueError, match=r"shape|mismatch|elements"):
            mistake()


@pytest.mark.parametrize("rows", ROW_COUNTS)
def test_embed_looks_the_tokens_up_in_each_table(device, rows):
    tokens = np.random.default_rng(0).integers(50, size=rows).tolist()
    tables = [weights(1, 50), weights(2, 50)]
    step = begin_step(device, chunk_of(tokens[:1]), chunk_of(tokens[1:]))
    results = [step.embed(device.matrix(table)) for table in tables]
    assert_results(device, results, [table[tokens] for table in tables], tolerance=0)


@pytest.mark.parametrize(
    ("chunks", "logit_rows"),
    [
        ([(5, True), (30, False), (1, True), (40, True)], [4, 35, 75]),
        ([(1, True), (1, True)], [0, 1]),
        ([(5, False)], []),
    ],
)
def test_select_rows_keeps_the_last_row_of_each_chunk_that_wants_logits(device, chunks, logit_rows):
    step = begin_step(device, *(chunk_of([0] * length, wants_logits) for length, wants_logits in chunks))
    arrays = [normal(seed, sum(length for length, _ in chunks), 30) for seed in range(3)]
    results = [step.select_rows(device.upload(array)) for array in arrays]
    assert_results(device, results, [array[logit_rows] for array in arrays], tolerance=0)


def test_a_tensor_with_no_rows_goes_through_every_operation(device):
    x = device.upload(normal(0, 0, WIDTH))
    norm = Norm(device.vector(normal(1, WIDTH)), EPSILON)
    x = device.linear(x, device.matrix(weights(2, 2 * WIDTH), gated=True), norm, "silu", residual=x)
    x = device.add(x, device.multiply(x, device.rms_norm(x, norm)))
    x = device.reorder_columns(device.soft_cap(device.scale(x, 2), 30), device.vector(np.arange(WIDTH)))
    assert_results(device, [x], [np.zeros((0, WIDTH))])


def test_attention_follows_each_layers_spec_through_prefill_and_decode(device):
    rope = Rope(rope_theta=100)
    specs = {0: AttentionSpec(4, 2, 16, rope=rope), 2: AttentionSpec(4, 2, 16, scale=0.1, window=20, rope=rope)}
    store = device.store(CacheSpec((specs[0], ConvolutionSpec(3, 8), specs[2])), 8, states=1)
    page_table = [5, 2, 7, 0, 1, 3]
    qkv = {layer: normal(layer, 75, 8 * 16) for layer in specs}
    results = []
    expected = []
    for start, end in [(0, 70), (70, 73), (73, 74), (74, 75)]:
        step = store.begin_step(Batch([SequenceChunk([0] * (end - start), start, page_table, False)]))
        for layer, spec in specs.items():
            inputs = device.upload(qkv[layer][start:end])
            results += [step.attention(inputs, layer), inputs]
            expected += [attention(qkv[layer], spec)[start:end], qkv[layer][start:end]]
    # A key can round to the neighbouring float16.
    assert_results(device, results, expected, tolerance=5e-3)


def test_one_attention_layer_follows_the_input_and_the_head_norm_of_each_call(device):
    spec = AttentionSpec(4, 2, 16, rope=Rope(rope_theta=100))
    step = device.store(CacheSpec((spec,)), 1).begin_step(Batch([SequenceChunk([0] * 9, 0, [0], False)]))
    arrays = [normal(seed, 9, 8 * 16) for seed in range(2)]
    tensors = [device.upload(array) for array in arrays]
    for index, gains in product(range(2), [None, normal(2, 2, 16), normal(3, 2, 16), normal(4, 3, 16)]):
        head_norm = None if gains is None else Norm(device.vector(gains), EPSILON)
        expected = attention(arrays[index], spec, gains)
        assert_results(device, [step.attention(tensors[index], 0, head_norm)], [expected], tolerance=5e-3)


def short_conv(inputs, taps):
    """Returns the gated convolution of one whole sequence, which starts from zeros."""
    before, after, signal = np.split(inputs, 3, axis=1)
    *tap_weights, bias = taps
    padded = np.pad(before * signal, ((len(tap_weights) - 1, 0), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, len(tap_weights), axis=0)
    return after * (np.einsum("rct,tc->rc", windows, np.array(tap_weights)) + bias)


def test_short_conv_carries_each_layers_state_from_step_to_step(device):
    state = ConvolutionSpec(3, 8)
    store = device.store(CacheSpec((state, SMALL_ATTENTION, state)), 1, states=70)
    inputs = {layer: normal(layer, 75, 3 * 8) for layer in (0, 2)}
    results = []
    expected = []
    for start, end in [(0, 1), (1, 71), (71, 74), (74, 75)]:
        step = store.begin_step(Batch([chunk_of([0] * (end - start), state_index=69)]))
        for layer, values in inputs.items():
            taps = normal(100 * layer + start, 4, 8)  # The state holds inputs, so the weights may change each time.
            tensor = device.upload(values[start:end])
            results += [step.short_conv(tensor, layer, device.vector(taps)), tensor]
            expected += [short_conv(values, taps)[start:end], values[start:end]]
    assert_products(device, results, expected)


@pytest.mark.parametrize(
    ("layers", "reason"),
    [
        ((SMALL_ATTENTION, AttentionSpec(1, 1, 32)), "differ in their heads"),
        ((AttentionSpec(2, 1, 16), AttentionSpec(2, 2, 16)), "differ in their heads"),
        ((SMALL_ATTENTION, AttentionSpec(1, 1, 16, rope=Rope())), "differ in their RoPE"),
        ((ConvolutionSpec(3, 8),), "no attention layer"),
        ((SMALL_ATTENTION, ConvolutionSpec(3, 8), ConvolutionSpec(4, 8)), "not all of one kind and shape"),
        ((SMALL_ATTENTION, ConvolutionSpec(3, 8), DeltaNetSpec(4, 1, 1, 16, 16)), "not all of one kind and shape"),
    ],
)
def test_a_spec_that_the_device_cannot_run_is_refused(device, layers, reason):
    with pytest.raises(UnsupportedSpec, match=reason):
        device.store(CacheSpec(layers), 1, states=1)
