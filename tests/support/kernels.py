"""Cases that each GPU device computes, for a comparison with the CPU device."""

import numpy as np

from preheat.devices.base import DeltaNetWeights, Norm, Routing
from preheat.devices.batch import Batch, SequenceChunk
from preheat.devices.cpu.device import CpuDevice
from preheat.kv_spec import AttentionSpec, CacheSpec, ConvolutionSpec
from preheat.rope import Rope

CPU = CpuDevice()
ONE_HEAD = AttentionSpec(heads=1, kv_heads=1, head_size=16)
ATTENTION_TOLERANCE = 5e-3  # A key can round to neighbouring float16 values on the two devices.


def normal(seed, *shape, scale=1.0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)


def assert_alike(actual_arrays, expected_arrays, tolerance=2e-4):
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, atol=tolerance, rtol=tolerance)


def store_of(device, *layers, states=64, pages=1):
    return device.store(CacheSpec(layers), pages, states)


def attend(device, store, batch, qkv, layer=0, head_norm=None):
    """Runs one attention layer as a step of its own, and returns its result."""
    [result] = device.download(store.begin_step(batch).attention(device.upload(qkv), layer, head_norm))
    return result


def qkv_width(spec):
    return spec.query_width + 2 * spec.kv_width


def run_linear_layers(device, rows, inputs, outputs, dtype):
    """Returns the results of a normed layer with a second one added to it, and of a gated layer."""
    weights = normal(0, outputs, inputs, scale=0.1).astype(dtype)
    bias = normal(1, outputs)
    norm = Norm(device.vector(normal(2, inputs)), 1e-5)
    x = device.upload(normal(3, rows, inputs))
    plain = device.linear(x, device.matrix(weights, bias), norm)
    summed = device.linear(x, device.matrix(weights), residual=plain)
    gated = device.linear(x, device.matrix(weights, bias, gated=True), norm, "silu")
    return device.download(summed, gated)


def run_experts(device, gate_and_up, down, count, *row_counts, top_k=2):
    """Returns the result of one mixture of experts for each number of rows."""
    experts = device.experts(gate_and_up, down, count)
    results = []
    for rows in row_counts:
        x = device.upload(normal(rows, rows, gate_and_up.shape[1]))
        logits = device.upload(normal(rows + 1, rows, count))
        results += device.download(device.mix_experts(x, logits, experts, Routing(top_k, renormalizes=True), x))
    return results


def rotating(heads, kv_heads, head_size, window=None):
    """Describes an attention layer in which each pair of dimensions turns 0.9 times as fast as the one before."""
    return AttentionSpec(heads, kv_heads, head_size, window=window, rope=Rope(rope_theta=0.9 ** (-head_size / 2)))


def run_branching_attention(device, spec, pages=40):
    """Returns the attention of a long sequence in scattered pages, and of a branch of it from a copied page."""
    store = store_of(device, spec, pages=pages)
    trunk = (np.random.default_rng(0).permutation(40) + pages - 40).tolist()
    branch = [*trunk[:17], *trunk[30:]]
    head_norm = Norm(device.vector(normal(1, 2, spec.head_size)), 1e-6)
    # Each chunk is (start, tokens, page table).
    steps = [[(0, 200, trunk)], [(200, 75, trunk)], [(275, 1, trunk), (275, 3, branch)], [(278, 1, branch)]]
    results = []
    for number, chunks in enumerate(steps):
        if number == 2:
            store.copy_page(trunk[17], branch[17])
        batch = Batch([SequenceChunk([0] * tokens, start, page_table, False) for start, tokens, page_table in chunks])
        qkv = normal(number, len(batch.tokens), qkv_width(spec))
        results.append(attend(device, store, batch, qkv, head_norm=head_norm))
    return results


def cascading_batch():
    """Returns decodes that share nested prefixes, out of order, beside one that shares nothing and a prefill."""
    system_prompt = list(range(20))
    document = list(range(20, 45))
    page_tables = [[*system_prompt, *(document if number % 3 else []), 50 + number] for number in range(14)]
    page_tables.append(list(range(70, 100)))
    chunks = [
        SequenceChunk([0], len(pages) * 16 - 1 - number, pages, False) for number, pages in enumerate(page_tables)
    ]
    chunks.insert(5, SequenceChunk([0] * 3, 320, [*system_prompt, 110], False))
    return Batch(chunks)


def run_convolutions(device, taps, last_index=63):
    """Returns the results and final states of chunks shorter and longer than the buffer, from written states."""
    state = ConvolutionSpec(taps, 260)
    store = store_of(device, ONE_HEAD, state, state)
    weights = device.vector(normal(0, taps + 1, 260))
    state_indices = (last_index, 0, 5)
    for index in state_indices:
        store.write_state(index, 0, normal(index, 2 * (taps - 1) * 260).view(np.uint8))
    results = []
    for seed, lengths in enumerate([(1, 2, 9), (5, 1, 1)]):
        chunks = [
            SequenceChunk([0] * length, 0, [0], False, state_index=index)
            for length, index in zip(lengths, state_indices, strict=True)
        ]
        step = store.begin_step(Batch(chunks))
        results += device.download(step.short_conv(device.upload(normal(seed, sum(lengths), 780)), 2, weights))
    return results + [store.read_state(index, 0, 2 * state.state_bytes)().view(np.float32) for index in state_indices]


def run_delta_net(device, spec, steps, state_indices=(2, 0, 1), spoilt_rows=()):
    """Returns each step's result, and then the final states. A step gives the length of each sequence's chunk."""
    store = store_of(device, ONE_HEAD, spec, states=3)
    for index in range(3):
        store.write_state(index, 0, normal(index, spec.state_bytes // 4).view(np.uint8))
    decay = np.stack([np.geomspace(0.01, 4, spec.value_heads), np.linspace(-5, 1, spec.value_heads)])
    taps, gain = normal(3, spec.taps, spec.convolved_width), normal(4, spec.value_size)
    weights = DeltaNetWeights(device.vector(taps), device.vector(decay), Norm(device.vector(gain), 1e-6))
    results = []
    for seed, lengths in enumerate(steps):
        chunks = [
            SequenceChunk([0] * length, 0, [0] * length, False, state_index=index)
            for length, index in zip(lengths, state_indices, strict=False)
        ]
        inputs = normal(seed, sum(lengths), spec.convolved_width + spec.value_width)
        gates = normal(seed, sum(lengths), 2 * spec.value_heads)
        inputs[list(spoilt_rows)] = gates[list(spoilt_rows)] = np.nan
        step = store.begin_step(Batch(chunks))
        results += device.download(step.delta_net(device.upload(inputs), device.upload(gates), 1, weights))
    return results + [store.read_state(index, 0, spec.state_bytes)().view(np.float32) for index in range(3)]
