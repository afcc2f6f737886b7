"""The plain NumPy references and the checks that the tests of the devices' contract share."""

import numpy as np

from preheat.devices.batch import Batch, SequenceChunk
from preheat.kv_spec import AttentionSpec, CacheSpec

# On the GPU, 3 rows take the matvec kernel, 40 take matmul, and 70 take matmul and the large scratch buffers.
ROW_COUNTS = [3, 40, 70]
WIDTH = 64
EPSILON = 1e-5
SMALL_ATTENTION = AttentionSpec(heads=1, kv_heads=1, head_size=16)


def normal(seed, *shape):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def weights(seed, outputs, inputs=WIDTH):
    """Returns a linear layer's weights in float16, which every device holds exactly."""
    return (normal(seed, outputs, inputs) * 0.1).astype(np.float16)


def rms_norm(x, gain, epsilon=EPSILON):
    return x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon) * gain


def sigmoid(x):
    return 1 / (1 + np.exp(-x))


def silu(x):
    return x * sigmoid(x)


def gelu_tanh(x):
    return x / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


ACTIVATIONS = {None: lambda x: x, "silu": silu, "gelu_tanh": gelu_tanh, "sigmoid": sigmoid}


def assert_results(device, tensors, expected, tolerance=2e-4):
    """Downloads all the tensors together, and compares each with its expected values."""
    for actual, wanted in zip(device.download(*tensors), expected, strict=True):
        assert actual.shape == wanted.shape
        np.testing.assert_allclose(actual, wanted, atol=tolerance, rtol=tolerance)


def assert_products(device, tensors, expected, in_a_row=1):
    """Compares what comes from matrix products, or goes into one. For tensor cores, that is rounded to float16."""
    assert_results(device, tensors, expected, 4e-3 * in_a_row if device.name.startswith("cuda") else 2e-4)


def begin_step(device, *chunks):
    """Begins a step on a new store, for operations that do not attend."""
    return device.store(CacheSpec((SMALL_ATTENTION,)), 1).begin_step(Batch(chunks))


def chunk_of(tokens, wants_logits=False, state_index=0):
    """Returns a chunk whose KV, if it had any, would all go to page 0."""
    return SequenceChunk(tokens, 0, [0] * len(tokens), wants_logits, state_index=state_index)


def attention(qkv, spec, gains=None):
    """Returns the causal attention of one whole sequence, whose keys and values are rounded to float16."""
    heads = qkv.reshape(len(qkv), -1, spec.head_size).astype(np.float64)
    queries, keys, values = np.split(heads, [spec.heads, spec.heads + spec.kv_heads], axis=1)
    if gains is not None:
        queries = rms_norm(queries, gains[0])
        keys = rms_norm(keys, gains[1])
        values = rms_norm(values, gains[2]) if len(gains) == 3 else values
    positions = np.arange(len(qkv))

    def rotate(x):
        frequencies = spec.rope.rope_theta ** -(np.arange(0, spec.head_size, 2) / spec.head_size)
        real, imaginary = np.split(x, 2, axis=2)
        turned = (real + 1j * imaginary) * np.exp(1j * positions[:, None, None] * frequencies)
        return np.concatenate([turned.real, turned.imag], axis=2)

    keys = rotate(keys).astype(np.float16).repeat(spec.heads // spec.kv_heads, axis=1)
    values = values.astype(np.float16).repeat(spec.heads // spec.kv_heads, axis=1)
    scores = np.einsum("qhd,khd->hqk", rotate(queries), keys) * (spec.scale or spec.head_size**-0.5)
    distance = positions[:, None] - positions
    is_visible = (distance >= 0) & (distance < (spec.window or len(qkv)))
    exponentials = np.exp(scores) * is_visible
    probabilities = exponentials / exponentials.sum(axis=2, keepdims=True)
    return np.einsum("hqk,khd->qhd", probabilities, values).reshape(len(qkv), -1)
