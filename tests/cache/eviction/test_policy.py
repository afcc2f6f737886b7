"""These tests replay made-up traffic, and compare the eviction policy with LRU and with the offline optimum."""

import random
from dataclasses import replace

import pytest

from benchmarks.eviction import compare
from benchmarks.traces import TracedRequest, synthetic_agents

FIRST_TURN_BLOCKS = 4


def new_blocks(rng, count):
    return [rng.getrandbits(30) for _ in range(count)]


def conversations(rng):
    """Returns a trace in which most conversations stop after one turn, but one that has gone on is likely to go on."""
    requests = []
    for start_time in range(900):
        time = float(start_time)
        blocks = new_blocks(rng, FIRST_TURN_BLOCKS)
        chance_of_another_turn = 0.15
        while True:
            requests.append(TracedRequest(time, len(blocks), blocks))
            time += rng.expovariate(1 / 60)
            if rng.random() >= chance_of_another_turn:
                break
            blocks = blocks + new_blocks(rng, 1)
            chance_of_another_turn = 0.8
    return sorted(requests, key=lambda request: request.time)


def bursts(rng):
    """Returns a trace that sends each prompt three times and never again, so counting reuses keeps the wrong ones."""
    requests = []
    for start_time in range(500):
        blocks = new_blocks(rng, FIRST_TURN_BLOCKS)
        requests += [TracedRequest(start_time + repeat * 3.1, len(blocks), blocks) for repeat in range(3)]
    return sorted(requests, key=lambda request: request.time)


@pytest.mark.parametrize(("make_trace", "capacity", "min_gain"), [(conversations, 150, 1.1), (bursts, 60, 1.0)])
def test_the_policy_beats_lru_where_reuse_foretells_reuse_and_is_no_worse_elsewhere(make_trace, capacity, min_gain):
    rates = compare(make_trace(random.Random(0)), "device", capacity, 1)
    assert 0 < rates.lru * min_gain <= rates.preheat <= rates.optimum


@pytest.mark.parametrize(("tier", "time_factor"), [("device", 1), ("ram", 0.1), ("ram", 10)])
def test_on_agents_the_policy_closes_two_fifths_of_the_gap_to_the_optimum_at_any_speed(tier, time_factor):
    trace = [replace(request, time=request.time * time_factor) for request in synthetic_agents(0, 40, 1)]
    assert 0.4 <= compare(trace, tier, 100, 1).gap_closed < 1


def test_without_tools_a_conversations_own_pace_tells_whether_to_keep_it():
    """Fast and slow conversations of one size each stay for 30 turns, and only two of them fit."""
    rng = random.Random(0)
    trace = []
    for number in range(40):
        pace = (2, 20)[number % 2]
        time = number * 60.0
        blocks = new_blocks(rng, 10)
        for _ in range(30):
            trace.append(TracedRequest(time, len(blocks), blocks))
            time += pace * rng.uniform(0.8, 1.2)
    assert compare(sorted(trace, key=lambda request: request.time), "device", 20, 1).gap_closed >= 0.6
