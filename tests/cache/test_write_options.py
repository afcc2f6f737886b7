"""Pins, retention and limits, on a clock that the tests move."""

import pytest

from preheat.cache import Pin, Retention, WriteOptions
from preheat.cache.figures import PinCounts
from preheat.utils.units import DAY
from tests.support.pages import Bench, namespace, pages

PINNED, PLAIN = pages(4, 1)[:-5], pages(4, 2)
HOUR = WriteOptions(pins=(Pin(len(PINNED), 3600),))


def flood(bench, tenant="a", start=10):
    for seed in range(start, start + 30):
        bench.serve(tenant, pages(4, seed))


@pytest.fixture(params=["device", "ram", "disk"])
def bench(request, tmp_path):
    """The tier that is named is the last, and the only one with room for more than a request."""
    budgets = {"pages": 16} if request.param == "device" else {"pages": 4, request.param: 20}
    with Bench(folder=tmp_path, **budgets) as bench:
        yield bench


def test_a_pinned_prefix_survives_a_flood_until_its_time_is_up(bench):
    bench.serve("a", PINNED, write_options=HOUR)
    bench.serve("a", PLAIN)
    bench.clock.now += 3590
    flood(bench)
    assert (bench.cached("a", PINNED), bench.cached("a", PLAIN)) == (len(PINNED), 0)
    assert bench.cache.pins("a") == PinCounts(1, 0)
    bench.clock.now += 11
    flood(bench, start=50)
    assert (bench.cached("a", PINNED), bench.cache.pins("a")) == (0, PinCounts(0, 0))


def test_a_pin_follows_its_last_page_as_that_grows(bench):
    bench.serve("a", PINNED, write_options=HOUR)
    bench.serve("a", [*PINNED, 1, 2])
    flood(bench)
    assert (bench.cached("a", PINNED), bench.cache.pins("a")) == (len(PINNED), PinCounts(1, 0))


def test_pins_hold_only_within_a_tenants_share_and_the_broken_are_counted(bench):
    for seed in range(10):
        bench.serve("a", pages(4, seed), write_options=WriteOptions(pins=(Pin(64, 3600),)))
    bench.serve("b", PLAIN)
    flood(bench, "a")
    kept = sum(bench.cached("a", pages(4, seed)) == 64 for seed in range(10))
    assert (bench.cached("b", PLAIN), bench.cache.pins("a").broken) == (len(PLAIN), 10 - kept)
    assert kept


def test_a_pin_outlives_a_restart_and_not_a_purge(tmp_path):
    with Bench(4, disk=20, folder=tmp_path) as bench:
        bench.serve("a", PINNED, write_options=HOUR)
        bench.serve("a", PLAIN)
    with Bench(4, disk=20, folder=tmp_path) as bench:
        flood(bench)
        assert (bench.cached("a", PINNED), bench.cached("a", PLAIN)) == (len(PINNED), 0)
        bench.cache.purge("a")
        assert bench.cache.pins() == PinCounts(0, 0)
    assert not list(tmp_path.glob("tenant-*/*"))


def test_a_pin_beyond_the_longest_age_is_counted_as_broken():
    bench = Bench(8, max_age=60)
    bench.serve("a", PINNED, write_options=HOUR)
    assert bench.cache.pins("a").broken == 1


def test_what_must_stay_in_memory_never_reaches_the_disk(tmp_path):
    with Bench(6, ram=50, disk=50, folder=tmp_path) as bench:
        bench.serve("a", PLAIN[:32])
        bench.serve("a", PLAIN, write_options=WriteOptions(Retention(durable=False)))
        bench.serve("a", PLAIN[:40])  # it ends inside a page of the other's
        bench.serve("a", pages(6, 9))
        assert bench.cached("a", PLAIN) == len(PLAIN)
    with Bench(6, disk=50, folder=tmp_path) as bench:
        assert 32 <= bench.cached("a", PLAIN) <= 40


def test_a_day_is_the_most_that_a_request_allows_across_a_restart_too(tmp_path):
    with Bench(8, disk=50, folder=tmp_path) as first:
        first.serve("a", PINNED, write_options=WriteOptions(Retention(max_age=DAY)))
        first.serve("a", PLAIN)
    with Bench(8, disk=50, folder=tmp_path) as second:
        for bench in (first, second):
            assert bench.cached("a", PINNED) == len(PINNED)
            bench.clock.now += DAY + 60
            assert (bench.cached("a", PINNED), bench.cached("a", PLAIN)) == (0, len(PLAIN))
        second.cache.expire()
        lookup = second.cache.find(namespace("a"), PINNED)
        assert (lookup.known_tokens, lookup.loss) == (len(PINNED), "expired")
