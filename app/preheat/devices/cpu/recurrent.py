"""Recurrent layers on the CPU. Each function takes one sequence's rows, and advances its state in place."""

import numpy as np

from preheat.devices.base import DeltaNetWeights, Floats
from preheat.devices.cpu.linear import rms_norm, sigmoid, silu
from preheat.kv_spec import DeltaNetSpec

_BLOCK_TOKENS = 32
_LENGTH_EPSILON = 1e-6


def causal_convolution(x: Floats, taps: Floats, rolling_buffer: Floats) -> Floats:
    """Convolves each channel over the buffer's rows and then the new ones."""
    history = np.concatenate([rolling_buffer, x])
    rolling_buffer[:] = history[len(x) :]
    result = np.zeros_like(x)
    for tap, weights in enumerate(taps):
        result += weights * history[tap : tap + len(x)]
    return result


def delta_net(
    spec: DeltaNetSpec,
    inputs: Floats,
    gates: Floats,
    weights: DeltaNetWeights[Floats],
    rolling_buffer: Floats,
    memory: Floats,
) -> Floats:
    """Computes what `Step.delta_net` describes."""
    tokens = len(inputs)
    convolved = silu(causal_convolution(inputs[:, : spec.convolved_width], weights.taps, rolling_buffer))
    queries, keys, values = np.split(convolved, [spec.key_width, 2 * spec.key_width], axis=1)
    # From here on, the value heads are the first axis, and the tokens the second.
    queries = _unit_heads(queries, spec) * np.float32(spec.key_size**-0.5)
    keys = _unit_heads(keys, spec)
    values = values.reshape(tokens, spec.value_heads, spec.value_size).swapaxes(0, 1)
    b, a = np.split(gates.T, 2)
    rate, bias = weights.decay[:, :, None]
    strengths = sigmoid(b)
    log_decays = -rate * np.logaddexp(a + bias, 0)

    results = np.empty_like(values)
    for start in range(0, tokens, _BLOCK_TOKENS):
        block = np.s_[:, start : start + _BLOCK_TOKENS]
        results[block] = _delta_rule(
            queries[block], keys[block], values[block], strengths[block], log_decays[block], memory
        )
    normed = rms_norm(results.swapaxes(0, 1), weights.norm.gain, weights.norm.epsilon)
    return normed.reshape(tokens, -1) * silu(inputs[:, spec.convolved_width :])


def _unit_heads(x: Floats, spec: DeltaNetSpec) -> Floats:
    """Scales each query or key head to a length of 1, and repeats it for its value heads."""
    heads = x.reshape(len(x), spec.key_heads, spec.key_size).swapaxes(0, 1)
    unit: Floats = heads * (np.vecdot(heads, heads)[..., None] + _LENGTH_EPSILON) ** -0.5
    return unit.repeat(spec.group_size, axis=0)


def _delta_rule(
    queries: Floats, keys: Floats, values: Floats, strengths: Floats, log_decays: Floats, memory: Floats
) -> Floats:
    """Applies the gated delta rule to a block of tokens at once, and returns what each query reads from the memory.

    What a token adds to the memory, its update, depends on the updates before it through the overlap of their keys.
    That is a triangular system of equations. With it solved, the rest is matrix products.
    """
    log_kept = np.cumsum(log_decays, axis=1, dtype=np.float64)
    kept = np.exp(log_kept, dtype=np.float32)[:, :, None]  # of the old memory, at each token
    # This much of token j's update is left at token i.
    carried = np.tril(np.exp(np.minimum(log_kept[:, :, None] - log_kept[:, None, :], 0), dtype=np.float32))
    key_columns = keys.swapaxes(1, 2)

    updates = strengths[:, :, None] * (values - kept * (keys @ memory))
    overlaps = strengths[:, :, None] * carried * (keys @ key_columns)
    for token in range(1, updates.shape[1]):
        updates[:, token : token + 1] -= overlaps[:, token : token + 1, :token] @ updates[:, :token]

    results: Floats = kept * (queries @ memory) + (carried * (queries @ key_columns)) @ updates
    memory *= kept[:, -1:]
    memory += (key_columns * carried[:, -1:]) @ updates
    return results
