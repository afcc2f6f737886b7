"""Tests how the time of vLLM's prefill is learnt and predicted, with the speeds of an H200."""

import asyncio

import pytest

from preheat.backends.vllm.chunks.costs import Costs
from preheat.backends.vllm.chunks.prefill_speed import PrefillSpeed
from preheat.utils.units import KIB
from tests.support.simulated_vllm import dense_layout

CONTEXT = 40_000


def seconds_at_1b(start, end):
    return (end - start) * (4e-6 + 0.25e-9 * (start + end) / 2)


def calibrated(seconds_for):
    async def time_prefill(tokens):
        return seconds_for(len(tokens))

    costs = Costs()
    asyncio.run(costs.calibrate(time_prefill, CONTEXT))
    return costs


def loads_from_ram(costs, start, end):
    model = costs.model_for(dense_layout(16 * 32 * KIB), start, end)
    return model.favour_loading((end - start) * 32 * KIB, end - start - costs.round_trip_tokens)


def test_a_stretch_at_any_depth_is_predicted_from_two_prompts():
    speed = PrefillSpeed()
    assert speed.token_seconds(0, 100) is None
    for length in (4096, 16384):
        speed.record(0, length, seconds_at_1b(0, length))
    for start, end in [(0, 2048), (0, 65536), (30_000, 31_000)]:
        assert speed.token_seconds(start, end) * (end - start) == pytest.approx(seconds_at_1b(start, end))


def test_neither_a_stall_nor_many_prompts_of_one_length_bend_the_prediction():
    speed = PrefillSpeed()
    for length in (4096, 16384, 4096, 16384):
        speed.record(0, length, seconds_at_1b(0, length))
    speed.record(0, 8192, 5)
    assert speed.token_seconds(0, 32768) * 32768 == pytest.approx(seconds_at_1b(0, 32768))
    for number in range(40):
        speed.record(0, 8192 + number, seconds_at_1b(0, 8192 + number))
    assert speed.token_seconds(0, 32768) * 32768 == pytest.approx(seconds_at_1b(0, 32768))


def test_a_long_prefix_is_loaded_and_a_short_one_computed_whatever_came_before():
    costs = calibrated(lambda length: seconds_at_1b(0, length))
    for earlier_length in (32768, 12_000):
        for _ in range(20):
            costs.record_prefill(0, earlier_length, seconds_at_1b(0, earlier_length))
        assert loads_from_ram(costs, 0, 32768)
        assert not loads_from_ram(costs, 0, 8192)


def test_the_fixed_time_of_short_prefills_does_not_make_vllm_look_slow():
    costs = calibrated(lambda length: max(seconds_at_1b(0, length), 0.06))
    for _ in range(20):
        costs.record_prefill(8192, 8256, 0.06)
    assert not loads_from_ram(costs, 0, 8192)


def test_everything_is_loaded_if_prefill_cannot_be_timed(caplog):
    assert loads_from_ram(calibrated(lambda length: None), 0, 16)
    assert "could not be timed" in caplog.text
