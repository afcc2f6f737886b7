"""Admission, chunked prefill, preemption and offloading, on an engine that is stepped by hand."""

import random
import time

import numpy as np
import pytest

from preheat.backends.embedded.engine import Progress
from preheat.cache import PrefixCache
from preheat.cache.context import CacheContext
from preheat.cache.tiers.ram import RamTier
from preheat.devices import open_device
from preheat.frontend.engine_request import SequenceFinished
from tests.support.engine import EngineRig

CPU = open_device("cpu")


def tokens(count, seed=0):
    """Returns random tokens below 250. With one seed, a shorter list is a prefix of a longer one."""
    return random.Random(seed).choices(range(250), k=count)


def test_an_exact_repeat_runs_no_layer():
    rig = EngineRig("llama3", CPU)
    first = rig.answer(tokens(50))
    repeat = rig.answer(tokens(50))
    assert rig.runner.computed_tokens == 50
    assert (repeat.prefilled.usage.cached, repeat.prefilled.usage.written) == (50, 0)
    np.testing.assert_array_equal(repeat.decoder.logits, first.decoder.logits)


@pytest.mark.parametrize("question", [0, 5])
def test_a_burst_computes_its_common_prefix_once(question):
    rig = EngineRig("llama3", CPU, max_batch_tokens=64)
    burst = [rig.submit(tokens(203) + [250 + number] * question) for number in range(8)]
    rig.run()
    assert rig.runner.computed_tokens == 203 + 8 * question
    assert [sequence.prefilled.usage.cached for sequence in burst] == [0] + [203] * 7


def test_a_burst_survives_its_leaders_hang_up():
    rig = EngineRig("llama3", CPU, max_batch_tokens=50)
    leader, *others = (rig.submit([*tokens(200), 250 + number]) for number in range(4))
    rig.engine.step()
    leader.cancelled = True
    rig.run()
    assert rig.runner.computed_tokens == 200 + 3
    assert all(isinstance(sequence.decoder.last_event, SequenceFinished) for sequence in others)


def test_tenants_share_no_work_in_flight():
    rig = EngineRig("llama3", CPU)
    both = [rig.submit(tokens(100), tenant=tenant) for tenant in "ab"]
    rig.run()
    assert rig.runner.computed_tokens == 200
    assert [sequence.prefilled.usage.cached for sequence in both] == [0, 0]


def test_tenants_split_a_steps_prefill_evenly():
    rig = EngineRig("llama3", CPU, pages=256, max_batch_tokens=64)
    flood = [rig.submit(tokens(300, seed), tenant="flood") for seed in range(6)]
    other = rig.submit(tokens(300), tenant="other")
    rig.engine.step()
    assert other.computed == sum(sequence.computed for sequence in flood) == 32


def test_a_short_prompt_passes_its_tenants_long_one():
    rig = EngineRig("llama3", CPU, max_batch_tokens=64)
    long = rig.submit(tokens(600))
    short = rig.submit(tokens(20, seed=1))
    rig.engine.step()
    assert short.decoder.ending
    assert long.computed == 44


def test_decoding_advances_in_every_step_of_a_long_prefill():
    rig = EngineRig("llama3", CPU, max_batch_tokens=64)
    decoding = rig.submit(tokens(5), script=range(100))
    rig.engine.step()
    long = rig.submit(tokens(600, seed=1))
    for _ in range(10):
        rig.engine.step()
    assert len(decoding.decoder.logits) == 11
    assert 0 < long.computed < 600


@pytest.mark.parametrize(("stalled_seconds", "chunk"), [(0, 255), (0.01, 191), (1, 64)])
def test_prefill_gets_less_time_when_decoding_has_stalled_already(stalled_seconds, chunk):
    rig = EngineRig("llama3", CPU, max_batch_tokens=2048)
    decoding = rig.submit(tokens(5), script=range(100))
    rig.engine.step()
    long = rig.submit(tokens(600, seed=1))
    rig.scheduler.admit()
    rig.scheduler.record_step({long: 1000}, 0.1)
    assert rig.scheduler.schedule(stalled_seconds) == {decoding: 1, long: chunk}


@pytest.mark.parametrize("room", [{"max_sequences": 4}, {"pages": 8}])
def test_a_tenant_that_fills_the_engine_makes_room_for_another(room):
    rig = EngineRig("llama3", CPU, **room)
    flood = [rig.submit(tokens(17, seed), script=range(12), tenant="flood") for seed in range(9)]
    rig.engine.step()
    other = rig.submit(tokens(17), tenant="other")
    rig.engine.step()
    assert other.decoder.ending
    rig.run()
    assert all(sequence.decoder.ending for sequence in flood)


def test_small_requests_pass_a_large_one_that_does_not_fit_and_do_not_starve_it():
    rig = EngineRig("llama3", CPU, pages=64)
    decoding = rig.submit(tokens(300), script=range(40), tenant="a")
    rig.engine.step()
    large = rig.submit(tokens(980, 1), tenant="b")
    small = rig.submit(tokens(10, 2), tenant="c")
    rig.engine.step()
    assert (bool(small.decoder.ending), large.computed) == (True, 0)
    for seed in range(100):
        if seed % 10 == 0:
            rig.submit(tokens(40, seed), script=range(200), tenant=f"small {seed}")
        rig.engine.step()
        if decoding.decoder.ending:
            break
    for _ in range(8):
        rig.engine.step()
    assert large.decoder.ending
    rig.run()


def test_a_prompt_as_large_as_the_pool_repeats_from_the_cache():
    rig = EngineRig("llama3", CPU, pages=4)
    first = rig.answer(tokens(61), [1, 2, 3])
    repeat = rig.answer(tokens(61), [1, 2, 3])
    assert repeat.prefilled.usage.cached == 61
    np.testing.assert_allclose(repeat.decoder.logits, first.decoder.logits, atol=1e-5)


@pytest.mark.parametrize("seed", range(8))
def test_random_traffic_in_a_tiny_pool_gives_cold_logits(seed):
    rng = random.Random(seed)
    rig = EngineRig("qwen3", CPU, pages=9, max_batch_tokens=24, max_sequences=5)
    sequences = []
    for _ in range(60):
        prompt = tokens(70, rng.randrange(2))[: rng.randint(1, 70)] + tokens(rng.choice([0, 0, 9]), 5)
        sequences.append(rig.submit(prompt, tokens(rng.randint(1, 30), rng.randrange(3)), rng.choice("ab")))
        if rng.random() < 0.2:
            rng.choice(sequences).cancelled = True
        for _ in range(rng.randrange(6)):
            rig.engine.step()
    rig.run()
    for sequence in sequences:
        if sequence.cancelled:
            continue
        cold = EngineRig("qwen3", CPU).answer(sequence.tokens[:-1])
        np.testing.assert_allclose(sequence.decoder.logits[-1], cold.decoder.logits[0], atol=0.01)


def test_pages_are_offloaded_in_a_pause_or_after_a_while_without_one(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    context = CacheContext()
    ram = RamTier(context, 1 << 30)
    rig = EngineRig("qwen3", CPU, cache=PrefixCache(context, [ram]))

    def starts_offloading(seed, pause):
        rig.submit([seed, *tokens(19)])
        rig.engine.step()
        now[0] += pause
        return rig.engine.step() != Progress.RESTING

    assert [starts_offloading(seed, 0.015) for seed in range(17)] == [False] * 16 + [True]
    rig.run()
    assert len(ram.table.locations) == 34
    assert starts_offloading(17, 0.03)


def test_decoding_goes_on_while_pages_are_offloaded_to_make_room_for_a_long_prompt(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    context = CacheContext()
    ram = RamTier(context, 1 << 30)
    rig = EngineRig("qwen3", CPU, pages=270, cache=PrefixCache(context, [ram]))
    for seed in range(4):
        earlier = rig.submit([250 + seed, *tokens(1023, seed)])
        while not earlier.decoder.ending:
            rig.engine.step()
    decoding = rig.submit(tokens(5), script=range(100))
    rig.engine.step()
    assert len(rig.scheduler.pool.offload.queued) == 256

    read_pages = rig.store.read_pages
    tokens_at_each_read = []

    def slow_read(*arguments):
        now[0] += 0.03
        tokens_at_each_read.append(len(decoding.tokens))
        return read_pages(*arguments)

    monkeypatch.setattr(rig.store, "read_pages", slow_read)
    long = rig.submit(tokens(2000, seed=9))
    while not long.computed:
        rig.engine.step()
    assert len(tokens_at_each_read) >= 4
    assert len(set(tokens_at_each_read)) == len(tokens_at_each_read), "two slow reads came between two tokens"


def test_offloading_goes_on_while_a_bursts_followers_wait_for_a_place(monkeypatch):
    now = [1000.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    context = CacheContext()
    ram = RamTier(context, 1 << 30)
    rig = EngineRig("qwen3", CPU, max_sequences=2, cache=PrefixCache(context, [ram]))
    rig.submit([251, *tokens(40, seed=1)], tenant="other")
    rig.engine.step()
    burst = [rig.submit([*tokens(64), number], script=range(100)) for number in range(5)]
    for _ in range(20):
        now[0] += 0.1
        rig.engine.step()
    assert ram.table.locations
    assert not burst[-1].computed


def test_a_prompt_that_waits_for_offloading_keeps_its_room(monkeypatch):
    context = CacheContext()
    rig = EngineRig("qwen3", CPU, pages=140, cache=PrefixCache(context, [RamTier(context, 1 << 30)]))
    monkeypatch.setattr(time, "monotonic", lambda: 1000.0)
    earlier = rig.submit(tokens(1200))
    while not earlier.decoder.ending:
        rig.engine.step()
    rig.submit(tokens(5, seed=1), script=range(100))
    rig.engine.step()
    first = rig.submit(tokens(1600, seed=2), tenant="b")
    second = rig.submit(tokens(850, seed=3), script=range(50), tenant="c")
    while not first.computed:
        rig.engine.step()
    assert not second.computed
