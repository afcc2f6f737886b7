import pytest

from tests.support.pages import Bench, namespace, pages


def test_the_least_recently_used_prompt_goes_first_and_from_its_end():
    bench = Bench(8)
    for seed in (1, 2, 1):
        bench.serve("a", pages(4, seed))
    bench.serve("a", pages(3, 3))
    assert [bench.cached("a", pages(4, seed)) for seed in (1, 2, 3)] == [64, 16, 48]
    assert bench.cache.usage()["device"].evictions == 3


def test_a_flood_costs_only_the_flooder():
    bench = Bench(20)
    bench.serve("quiet", pages(9, 0))
    for seed in range(1, 50):
        bench.serve("flood", pages(3, seed))
    assert bench.cached("quiet", pages(9, 0)) == 9 * 16


def test_a_tenant_over_its_share_is_evicted_first_however_recent():
    bench = Bench(20)
    bench.serve("small", pages(4, 0))
    bench.serve("large", pages(16, 1))
    bench.serve("small", pages(5, 2))
    assert (bench.cached("small", pages(4, 0)), bench.cached("large", pages(16, 1))) == (64, 11 * 16)


def test_a_live_request_wins_room_from_anyone():
    bench = Bench(10)
    bench.serve("quiet", pages(2, 0))
    assert bench.serve("large", pages(10, 1)) == 0


def test_a_quota_bounds_what_stays_cached_and_is_the_tenants_share():
    bench = Bench(20, {"a": 15})
    bench.serve("a", pages(18, 0))
    assert bench.cached("a", pages(18, 0)) == 15 * 16
    for seed in range(1, 20):
        bench.serve("flood", pages(2, seed))
    assert bench.cached("a", pages(18, 0)) == 15 * 16


def test_a_longer_tail_supersedes_a_shorter_and_keeps_its_activation():
    bench = Bench(8)
    bench.serve("a", list(range(20)))
    bench.serve("a", list(range(25)))
    assert bench.cache.pages().cached == 2
    assert bench.serve("a", list(range(20))) == 20


def test_a_lease_that_does_not_fit_evicts_nothing():
    bench = Bench(6)
    bench.serve("a", pages(2, 0))
    held = bench.cache.acquire(bench.pool, namespace("a"), pages(4, 1))
    assert bench.cache.acquire(bench.pool, namespace("a"), pages(3, 2)) is None
    assert bench.cached("a", pages(2, 0)) == 32
    held.release()
    with pytest.raises(RuntimeError, match="twice"):
        held.release()
