"""The kernels against the CPU device, at shapes and limits that the tiny checkpoints do not reach."""

import ml_dtypes
import numpy as np
import pytest

from preheat.chat import Sampling
from preheat.devices.base import (
    NO_TOKEN,
    Attention,
    AttentionShape,
    Batch,
    Convolution,
    ConvolutionShape,
    Norm,
    SamplingStep,
    SequenceChunk,
)
from preheat.devices.cpu.device import CpuDevice
from preheat.devices.webgpu import shaders
from preheat.devices.webgpu.context import Context
from preheat.devices.webgpu.device import GpuDevice
from preheat.devices.webgpu.native import PublicCalls
from preheat.errors import DeviceError
from preheat.frontend.sampling import Sampler

CPU = CpuDevice()
WEBGPU_DEFAULTS = {
    "max-storage-buffer-binding-size": 128 << 20,
    "max-compute-workgroup-storage-size": 16384,
    "max-compute-invocations-per-workgroup": 256,
    "max-storage-buffers-per-shader-stage": 8,
}


@pytest.fixture(scope="module")
def gpu(adapter):
    """With no more than WebGPU promises."""
    return GpuDevice(Context(adapter, WEBGPU_DEFAULTS, subgroups=False))


def normal(seed, *shape, scale=1.0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)


def on(device, values):
    """Activations for every token, where `upload` is for one row a sequence."""
    if device is CPU:
        return values.copy()
    tensor = device.scratch.tensor("test", *values.shape)
    device.context.write(tensor.buffer, values)
    return tensor


def projections(device, rows, inputs, outputs, dtype):
    weights, bias = normal(0, outputs, inputs, scale=0.1).astype(dtype), normal(1, outputs)
    norm = Norm(device.vector(normal(2, inputs)), 1e-5)
    x = on(device, normal(3, rows, inputs))
    plain = device.linear(x, device.matrix(weights, bias), norm)
    device.add_linear(plain, x, device.matrix(weights))
    return device.download(plain, device.linear(x, device.gated_matrix(weights, bias), norm))


def assert_alike(ours, theirs, tolerance=2e-4):
    for a, b in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(a, b, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("rows", [1, 3, 13, 17, 130])
def test_linear_layers_agree(gpu, rows):
    case = (rows, 1104, 138, ml_dtypes.bfloat16)
    assert_alike(projections(gpu, *case), projections(CPU, *case))


@pytest.mark.parametrize("rows", [2, 70])
def test_a_matrix_over_the_binding_limit_is_cut_into_slabs(adapter, rows):
    gpu = GpuDevice(Context(adapter, calls=PublicCalls()))
    case = (rows, 16, 600, np.float16)
    for role, width in [("test", 16), ("normed", 16), ("linear", 600), ("gated", 300)]:
        gpu.scratch.tensor(role, rows, width)
    gpu.context.binding_limit = 16 * 2 * 300
    table = normal(0, 600, 16).astype(np.float16)
    assert len(gpu.matrix(table).slabs) == 2
    assert_alike(projections(gpu, *case), projections(CPU, *case))

    matrix = gpu.matrix(table)
    gpu.context.binding_limit = 128 << 20
    tokens = [0, 299, 300, 599]
    step = gpu.store(AttentionShape(1, 1, 1, 16), 1).step(Batch([SequenceChunk(tokens, 0, [0], False)], normal(0, 8)))
    np.testing.assert_array_equal(gpu.download(step.embed(matrix))[0], table[tokens])


def attention(device, shape, window=None, pages=40):
    """A long sequence in scattered pages, and a branch of it from a copied page."""
    store = device.store(shape, pages)
    table = [int(page) for page in np.random.default_rng(0).permutation(40) + pages - 40]
    branch = [*table[:17], *table[30:]]
    layer = Attention(0, window, Norm(device.vector(normal(1, 2, shape.head_size)), 1e-6))
    width = (shape.heads + 2 * shape.kv_heads) * shape.head_size
    steps = [[(0, 200, table)], [(200, 75, table)], [(275, 1, table), (275, 3, branch)], [(278, 1, branch)]]
    results = []
    for seed, spans in enumerate(steps):
        if seed == 2:
            store.copy_page(table[17], branch[17])
        frequencies = 0.9 ** np.arange(shape.head_size // 2, dtype=np.float32)
        batch = Batch([SequenceChunk([0] * count, start, own, False) for start, count, own in spans], frequencies)
        qkv = on(device, normal(seed, len(batch.tokens), width))
        results += device.download(store.step(batch).attend(qkv, layer))
    return results


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "window", "subgroups"),
    [
        (2, 2, 128, None, True),
        (7, 1, 80, 70, False),
        (4, 1, 64, 1, False),
        (3, 1, 40, None, True),
        (1, 1, 256, None, True),
    ],
)
def test_attention_agrees(adapter, heads, kv_heads, head_size, window, subgroups):
    gpu = GpuDevice(Context(adapter, WEBGPU_DEFAULTS, subgroups=subgroups))
    shape = AttentionShape(1, heads, kv_heads, head_size)
    # A key can round to the neighbouring float16 on the two devices.
    assert_alike(attention(gpu, shape, window), attention(CPU, shape, window), 5e-3)


def streams(device, shape, window):
    """Streams that share nested prefixes, out of order, beside one that shares nothing and a prompt."""
    store, row_bytes = device.store(shape, 120), shape.page_elements // 16
    store.write_pages(range(120), list(normal(0, 120, 16, row_bytes).astype("<f2").view(np.uint8)))
    common, document = list(range(20)), list(range(20, 45))
    tables = [[*common, *(document if n % 3 else []), 50 + n] for n in range(14)] + [list(range(70, 100))]
    spans = [SequenceChunk([0], len(table) * 16 - 1 - n, table, False) for n, table in enumerate(tables)]
    spans.insert(5, SequenceChunk([0] * 3, 320, [*common, 110], False))
    batch = Batch(spans, np.zeros(shape.head_size // 2, np.float32))
    qkv = on(device, normal(1, 18, (shape.heads + 2 * shape.kv_heads) * shape.head_size))
    return store, batch, device.download(store.step(batch).attend(qkv, Attention(0, window)))


@pytest.mark.parametrize(("heads", "kv_heads", "window"), [(8, 2, None), (7, 1, 300)])
def test_streams_read_the_prefixes_that_they_share_once(gpu, heads, kv_heads, window):
    shape = AttentionShape(1, heads, kv_heads, 64)
    store, batch, ours = streams(gpu, shape, window)
    assert_alike(ours, streams(CPU, shape, window)[2], 5e-3)
    alone = store.planner.plan(Batch(batch.spans[5:6], batch.frequencies))
    assert store.planner.plan(batch).wide.tiles >= alone.wide.tiles + 2


def convolution(device, taps):
    """Spans that are shorter and longer than the buffer, from states that were written."""
    shape = ConvolutionShape(2, 260, taps)
    store, layer = (
        device.store(AttentionShape(1, 1, 1, 16, shape), 1),
        Convolution(1, device.vector(normal(0, taps + 1, 260))),
    )
    slots, results = (63, 0, 5), []
    for slot in slots:
        store.write_state(slot, normal(slot, shape.state_bytes // 4).tobytes())
    for seed, counts in enumerate([(1, 2, 9), (5, 1, 1)]):
        batch = Batch(
            [SequenceChunk([0] * n, 0, [0], False, slot=slot) for n, slot in zip(counts, slots, strict=True)],
            normal(0, 8),
        )
        results += device.download(store.step(batch).convolve(on(device, normal(seed, sum(counts), 780)), layer))
    return results + [np.frombuffer(store.read_state(slot), np.float32) for slot in slots]


@pytest.mark.parametrize("taps", [2, 5])
def test_convolutions_agree(gpu, taps):
    assert_alike(convolution(gpu, taps), convolution(CPU, taps))


def chosen(gpu, logits, draws):
    step = gpu.store(AttentionShape(1, 1, 1, 16), 1).step(
        Batch([SequenceChunk([0], 0, [0], True, draw) for draw in draws], normal(0, 8))
    )
    tensor = on(gpu, logits)
    return step.finish((tensor, tensor)).results


@pytest.mark.parametrize("vocabulary", [5, 3001])
def test_it_draws_the_tokens_that_the_host_would(gpu, vocabulary):
    limits = [{}, {"top_k": 3}, {"top_k": 1}, {"top_p": 0.8}, {"top_p": 0}, {"min_p": 0.3}, {"min_p": 1}]
    limits += [{"top_k": 40, "top_p": 0.5, "logit_bias": {1: 4, 2: -100, 4: 3}}]
    asked = [Sampling(temperature=t, seed=n, **limit) for n, t in enumerate([0, 0.3, 1, 1, 2, 2]) for limit in limits]
    samplers = [Sampler(own, Sampling(), [], vocabulary) for own in asked]
    logits = normal(0, len(asked), vocabulary + 3, scale=2)
    logits[:, vocabulary:] = 50
    logits[0, [2, 4]] = 40
    logits[1, 3] = np.nan
    expected = [sampler.choose(row) for sampler, row in zip(samplers, logits, strict=True)]
    assert chosen(gpu, logits, [sampler.draw for sampler in samplers]) == expected
    assert expected[:2] == [2, NO_TOKEN]


def test_a_pool_over_the_binding_limit_is_spread_over_buffers(adapter):
    gpu = GpuDevice(Context(adapter, {"max-storage-buffer-binding-size": 8 << 20}))
    shape = AttentionShape(1, 4, 4, 16)
    assert gpu.store(shape, 8000).shard_heads == 2
    assert_alike(attention(gpu, shape, pages=8000), attention(CPU, shape), 5e-3)


@pytest.mark.parametrize("limit", [128 << 20, 8 << 20])
def test_pages_move_between_the_devices_bit_for_bit(adapter, limit):
    gpu = GpuDevice(Context(adapter, {"max-storage-buffer-binding-size": limit}))
    shape, pages = AttentionShape(2, 4, 4, 16), list(range(7999, 7999 - 3 * 40, -3))
    widths = [16] * 39 + [5]
    rows = [
        normal(page, width, 2 * 2 * 4 * 16).astype("<f2").view(np.uint8)
        for page, width in zip(pages, widths, strict=True)
    ]
    batch = Batch([SequenceChunk([0], sum(widths), pages, False)], np.zeros(8, np.float32))
    results = []
    for device in (gpu, CPU):
        store = device.store(shape, 8000)
        store.write_pages(pages, rows)
        np.testing.assert_array_equal(np.concatenate(store.read_pages(pages, widths)()), np.concatenate(rows))
        results.append(device.download(store.step(batch).attend(on(device, normal(0, 1, 192)), Attention(1))))
    assert_alike(*results)


def test_a_skipped_slot_stores_nothing(gpu):
    shape, layer = AttentionShape(1, 1, 1, 16), Attention(0)
    store = gpu.store(shape, 1)
    batch = Batch([SequenceChunk([0], 0, [0], False)], np.zeros(8, np.float32))
    first = gpu.download(store.step(batch).attend(on(gpu, normal(0, 1, 48)), layer))
    batch.slots[0] = 0xFFFFFFFF
    second = gpu.download(store.step(batch).attend(on(gpu, normal(1, 1, 48)), layer))
    np.testing.assert_array_equal(second, first)
    np.testing.assert_array_equal(first[0], normal(0, 1, 48)[:, 32:].astype(np.float16))


def test_a_pages_earlier_owner_cannot_spoil_it(device):
    shape, layer = AttentionShape(1, 1, 1, 16), Attention(0)
    store, still = device.store(shape, 1), np.zeros(8, np.float32)
    put = (lambda values: values) if device.name == "cpu" else (lambda values: on(device, values))
    store.step(Batch([SequenceChunk([0] * 16, 0, [0], False)], still)).attend(
        put(np.full((16, 48), 1e9, np.float32)), layer
    )
    result = store.step(Batch([SequenceChunk([0], 0, [0], False)], still)).attend(
        put(np.ones((1, 48), np.float32)), layer
    )
    np.testing.assert_array_equal(device.download(result)[0], np.ones((1, 16)))


def test_sizes_that_the_kernels_lack_are_refused(gpu):
    with pytest.raises(DeviceError, match="multiple of 16"):
        gpu.matrix(normal(0, 4, 24))
    with pytest.raises(DeviceError, match="head_dim is 20"):
        gpu.store(AttentionShape(1, 1, 1, 20), 1)


def test_every_shader_runs(adapter):
    ran = set()

    class Watching(PublicCalls):
        def record(self, device, launches, copies):
            ran.update(launch.pipeline.label for launch in launches)
            return super().record(device, launches, copies)

    gpu = GpuDevice(Context(adapter, calls=Watching()))
    shape = AttentionShape(1, 2, 1, 16)
    assert_alike(attention(gpu, shape), attention(CPU, shape), 5e-3)
    for rows in (1, 20):
        assert_alike(projections(gpu, rows, 64, 8, np.float16), projections(CPU, rows, 64, 8, np.float16))
    table = normal(0, 4, 16).astype(np.float16)
    step = gpu.store(shape, 1).step(Batch([SequenceChunk([1, 3], 0, [0], True)], normal(0, 8)))
    np.testing.assert_array_equal(gpu.download(step.pick(step.embed(gpu.matrix(table))))[0], table[[3]])
    assert chosen(gpu, normal(0, 1, 8), [SamplingStep(8, 0.0, 0, 1.0, 0.0, {3: 100}, 0.0)]) == [3]
    store = gpu.store(shape, 1)
    store.write_pages([0], store.read_pages([0], [16])())
    assert_alike(convolution(gpu, 3), convolution(CPU, 3))
    assert ran == {path.stem for path in shaders.FOLDER.glob("*.wgsl")}
