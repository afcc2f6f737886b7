"""These tests replay made-up traffic, and compare the eviction policy with LRU and with the offline optimum."""

import random

import pytest

from benchmarks.eviction import LeastRecentlyUsed, TracedRequest, optimal_hit_rate, replay
from preheat.cache.eviction.policy import EvictionPolicy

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
    trace = make_trace(random.Random(0))
    lru_hit_rate = replay(trace, capacity, 1, LeastRecentlyUsed())
    hit_rate = replay(trace, capacity, 1, EvictionPolicy())
    assert 0 < lru_hit_rate * min_gain <= hit_rate <= optimal_hit_rate(trace, capacity, 1)
