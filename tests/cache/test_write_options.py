"""These tests cover pins and retention, on a clock that they move forward."""

import pytest

from preheat.cache import Pin, Retention, WriteOptions
from preheat.cache.figures import PinCounts
from preheat.utils.units import DAY
from tests.support.pages import Bench, namespace_of, pages

HOUR = 3600
PROMPT = pages(4, 1)[:-5]
OTHER_PROMPT = pages(4, 2)
PIN_FOR_AN_HOUR = WriteOptions(pins=(Pin(len(PROMPT), HOUR),))


def flood(bench, first_seed=10):
    """Has tenant "a" send more new prompts than any tier has room for."""
    for seed in range(first_seed, first_seed + 30):
        bench.serve("a", pages(4, seed))


@pytest.fixture(params=["device", "ram", "disk"])
def bench(request, tmp_path):
    """Gives a cache in which the named tier is the lowest, and the only one with room for more than one prompt."""
    budgets = {"device": 16} if request.param == "device" else {"device": 4, request.param: 20}
    with Bench(folder=tmp_path, **budgets) as bench:
        yield bench


def test_a_pinned_prefix_survives_a_flood_until_its_time_is_up(bench):
    bench.serve("a", PROMPT, write_options=PIN_FOR_AN_HOUR)
    bench.serve("a", OTHER_PROMPT)
    bench.clock.now += HOUR - 10
    flood(bench)
    assert (bench.cached("a", PROMPT), bench.cached("a", OTHER_PROMPT)) == (len(PROMPT), 0)
    assert bench.cache.pins("a") == PinCounts(active=1, broken=0)
    bench.clock.now += 11
    flood(bench, first_seed=50)
    assert bench.cached("a", PROMPT) == 0
    assert bench.cache.pins("a") == PinCounts(active=0, broken=0)


def test_a_pin_follows_its_last_page_as_that_page_grows(bench):
    bench.serve("a", PROMPT, write_options=PIN_FOR_AN_HOUR)
    bench.serve("a", [*PROMPT, 1, 2])
    flood(bench)
    assert bench.cached("a", PROMPT) == len(PROMPT)
    assert bench.cache.pins("a") == PinCounts(active=1, broken=0)


def test_pins_hold_only_within_a_tenants_share_and_the_broken_ones_are_counted(bench):
    for seed in range(10):
        bench.serve("a", pages(4, seed), write_options=WriteOptions(pins=(Pin(64, HOUR),)))
    bench.serve("b", OTHER_PROMPT)
    flood(bench)
    kept = sum(bench.cached("a", pages(4, seed)) == 64 for seed in range(10))
    assert kept
    assert bench.cache.pins("a").broken == 10 - kept
    assert bench.cached("b", OTHER_PROMPT) == len(OTHER_PROMPT)


def test_a_pin_outlives_a_restart_but_not_a_purge(tmp_path):
    with Bench(device=4, disk=20, folder=tmp_path) as bench:
        bench.serve("a", PROMPT, write_options=PIN_FOR_AN_HOUR)
        bench.serve("a", OTHER_PROMPT)
    with Bench(device=4, disk=20, folder=tmp_path) as bench:
        flood(bench)
        assert (bench.cached("a", PROMPT), bench.cached("a", OTHER_PROMPT)) == (len(PROMPT), 0)
        bench.cache.purge("a")
        assert bench.cache.pins() == PinCounts(active=0, broken=0)
    assert not list(tmp_path.glob("tenant-*/*"))


def test_a_pin_that_is_longer_than_the_maximum_age_is_counted_as_broken():
    bench = Bench(device=8, max_age=60)
    bench.serve("a", PROMPT, write_options=PIN_FOR_AN_HOUR)
    assert bench.cache.pins("a").broken == 1


def test_pages_that_must_stay_in_memory_never_reach_the_disk(tmp_path):
    secret = OTHER_PROMPT
    with Bench(device=6, ram=50, disk=50, folder=tmp_path) as bench:
        bench.serve("a", secret[:32])
        bench.serve("a", secret, write_options=WriteOptions(Retention(durable=False)))
        bench.serve("a", secret[:40])  # This durable prompt ends inside a page of the one that is not.
        bench.serve("a", pages(6, 9))
        assert bench.cached("a", secret) == len(secret)
    with Bench(device=6, disk=50, folder=tmp_path) as bench:
        assert 32 <= bench.cached("a", secret) <= 40


def test_a_requests_maximum_age_expires_its_pages_with_or_without_a_restart(tmp_path):
    with Bench(device=8, disk=50, folder=tmp_path) as original:
        original.serve("a", PROMPT, write_options=WriteOptions(Retention(max_age=DAY)))
        original.serve("a", OTHER_PROMPT)
    with Bench(device=8, disk=50, folder=tmp_path) as restarted:
        for bench in (original, restarted):
            assert bench.cached("a", PROMPT) == len(PROMPT)
            bench.clock.now += DAY + 60
            assert (bench.cached("a", PROMPT), bench.cached("a", OTHER_PROMPT)) == (0, len(OTHER_PROMPT))
        restarted.cache.expire()
        lookup = restarted.cache.find(namespace_of("a"), PROMPT)
        assert (lookup.known_tokens, lookup.loss) == (len(PROMPT), "expired")
