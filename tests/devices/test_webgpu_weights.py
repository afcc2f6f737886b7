"""Quantized weights and experts on the GPU, at the sizes and limits that the contract's tests do not reach."""

from unittest.mock import patch

import ml_dtypes
import numpy as np
import pytest

from preheat.devices.base import Norm, Routing
from preheat.devices.quantized import QuantizedWeights
from preheat.devices.webgpu import linear, matrices
from preheat.devices.webgpu.context import BufferSlice, Context
from preheat.devices.webgpu.device import GpuDevice
from preheat.errors import DeviceError
from tests.devices.test_contract_weights import mixture, quantized
from tests.devices.test_webgpu import WEBGPU_DEFAULTS
from tests.support.contract import EPSILON, assert_results, begin_step, chunk_of, normal, rms_norm, weights

INT4 = ("int4", 96, ml_dtypes.bfloat16, True)


@pytest.fixture(scope="module")
def gpu(adapter):
    """A GPU with no higher limits than WebGPU promises, and no subgroups."""
    return GpuDevice(Context(adapter, WEBGPU_DEFAULTS, subgroups=False))


def binding_limit(gpu, size):
    return patch.object(gpu.context, "binding_limit", size)


@pytest.mark.parametrize("rows", [1, pytest.param(20, marks=pytest.mark.slow)])
def test_a_quantized_matrix_is_cut_into_slabs(gpu, rows):
    """Lanes make an uneven number of turns, matmul splits the inputs inside groups, and the last slab is ragged."""
    inputs = 23 * 96
    layer, values = quantized(0, 37, inputs, INT4)
    bias = normal(1, 37)
    with binding_limit(gpu, 22 * inputs // 2):
        matrix = gpu.matrix(layer, bias)
    assert [slab.outputs for slab in matrix.slabs] == [20, 20]
    x = normal(2, rows, inputs)
    tokens = [0, 19, 20, 36]
    results = [gpu.linear(gpu.upload(x), matrix), begin_step(gpu, chunk_of(tokens)).embed(matrix)]
    assert_results(gpu, results, [x @ values.T + bias, values[tokens]])


@pytest.mark.parametrize("rows", [1, *(pytest.param(rows, marks=pytest.mark.slow) for rows in (2, 13))])
def test_a_quantized_layer_with_very_many_outputs_takes_a_norm(gpu, rows):
    layer, values = quantized(0, 8201, 96, INT4)
    x = normal(1, rows, 96)
    gain = normal(2, 96)
    result = gpu.linear(gpu.upload(x), gpu.matrix(layer), Norm(gpu.vector(gain), EPSILON))
    assert_results(gpu, [result], [rms_norm(x, gain) @ values.T])


def test_every_matvec_shape_fits_webgpus_default_limits():
    """wgpu does not check a kernel's workgroup memory, and the software adapter has twice as much as is promised."""
    for (kind, rows), shapes in linear._MATVEC_SHAPES.items():
        can_fuse_a_norm = kind == "16-bit" or rows <= linear._MAX_QUANTIZED_NORM_ROWS
        for quads, lanes in shapes:
            memory = rows * quads * lanes * (20 if can_fuse_a_norm else 16)
            assert memory <= WEBGPU_DEFAULTS["max-compute-workgroup-storage-size"]
            assert lanes <= WEBGPU_DEFAULTS["max-compute-invocations-per-workgroup"]


def test_symmetric_int4_weights_take_no_more_room_than_in_their_file(gpu):
    layer, _ = quantized(0, 64, 128, ("int4", 32, ml_dtypes.bfloat16, False))
    [slab] = gpu.matrix(layer).slabs
    assert (slab.weights.size, slab.scales.size, slab.zeros) == (layer.codes.nbytes, layer.scales.nbytes, None)


def test_a_large_matrix_goes_up_in_small_pieces(gpu):
    table, values = quantized(0, 50, 96, INT4)
    with patch.object(matrices, "_UPLOAD_BYTES", 400), patch.object(gpu.context, "write", wraps=gpu.context.write) as w:
        matrix = gpu.matrix(table)
    assert max(call.args[1].nbytes for call in w.call_args_list) <= 400
    assert_results(gpu, [begin_step(gpu, chunk_of(list(range(50)))).embed(matrix)], [values])


def test_every_fp8_code_is_read_exactly(gpu):
    codes = np.arange(256, dtype=np.uint8).reshape(8, 32)
    codes[codes % 128 == 127] = 0  # These two codes are not numbers.
    table = gpu.matrix(QuantizedWeights("fp8", codes, np.ones((8, 1), np.float16)))
    result = begin_step(gpu, chunk_of(list(range(8)))).embed(table)
    assert_results(gpu, [result], [codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)], tolerance=0)


def mix(gpu, experts, x, logits, routing):
    tensor = gpu.upload(x)
    return gpu.mix_experts(tensor, gpu.upload(logits), experts, routing, tensor)


@pytest.mark.parametrize("rows", [3, pytest.param(70, marks=pytest.mark.slow)])
def test_experts_are_cut_into_slabs_of_whole_experts(gpu, rows):
    gate_and_up, gate_and_up_values = quantized(0, 5 * 2 * 96, 96, INT4)
    down, down_values = quantized(1, 5 * 96, 96, INT4)
    with binding_limit(gpu, gate_and_up.codes.nbytes * 7 // 10):
        experts = gpu.experts(gate_and_up, down, 5)
    assert [slab.outputs for slab in experts.gate_and_up.slabs] == [3 * 2 * 96, 2 * 2 * 96]
    x = normal(2, rows, 96)
    logits = normal(3, rows, 5)
    routing = Routing(3, renormalizes=False)
    expected = x + mixture(x, logits, gate_and_up_values, down_values, routing)
    assert_results(gpu, [mix(gpu, experts, x, logits, routing)], [expected])


@pytest.fixture(scope="module")
def many_experts():
    """More experts than a workgroup has lanes, each 16 wide."""
    return weights(0, 261 * 32, 16), weights(1, 261 * 16, 16)


def test_unevenly_used_experts_give_the_same_bits_in_any_order_of_the_rows(gpu, many_experts):
    experts = gpu.experts(*many_experts, 261)
    routing = Routing(12, renormalizes=True)
    x = normal(2, 256, 16)
    logits = normal(3, 256, 261)
    logits[:, [0, 260]] += 3  # These get several tiles each,
    logits[:, 100:200] -= 9  # and these get none.
    [forward] = gpu.download(mix(gpu, experts, x, logits, routing))
    [backward] = gpu.download(mix(gpu, experts, x[::-1], logits[::-1], routing))
    np.testing.assert_array_equal(forward, backward[::-1])
    np.testing.assert_allclose(forward[::8], x[::8] + mixture(x[::8], logits[::8], *many_experts, routing), atol=2e-4)


def test_logits_of_any_bits_choose_distinct_experts_that_exist(gpu, many_experts):
    """The kernels that read the choices have no bounds checks."""
    bits = np.random.default_rng(0).integers(1 << 32, size=(6, 261), dtype=np.uint32)
    bits[0] = 0x7FFFFFFF
    bits[1] = 0xFFFFFFFF
    bits[2] |= 0x7F800000
    bits[3] &= 0x80000000  # Zeros of either sign are equal.
    mix(gpu, gpu.experts(*many_experts, 261), normal(1, 6, 16), bits.view(np.float32), Routing(12, renormalizes=True))
    words = gpu.context.read([BufferSlice(gpu._mixer._routes[261, 12].choices, 6 * 12 * 8, 4)]).view(np.uint32)
    chosen = words[::2].reshape(6, 12).tolist()
    assert all(len(set(row) & set(range(261))) == 12 for row in chosen)
    assert chosen[3] == list(range(12))


def test_experts_that_do_not_fit_together_are_refused(gpu):
    with pytest.raises(ValueError, match="not those of 3 experts"):
        gpu.experts(weights(0, 3 * 32, 16), weights(1, 2 * 16, 16), 3)
    with pytest.raises(DeviceError, match="at most 1024"):
        gpu.experts(weights(0, 1025 * 32, 16), weights(1, 1025 * 16, 16), 1025)
    experts = gpu.experts(weights(0, 3 * 32, 16), weights(1, 3 * 16, 16), 3)
    with pytest.raises(ValueError, match="cannot go to 4 of 3"):
        mix(gpu, experts, normal(2, 1, 16), normal(3, 1, 3), Routing(4, renormalizes=True))
    with pytest.raises(ValueError, match="shape"):
        mix(gpu, experts, normal(2, 1, 16), normal(3, 1, 4), Routing(2, renormalizes=True))
