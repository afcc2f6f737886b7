"""Quantized weights and experts on CUDA, with the tiles, sizes and values that the contract's tests do not reach."""

from dataclasses import replace

import numpy as np
import pytest

from preheat.devices.base import NO_TOKEN, Routing
from preheat.devices.batch import pending_token
from preheat.errors import DeviceError
from tests.devices.test_contract_weights import check_experts, dense_experts, quantized
from tests.support.contract import WIDTH, assert_products, assert_results, begin_step, chunk_of, normal, silu, weights
from tests.support.needs import CUDA

pytestmark = pytest.mark.parametrize("device", [CUDA], indirect=True)

# With 864 inputs, these end inside a chunk and inside a block, and have groups that lie across both.
RAGGED_SCHEMES = [("int4", 96, np.float16, True), ("int8", 288, np.float32, True), ("fp8", 32, np.float16, False)]
SYMMETRIC_INT4 = ("int4", 32, np.float16, False)


def check_gated_layer(device, layer, values, rows):
    """Compares a gated layer with its reference, and returns its result."""
    x = normal(1, rows, values.shape[1])
    bias = normal(2, len(values))
    result = device.linear(device.upload(x), device.matrix(layer, bias, gated=True), activation="silu")
    gate, up = np.split(x @ values.T + bias, 2, axis=1)
    assert_products(device, [result], [silu(gate) * up])
    return device.download(result)[0]


@pytest.mark.parametrize("scheme", RAGGED_SCHEMES, ids=lambda scheme: scheme[0])
def test_uneven_splits_of_a_ragged_quantized_layer_give_the_same_sums_each_time(device, monkeypatch, scheme):
    from preheat.devices.cuda.tiling import MatmulTiles

    tiles = MatmulTiles(16, 64, 256, warps=2, stages=2, splits=3)
    monkeypatch.setattr("preheat.devices.cuda.linear.packed_tiles", lambda *_: tiles)
    case = (*quantized(0, 70, 864, scheme), 5)
    np.testing.assert_array_equal(check_gated_layer(device, *case), check_gated_layer(device, *case))


def test_many_rows_multiply_with_each_matrix_unpacked_in_turn(device, monkeypatch):
    from preheat.devices.cuda.device import CudaDevice

    monkeypatch.setattr("preheat.devices.cuda.linear.is_worth_unpacking", lambda *_: True)
    monkeypatch.setattr("preheat.devices.cuda.linear.unpacking_bytes", lambda _: 2 * 70 * 864)
    monkeypatch.delattr("preheat.devices.cuda.linear.packed_matmul")
    unpacking_device = CudaDevice(device.context)
    for outputs, scheme in zip([70, 34, 6], RAGGED_SCHEMES, strict=True):
        check_gated_layer(unpacking_device, *quantized(0, outputs, 864, scheme), 20)


def test_a_matrix_is_loaded_a_slab_at_a_time(device, monkeypatch):
    monkeypatch.setattr("preheat.devices.cuda.weights._SLAB_WEIGHTS", 9 * WIDTH)
    check_gated_layer(device, *quantized(0, 42, WIDTH, SYMMETRIC_INT4), 2)
    check_gated_layer(device, weights(0, 42), weights(0, 42), 2)


@pytest.mark.parametrize("factor", [2.0**-20, 2.0**30])
def test_scales_outside_the_range_of_float16_keep_their_precision(device, factor):
    layer, values = quantized(0, 8, WIDTH, ("int8", 32, np.float32, False))
    x = normal(1, 2, WIDTH)
    result = device.linear(device.upload(x), device.matrix(replace(layer, scales=layer.scales * factor)))
    assert_products(device, [device.scale(result, 1 / factor)], [x @ values.T])


def test_a_symmetric_matrix_takes_only_its_codes_and_16_bit_scales(device):
    layer, _ = quantized(0, 16, 256, SYMMETRIC_INT4)
    codes, scales, zeros, _ = device.matrix(layer).kernel_arguments
    assert (codes.nbytes, scales.nbytes, zeros) == (layer.codes.nbytes, layer.scales.nbytes, None)


def test_a_quantized_table_embeds_the_tokens_that_the_last_step_sampled(device):
    table, values = quantized(0, 20, 96, SYMMETRIC_INT4)
    step = begin_step(device, chunk_of([pending_token(1)]), chunk_of([3]), chunk_of([pending_token(0)]))
    device.context.upload_words(np.array([NO_TOKEN, 17], np.uint32).tobytes(), step._store.sampled_tokens)
    assert_results(device, [step.embed(device.matrix(table))], [np.stack([values[17], values[3], np.zeros(96)])])


def test_a_layer_may_have_a_single_output(device):
    x = normal(0, 3, WIDTH)
    tensor = device.upload(x)
    gate = device.linear(tensor, device.matrix(weights(1, 1)), activation="sigmoid")
    assert_products(device, [device.multiply(tensor, gate)], [x / (1 + np.exp(-x @ weights(1, 1).T))])


def test_experts_may_get_no_rows_or_several_tiles_of_them(device, monkeypatch):
    monkeypatch.setattr("preheat.devices.cuda.experts._SCANNED_CHOICES", 64)
    logits = normal(2, 70, 9) + np.array([-50, 50, 0, -50, -50, 0, 0, 0, -50], np.float32)
    check_experts(device, *dense_experts(9), logits, Routing(2, renormalizes=False))


@pytest.mark.parametrize("rows", [2, 9])
def test_quantized_experts_need_not_fill_their_tiles(device, rows):
    matrices = quantized(0, 2 * 2 * 96, 160, SYMMETRIC_INT4), quantized(1, 2 * 160, 96, RAGGED_SCHEMES[0])
    check_experts(device, *matrices, normal(2, rows, 2), Routing(1, renormalizes=False))


def test_a_mixture_gives_the_same_result_each_time(device):
    (gate_and_up, _), (down, _) = dense_experts(4, inner=16)
    x = device.upload(normal(0, 1, WIDTH))
    arguments = (x, device.upload(normal(1, 1, 4)), device.experts(gate_and_up, down, 4), Routing(3, True), x)
    first, second = device.download(device.mix_experts(*arguments), device.mix_experts(*arguments))
    np.testing.assert_array_equal(first, second)


def test_damaged_scales_and_experts_that_do_not_fit_are_refused(device):
    layer, _ = quantized(0, 8, WIDTH, SYMMETRIC_INT4)
    with pytest.raises(DeviceError, match="scale of inf"):
        device.matrix(replace(layer, scales=layer.scales + np.inf))
    (gate_and_up, _), (down, _) = dense_experts(4)
    with pytest.raises(ValueError, match="are not 2 experts"):
        device.experts(gate_and_up, down, 2)
    x = device.upload(normal(0, 1, WIDTH))
    with pytest.raises(ValueError, match="5 of 4 experts"):
        device.mix_experts(x, device.upload(normal(1, 1, 4)), device.experts(gate_and_up, down, 4), Routing(5, True), x)
