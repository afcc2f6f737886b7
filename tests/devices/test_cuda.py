"""Compares the CUDA kernels with the CPU device, at shapes and limits that the tiny checkpoints do not reach."""

import gc
import random
import weakref

import ml_dtypes
import numpy as np
import pytest

from preheat.chat import Sampling
from preheat.devices.base import NO_TOKEN
from preheat.devices.batch import Batch, SequenceChunk, score_token
from preheat.devices.uniform import UnsupportedSpec
from preheat.errors import DeviceError
from preheat.frontend.sampling import Sampler
from preheat.kv_spec import AttentionSpec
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
    run_linear_layers,
    store_of,
)
from tests.support.needs import CUDA

pytestmark = pytest.mark.parametrize("device", [CUDA], indirect=True)


def assert_close_in_float16(actual_arrays, expected_arrays):
    """Asserts that no error is over 0.2% of the largest value, which a few roundings to float16 explain."""
    for actual, expected in zip(actual_arrays, expected_arrays, strict=True):
        np.testing.assert_allclose(actual, expected, atol=2e-3 * np.abs(expected).max(), rtol=0)


def random_pages(spec, count, layers=1, seed=0):
    return list(normal(seed, count, 16, layers * 2 * spec.kv_width).astype("<f2").view(np.uint8))


@pytest.mark.parametrize("rows", [1, 13, 17, 130, 300])
def test_linear_layers_agree_with_the_cpu(device, rows):
    case = (rows, 1104 if rows < 100 else 104, 138, ml_dtypes.bfloat16)
    assert_close_in_float16(run_linear_layers(device, *case), run_linear_layers(CPU, *case))


@pytest.mark.parametrize("options", [{"splits": 4}, {"uses_tma": True}])
def test_each_way_to_tile_a_product_gives_the_same_sums(device, monkeypatch, options):
    from preheat.devices.cuda.tiling import MatmulTiles

    if options.get("uses_tma") and not (device.context.is_interpreted or device.context.card.is_hopper):
        pytest.skip("this card has no TMA")
    tiles = MatmulTiles(64, 64, 64, warps=4, stages=2, **options)
    monkeypatch.setattr("preheat.devices.cuda.linear.matmul_tiles", lambda *_: tiles)
    case = (70, 328, 138, np.float16)
    first = run_linear_layers(device, *case)
    assert_close_in_float16(first, run_linear_layers(CPU, *case))
    assert_alike(run_linear_layers(device, *case), first, tolerance=0)


def test_an_activation_too_large_for_float16_saturates(device):
    x = device.upload(np.full((1, 16), 300, np.float32))
    inner = device.linear(x, device.matrix(np.ones((32, 16), np.float16), gated=True), activation="silu")
    [result] = device.download(device.linear(inner, device.matrix(np.ones((1, 16), np.float16))))
    assert result.item() == 16 * 65504


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_size", "window"),
    [(2, 2, 128, None), (7, 1, 80, 70), (4, 1, 64, 1), (3, 1, 40, None), (1, 1, 256, None)],
)
def test_attention_agrees_with_the_cpu(device, heads, kv_heads, head_size, window):
    spec = rotating(heads, kv_heads, head_size, window)
    # Queries are rounded to float16 here as well as keys.
    assert_alike(run_branching_attention(device, spec), run_branching_attention(CPU, spec), 2 * ATTENTION_TOLERANCE)


def attend_on_both(device, spec, batch, pages):
    """Asserts that the device and the CPU agree on attention over random pages, and returns the device's store."""
    stores = [store_of(each, spec, pages=pages) for each in (device, CPU)]
    results = []
    for each, store in zip((device, CPU), stores, strict=True):
        store.write_pages(range(pages), random_pages(spec, pages))
        results.append(attend(each, store, batch, normal(1, len(batch.tokens), qkv_width(spec))))
    assert_alike(results[:1], results[1:], ATTENTION_TOLERANCE)
    return stores[0]


def keys_read(store):
    """Returns how many keys the tiles of the store's last step read together, for each KV head."""
    from preheat.devices.cuda.plan import TILE_WORDS

    plan = store.plan.cpu().numpy()
    tiles, tiles_at = plan[:2]
    return plan[tiles_at : tiles_at + tiles * TILE_WORDS : TILE_WORDS].sum()


@pytest.mark.parametrize(("heads", "kv_heads", "window"), [(4, 2, None), (3, 1, 300)])
def test_short_chunks_read_the_prefixes_that_they_share_once(device, heads, kv_heads, window):
    batch = cascading_batch()
    store = attend_on_both(device, AttentionSpec(heads, kv_heads, 64, window=window), batch, 120)
    assert keys_read(store) < sum(chunk.end for chunk in batch.chunks) / 3


@pytest.mark.parametrize("seed", range(4))
def test_random_batches_agree_with_the_cpu(device, seed):
    rng = random.Random(seed)
    free = rng.sample(range(400), 400)
    prefixes = [[], *([free.pop() for _ in range(rng.randint(17, 60))] for _ in range(2))]
    chunks = []
    for _ in range(rng.randint(1, 6)):
        shared = rng.choice(prefixes)
        start = len(shared) * 16 + rng.choice([0, 5, 300])
        tokens = rng.choice([1, 1, 2, 17, 40])
        own = [free.pop() for _ in range(-(-(start + tokens) // 16) - len(shared))]
        chunks.append(SequenceChunk([0] * tokens, start, shared + own, False))
    spec = AttentionSpec(*rng.choice([(4, 1), (6, 2), (1, 1)]), 32, window=rng.choice([None, None, 333]))
    attend_on_both(device, spec, Batch(chunks), 400)


def test_what_a_pages_earlier_owner_left_cannot_spoil_attention_even_if_it_is_no_number(device):
    store = store_of(device, ONE_HEAD)
    store.write_pages([0], [np.full((16, 32), np.nan, "<f2").view(np.uint8)])
    result = attend(device, store, Batch([SequenceChunk([0], 0, [0], False)]), np.ones((1, 48), np.float32))
    np.testing.assert_array_equal(result, np.ones((1, 16)))


@pytest.mark.parametrize("taps", [2, 5])
def test_convolutions_agree_with_the_cpu(device, taps):
    last_index = min(device.max_sequences, CPU.max_sequences) - 1
    assert_close_in_float16(run_convolutions(device, taps, last_index), run_convolutions(CPU, taps, last_index))


def sample(device, logits, steps):
    from preheat.devices.cuda.sampling import CudaSampler, read_samples

    sampler = CudaSampler(device.context, store_of(device, ONE_HEAD).sampled_tokens)
    tensor = device.upload(np.pad(logits, ((0, 1), (0, 0)), constant_values=np.nan))
    sampler.upload(steps, len(tensor))
    sampler.launch(tensor)
    return read_samples(steps, device.context.start_download(*sampler.score(tensor, steps))())


@pytest.mark.parametrize("vocabulary", [5, 9001])
@pytest.mark.parametrize("temperature", [0, 0.3, 1, 2])
def test_the_card_samples_the_tokens_that_the_host_would(device, vocabulary, temperature):
    limits = [{}, {}, {"top_k": 3}, {"top_k": 1}, {"top_p": 0.8}, {"top_p": 0}, {"min_p": 0.3}, {"min_p": 1}]
    limits += [{"top_k": 40, "top_p": 0.5, "logit_bias": {1: 4, 2: -100, 4: 3}}, {"repetition_penalty": 3}, {}, {}]
    prompt = [token for token in range(vocabulary) if token % 3]
    samplers = [
        Sampler(Sampling(temperature=temperature, seed=seed, **limit), Sampling(), prompt, vocabulary)
        for seed, limit in enumerate(limits)
    ]
    logits = normal(0, len(samplers), vocabulary + 3, scale=2)
    logits[:, vocabulary:] = 50  # padding, which must never be sampled
    logits[0, [2, 4]] = 40  # a tie
    logits[1, 3] = np.nan
    masks = {len(limits) - 2: np.arange(vocabulary) % 7 == 3, len(limits) - 1: np.zeros(vocabulary, bool)}
    expected = [sampler.choose(logits[row], masks.get(row)) for row, sampler in enumerate(samplers)]
    steps = [sampler.sampling_step for sampler in samplers]
    for row, mask in masks.items():
        steps[row] = steps[row]._replace(allowed=mask.copy)
    assert sample(device, logits, steps) == expected
    assert expected[1] == expected[-1] == NO_TOKEN


def test_the_card_finds_the_logprobs_that_the_host_would(device):
    logits = normal(0, 3, 303, scale=2)
    logits[:, 300:] = 50
    step = Sampler(Sampling(temperature=0, logit_bias={7: 100}), Sampling(), [], 300).sampling_step
    with_five, without, with_none = sample(device, logits, [step._replace(top_logprobs=top) for top in (5, None, 0)])
    assert without == 7
    for scored, expected in [
        (with_five, score_token(logits[0, :300], 7, 5)),
        (with_none, score_token(logits[2, :300], 7, 0)),
    ]:
        assert (scored.token, scored.logprob) == (7, pytest.approx(expected.logprob))
        np.testing.assert_allclose(scored.top, expected.top, rtol=1e-5)


def test_pages_move_between_the_devices_bit_for_bit(device):
    spec = AttentionSpec(2, 2, 24)
    pages = list(range(199, 199 - 3 * 40, -3))
    widths = [16] * 39 + [5]
    rows = [page[:width] for page, width in zip(random_pages(spec, 40, layers=2), widths, strict=True)]
    store = store_of(device, spec, spec, pages=200)
    store.write_pages(pages, rows)
    pinned = store.read_pages(pages, widths)()
    np.testing.assert_array_equal(np.concatenate(pinned), np.concatenate(rows))

    # These come from pinned memory in another order, with one from elsewhere between them.
    mixed = [*pinned[20:30], rows[0], *pinned[9:3:-1]]
    store.write_pages(range(len(mixed)), mixed)
    np.testing.assert_array_equal(store.read_pages(range(len(mixed)), [16] * len(mixed))(), mixed)


def test_a_read_has_the_pages_as_they_were_when_it_started(device):
    store = store_of(device, ONE_HEAD, pages=2)
    before, after = random_pages(ONE_HEAD, 2)
    store.write_pages([1], [before])
    collect = store.read_pages([1], [16])
    store.write_pages([1], [after])
    np.testing.assert_array_equal(collect(), [before])


def test_pinned_memory_is_used_again_and_given_back(device):
    from preheat.devices.cuda.pinned import PinnedPages

    pinned = PinnedPages(device.context, page_bytes=4096, pages_per_slab=4)
    rows = [page.rows() for page in pinned.take(40)]
    for number, page in enumerate(rows):
        page[:] = number
    slabs = weakref.WeakSet(page.base.slab for page in rows)
    del rows[5], page
    [refilled] = pinned.take(1)
    refilled.rows()[:] = 99
    assert refilled.slab in slabs
    assert [np.unique(page).tolist() for page in rows] == [[number] for number in range(40) if number != 5]

    assert len(slabs) == 10
    del rows, refilled
    gc.collect()
    assert len(slabs) == 4


def test_what_the_kernels_lack_is_refused(device):
    with pytest.raises(DeviceError, match="multiple of 8"):
        device.matrix(normal(0, 4, 20))
    with pytest.raises(DeviceError, match="float16 cannot hold"):
        device.matrix(normal(0, 4, 16, scale=1e6))
    with pytest.raises(UnsupportedSpec, match="head_dim is 20"):
        store_of(device, AttentionSpec(1, 1, 20))
