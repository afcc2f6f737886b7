"""Compares the GPU's kernels with the CPU device, at shapes and limits that the tiny checkpoints do not reach."""

from unittest.mock import patch

import ml_dtypes
import numpy as np
import pytest

from preheat.chat import Sampling
from preheat.devices.base import NO_TOKEN
from preheat.devices.batch import Batch, SamplingStep, SequenceChunk
from preheat.devices.webgpu import shaders
from preheat.devices.webgpu.context import Context
from preheat.devices.webgpu.device import GpuDevice
from preheat.devices.webgpu.native import PublicCalls
from preheat.errors import DeviceError
from preheat.frontend.sampling import Sampler
from preheat.kv_spec import AttentionSpec, DeltaNetSpec
from tests.support.kernels import (
    ATTENTION_TOLERANCE,
    CPU,
    ONE_HEAD,
    assert_alike,
    attend,
    cascading_batch,
    normal,
    qkv_width,
    rotating,
    run_branching_attention,
    run_convolutions,
    run_delta_net,
    run_experts,
    run_linear_layers,
    store_of,
)

WEBGPU_DEFAULTS = {
    "max-storage-buffer-binding-size": 128 << 20,
    "max-compute-workgroup-storage-size": 16384,
    "max-compute-invocations-per-workgroup": 256,
    "max-storage-buffers-per-shader-stage": 8,
}


@pytest.fixture(scope="module")
def gpu(adapter):
    """A GPU with no higher limits than WebGPU promises, and no subgroups."""
    return GpuDevice(Context(adapter, WEBGPU_DEFAULTS, subgroups=False))


@pytest.mark.parametrize("rows", [1, 3, 13, 17, 130])
def test_linear_layers_agree_with_the_cpu(gpu, rows):
    case = (rows, 1104, 138, ml_dtypes.bfloat16)
    assert_alike(run_linear_layers(gpu, *case), run_linear_layers(CPU, *case))


@pytest.mark.parametrize("rows", [2, 70])
def test_a_matrix_over_the_binding_limit_is_cut_into_slabs(adapter, rows):
    gpu = GpuDevice(Context(adapter, calls=PublicCalls()))
    load_matrix = gpu.matrix

    def load_in_slabs_of_300(*arguments, **options):
        with patch.object(gpu.context, "binding_limit", 300 * 16 * 2):
            return load_matrix(*arguments, **options)

    gpu.matrix = load_in_slabs_of_300
    table = normal(0, 600, 16).astype(np.float16)
    matrix = gpu.matrix(table)
    assert len(matrix.slabs) == 2
    case = (rows, 16, 600, np.float16)
    assert_alike(run_linear_layers(gpu, *case), run_linear_layers(CPU, *case))

    tokens = [0, 299, 300, 599]
    step = store_of(gpu, ONE_HEAD).begin_step(Batch([SequenceChunk(tokens, 0, [0], False)]))
    np.testing.assert_array_equal(gpu.download(step.embed(matrix))[0], table[tokens])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "window", "subgroups"),
    [
        (2, 2, 128, None, True),
        (7, 1, 80, 70, False),
        (4, 1, 64, 1, False),
        (3, 1, 40, None, True),
        (1, 1, 256, None, True),
        pytest.param(6, 1, 264, None, False, marks=pytest.mark.slow),
    ],
)
def test_attention_agrees_with_the_cpu(adapter, heads, kv_heads, head_size, window, subgroups):
    gpu = GpuDevice(Context(adapter, WEBGPU_DEFAULTS, subgroups=subgroups))
    spec = rotating(heads, kv_heads, head_size, window)
    assert_alike(run_branching_attention(gpu, spec), run_branching_attention(CPU, spec), ATTENTION_TOLERANCE)


@pytest.mark.parametrize(("heads", "kv_heads", "window"), [(8, 2, None), (7, 1, 300)])
def test_decodes_read_the_prefixes_that_they_share_once(gpu, heads, kv_heads, window):
    spec = AttentionSpec(heads, kv_heads, 64, window=window)
    batch = cascading_batch()
    stores = {device: store_of(device, spec, pages=120) for device in (gpu, CPU)}
    results = {}
    for device, store in stores.items():
        store.write_pages(range(120), list(normal(0, 120, 16, 2 * spec.kv_width).astype("<f2").view(np.uint8)))
        results[device] = attend(device, store, batch, normal(1, 18, qkv_width(spec)))
    assert_alike([results[gpu]], [results[CPU]], ATTENTION_TOLERANCE)

    planner = stores[gpu].planner
    prefill_alone = planner.plan(Batch(batch.chunks[5:6]))
    assert planner.plan(batch).prefill.tiles >= prefill_alone.prefill.tiles + 2


@pytest.mark.parametrize("taps", [2, 5])
def test_convolutions_agree_with_the_cpu(gpu, taps):
    assert_alike(run_convolutions(gpu, taps), run_convolutions(CPU, taps))


def sample(gpu, logits, sampling_steps):
    """Returns the token that the GPU samples from each row of logits."""
    batch = Batch([SequenceChunk([0], 0, [0], True, sampling) for sampling in sampling_steps])
    [tokens] = gpu.download(store_of(gpu, ONE_HEAD).begin_step(batch).sample(gpu.upload(logits)))
    return tokens[:, 0].view(np.uint32).tolist()


@pytest.mark.parametrize("vocabulary", [5, 3001])
def test_the_gpu_samples_the_tokens_that_the_host_would(gpu, vocabulary):
    limits = [{}, {"top_k": 3}, {"top_k": 1}, {"top_p": 0.8}, {"top_p": 0}, {"min_p": 0.3}, {"min_p": 1}]
    limits += [{"top_k": 40, "top_p": 0.5, "logit_bias": {1: 4, 2: -100, 4: 3}}]
    samplers = [
        Sampler(Sampling(temperature=temperature, seed=seed, **limit), Sampling(), [], vocabulary)
        for seed, temperature in enumerate([0, 0.3, 1, 1, 2, 2])
        for limit in limits
    ]
    logits = normal(0, len(samplers), vocabulary + 3, scale=2)
    logits[:, vocabulary:] = 50  # padding, which must never be sampled
    logits[0, [2, 4]] = 40  # a tie
    logits[1, 3] = np.nan
    expected = [sampler.choose(row) for sampler, row in zip(samplers, logits, strict=True)]
    assert sample(gpu, logits, [sampler.sampling_step for sampler in samplers]) == expected
    assert expected[:2] == [2, NO_TOKEN]


def test_a_pool_over_the_binding_limit_is_spread_over_buffers(adapter):
    gpu = GpuDevice(Context(adapter, {"max-storage-buffer-binding-size": 8 << 20}))
    spec = rotating(4, 4, 16)
    assert store_of(gpu, spec, pages=8000).kv.heads_per_shard == 2
    sharded = run_branching_attention(gpu, spec, pages=8000)
    assert_alike(sharded, run_branching_attention(CPU, spec), ATTENTION_TOLERANCE)


@pytest.mark.parametrize("limit", [128 << 20, 8 << 20])
def test_pages_move_between_the_devices_bit_for_bit(adapter, limit):
    gpu = GpuDevice(Context(adapter, {"max-storage-buffer-binding-size": limit}))
    spec = AttentionSpec(4, 4, 16)
    pages = list(range(7999, 7999 - 3 * 40, -3))
    widths = [16] * 39 + [5]
    rows = [
        normal(page, width, 2 * 2 * spec.kv_width).astype("<f2").view(np.uint8)
        for page, width in zip(pages, widths, strict=True)
    ]
    batch = Batch([SequenceChunk([0], sum(widths), pages, False)])
    results = {}
    for device in (gpu, CPU):
        store = store_of(device, spec, spec, pages=8000)
        store.write_pages(pages, rows)
        np.testing.assert_array_equal(np.concatenate(store.read_pages(pages, widths)()), np.concatenate(rows))
        results[device] = attend(device, store, batch, normal(0, 1, qkv_width(spec)), layer=1)
    assert_alike([results[gpu]], [results[CPU]])


def test_a_skipped_slot_stores_nothing(gpu):
    store = store_of(gpu, ONE_HEAD)
    batch = Batch([SequenceChunk([0], 0, [0], False)])
    first = attend(gpu, store, batch, normal(0, 1, 48))
    batch.slot_mapping[0] = 0xFFFFFFFF
    second = attend(gpu, store, batch, normal(1, 1, 48))
    np.testing.assert_array_equal(second, first)
    np.testing.assert_array_equal(first, normal(0, 1, 48)[:, 32:].astype(np.float16))


def test_huge_values_from_a_pages_earlier_owner_cannot_spoil_attention(device):
    store = store_of(device, ONE_HEAD)
    attend(device, store, Batch([SequenceChunk([0] * 16, 0, [0], False)]), np.full((16, 48), 1e9, np.float32))
    result = attend(device, store, Batch([SequenceChunk([0], 0, [0], False)]), np.ones((1, 48), np.float32))
    np.testing.assert_array_equal(result, np.ones((1, 16)))


def test_sizes_that_the_kernels_lack_are_refused(gpu):
    with pytest.raises(DeviceError, match="multiple of 16"):
        gpu.matrix(normal(0, 4, 24))
    with pytest.raises(DeviceError, match="head_dim is 20"):
        store_of(gpu, AttentionSpec(1, 1, 20))


def test_a_dropped_tensors_buffer_is_used_again(adapter):
    gpu = GpuDevice(Context(adapter))
    x = gpu.upload(normal(0, 2, 16))
    one_buffer = gpu.scratch.allocated_bytes
    for _ in range(10):
        x = gpu.add(x, x)
    assert gpu.scratch.allocated_bytes == 2 * one_buffer


def test_every_shader_runs(adapter):
    launched = set()

    class WatchedCalls(PublicCalls):
        def record(self, device, launches, copies):
            launched.update(launch.pipeline.label for launch in launches)
            return super().record(device, launches, copies)

    gpu = GpuDevice(Context(adapter, calls=WatchedCalls()))
    spec = rotating(2, 1, 16)
    assert_alike(run_branching_attention(gpu, spec), run_branching_attention(CPU, spec), ATTENTION_TOLERANCE)
    for rows in (1, 20):
        case = (rows, 64, 8, np.float16)
        assert_alike(run_linear_layers(gpu, *case), run_linear_layers(CPU, *case))

    table = normal(0, 4, 16).astype(np.float16)
    store = store_of(gpu, spec)
    step = store.begin_step(Batch([SequenceChunk([1, 3], 0, [0], True)]))
    selected = step.select_rows(step.embed(gpu.matrix(table)))
    np.testing.assert_array_equal(gpu.download(selected, gpu.add(selected, selected)), [table[[3]], 2 * table[[3]]])
    [reversed_row] = gpu.download(gpu.reorder_columns(selected, gpu.vector(np.arange(16)[::-1])))
    np.testing.assert_array_equal(reversed_row, table[[3], ::-1])
    mixture = (normal(0, 64, 16, scale=0.1).astype(np.float16), normal(1, 32, 16, scale=0.1).astype(np.float16), 2, 20)
    assert_alike(run_experts(gpu, *mixture), run_experts(CPU, *mixture))

    assert sample(gpu, normal(0, 1, 8), [SamplingStep(8, bias={3: 100})]) == [3]
    store.write_pages([0], store.read_pages([0], [16])())
    assert_alike(run_convolutions(gpu, 3), run_convolutions(CPU, 3))
    run_delta_net(gpu, DeltaNetSpec(2, 1, 1, 4, 64), [(2,)])
    assert launched == {path.stem for path in shaders.FOLDER.glob("*.wgsl")}
