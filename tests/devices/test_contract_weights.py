"""The contract of devices/base.py for quantized weights and for experts, on each device, against plain NumPy."""

import ml_dtypes
import numpy as np
import pytest

from preheat.devices.base import Norm, Routing
from preheat.devices.quantized import QuantizedWeights
from tests.support.contract import (
    EPSILON,
    ROW_COUNTS,
    WIDTH,
    assert_products,
    assert_results,
    begin_step,
    chunk_of,
    normal,
    rms_norm,
    silu,
    weights,
)

# Each is a format, a group's size, the scales' type, and whether there are zero points.
SCHEMES = [
    ("int4", 32, ml_dtypes.bfloat16, False),
    ("int4", 128, np.float16, True),
    ("int4", None, np.float32, True),
    ("int8", 64, np.float16, True),
    ("int8", None, np.float32, False),
    ("fp8", 128, np.float32, False),
    ("fp8", None, ml_dtypes.bfloat16, False),
]
each_scheme = pytest.mark.parametrize("scheme", SCHEMES, ids=lambda scheme: f"{scheme[0]}-{scheme[1]}")


def quantized(seed, outputs, inputs, scheme):
    """Returns random quantized weights, and the values that they stand for."""
    code_format, group_size, scale_type, has_zeros = scheme
    rng = np.random.default_rng(seed)
    groups = inputs // (group_size or inputs)
    levels = 16 if code_format == "int4" else 256
    codes = rng.integers(levels, size=(outputs, inputs), dtype=np.uint8)
    zeros = rng.integers(levels, size=(outputs, groups), dtype=np.uint8) if has_zeros else None
    if code_format == "fp8":
        codes[codes % 128 == 127] -= 1  # These two codes are not numbers.
        steps = codes.view(ml_dtypes.float8_e4m3fn).astype(np.float64)
    else:
        steps = codes - (zeros.repeat(inputs // groups, axis=1) if has_zeros else levels // 2) * 1.0
    scales = (rng.uniform(0.5, 1.5, (outputs, groups)) / (steps.std() * inputs**0.5)).astype(scale_type)
    values = steps * scales.astype(np.float64).repeat(inputs // groups, axis=1)
    if code_format == "int4":
        codes = codes[:, 0::2] + 16 * codes[:, 1::2]
    return QuantizedWeights(code_format, codes, scales, zeros), values


@each_scheme
def test_a_quantized_layer_computes_what_its_values_do(device, scheme):
    layer, values = quantized(0, 42, 384, scheme)
    gain = normal(1, 384)
    bias = normal(2, 42)
    plain = device.matrix(layer)
    gated = device.matrix(layer, bias, gated=True)
    norm = Norm(device.vector(gain), EPSILON)
    for rows in (1, 3, 70):
        x = normal(3, rows, 384)
        residual = normal(4, rows, 21)
        tensor = device.upload(x)
        results = [device.linear(tensor, plain), device.linear(tensor, gated, norm, "silu", device.upload(residual))]
        gate, up = np.split(rms_norm(x, gain) @ values.T + bias, 2, axis=1)
        assert_products(device, results, [x @ values.T, residual + silu(gate) * up])


@each_scheme
def test_embed_looks_the_tokens_up_in_a_quantized_table(device, scheme):
    table, values = quantized(0, 50, 256, scheme)
    tokens = [49, 0, 7, 7, 20]
    assert_results(device, [begin_step(device, chunk_of(tokens)).embed(device.matrix(table))], [values[tokens]])


def test_arrays_that_do_not_fit_together_are_no_quantized_weights():
    codes = np.zeros((4, 32), np.uint8)
    for scales, zeros in [((3, 2), None), ((4, 3), None), ((4, 4), None), ((4, 2), np.zeros((4, 1), np.uint8))]:
        with pytest.raises(ValueError, match="do not fit"):
            QuantizedWeights("int4", codes, np.ones(scales, np.float16), zeros)


def mixture(x, logits, gate_and_up, down, routing):
    """Returns the weighted sum of each row's experts, one row and one expert at a time."""
    count = logits.shape[1]
    result = np.zeros(x.shape)
    for row in range(len(x)):
        chosen = sorted(range(count), key=(-logits[row]).__getitem__)[: routing.top_k]
        total = np.exp(logits[row, chosen] if routing.renormalizes else logits[row]).sum()
        for expert in chosen:
            gate, up = np.split(np.split(gate_and_up, count)[expert] @ x[row], 2)
            result[row] += np.exp(logits[row, expert]) / total * (np.split(down, count)[expert] @ (silu(gate) * up))
    return result


def check_experts(device, gate_and_up, down, logits, routing):
    """Compares one mixture with the reference. Each matrix is a pair: what the device gets, and its values."""
    rows, count = logits.shape
    x = normal(5, rows, gate_and_up[1].shape[1])
    residual = normal(6, *x.shape)
    tensors = [device.upload(array) for array in (x, logits, residual)]
    experts = device.experts(gate_and_up[0], down[0], count)
    result = device.mix_experts(tensors[0], tensors[1], experts, routing, tensors[2])
    assert_products(device, [result], [residual + mixture(x, logits, gate_and_up[1], down[1], routing)], in_a_row=2)
    assert_results(device, tensors, [x, logits, residual], tolerance=0)


def dense_experts(count, inner=48):
    gate_and_up = weights(0, count * 2 * inner)
    down = weights(1, count * WIDTH, inner)
    return (gate_and_up, gate_and_up), (down, down)


@pytest.mark.parametrize("rows", [0, 1, *ROW_COUNTS])
@pytest.mark.parametrize("routing", [Routing(3, renormalizes=True), Routing(2, renormalizes=False)])
def test_each_row_gets_the_weighted_sum_of_its_experts(device, rows, routing):
    check_experts(device, *dense_experts(6), normal(2, rows, 6), routing)


def test_equal_logits_send_every_row_to_the_first_experts(device):
    check_experts(device, *dense_experts(5), np.zeros((70, 5), np.float32), Routing(2, renormalizes=True))


@pytest.mark.parametrize("rows", [2, 40])
@pytest.mark.parametrize("scheme", [SCHEMES[0], SCHEMES[1], SCHEMES[4], SCHEMES[5]], ids=lambda scheme: scheme[0])
def test_quantized_experts_compute_what_their_values_do(device, scheme, rows):
    matrices = quantized(0, 3 * 2 * 128, 128, scheme), quantized(1, 3 * 128, 128, scheme)
    check_experts(device, *matrices, normal(2, rows, 3), Routing(2, renormalizes=True))


@pytest.mark.parametrize("rows", [4, 40])
def test_router_logits_that_are_not_finite_spoil_only_their_own_row(device, rows):
    (gate_and_up, _), (down, _) = dense_experts(6)
    routing = Routing(3, renormalizes=True)
    x = normal(2, rows, WIDTH)
    logits = normal(3, rows, 6)
    expected = x + mixture(x, logits, gate_and_up, down, routing)
    x[0] = logits[0] = np.nan
    logits[1] = -np.inf
    tensor = device.upload(x)
    result = device.mix_experts(tensor, device.upload(logits), device.experts(gate_and_up, down, 6), routing, tensor)
    np.testing.assert_allclose(device.download(result)[0][2:], expected[2:], atol=0.01)
