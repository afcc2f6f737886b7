import random

import pytest

from benchmarks.eviction import LeastRecentlyUsed, Request, optimum, replay
from preheat.cache.eviction.policy import EvictionPolicy


def conversations(chance):
    """Most stop after one turn. One that has gone on is likely to go on."""
    requests = []
    for number in range(900):
        time, blocks = number * 1.0, []
        while not blocks or chance.random() < (0.15 if len(blocks) == 4 else 0.8):
            blocks = blocks + [chance.getrandbits(30) for _ in range(1 if blocks else 4)]
            requests.append(Request(time, len(blocks), blocks))
            time += chance.expovariate(1 / 60)
    return sorted(requests, key=lambda request: request.time)


def bursts(chance):
    """Each prompt is used thrice in a row, and never again: counting reuses would keep the wrong ones."""
    requests = []
    for number in range(500):
        blocks = [chance.getrandbits(30) for _ in range(4)]
        requests += [Request(number + turn * 3.1, 4, blocks) for turn in range(3)]
    return sorted(requests, key=lambda request: request.time)


@pytest.mark.parametrize(("traffic", "capacity", "gain"), [(conversations, 150, 1.1), (bursts, 60, 1.0)])
def test_the_policy_learns_the_traffic(traffic, capacity, gain):
    trace = traffic(random.Random(0))
    lru, ours = (replay(trace, capacity, 1, policy) for policy in (LeastRecentlyUsed(), EvictionPolicy()))
    assert 0 < lru * gain <= ours <= optimum(trace, capacity, 1)
