"""These tests cover leases, eviction and fairness between tenants, in a cache that has only the device tier."""

import pytest

from preheat.kv_layout import PAGE_SIZE
from tests.support.pages import LAYOUT, PAGE_BYTES, Bench, FakePageStore, namespace_of, pages


def test_the_least_recently_used_prompt_is_evicted_first_and_from_its_end():
    bench = Bench(device=8)
    for seed in (1, 2, 1):
        bench.serve("a", pages(4, seed))
    bench.serve("a", pages(3, 3))
    assert [bench.cached("a", pages(4, seed)) for seed in (1, 2, 3)] == [64, 16, 48]
    assert bench.cache.usage()["device"].evictions == 3


def test_a_flood_of_prompts_evicts_only_its_own_tenants_pages():
    bench = Bench(device=20)
    bench.serve("quiet", pages(9, 0))
    for seed in range(1, 50):
        bench.serve("flood", pages(3, seed))
    assert bench.cached("quiet", pages(9, 0)) == 9 * PAGE_SIZE


def test_a_tenant_over_its_share_is_evicted_first_however_recent_its_pages():
    bench = Bench(device=20)
    bench.serve("small", pages(4, 0))
    bench.serve("large", pages(16, 1))
    bench.serve("small", pages(5, 2))
    assert bench.cached("small", pages(4, 0)) == 4 * PAGE_SIZE
    assert bench.cached("large", pages(16, 1)) == 11 * PAGE_SIZE


def test_a_running_request_may_take_the_room_of_any_tenants_cached_pages():
    bench = Bench(device=10)
    bench.serve("quiet", pages(2, 0))
    assert bench.serve("large", pages(10, 1)) == 0


def test_a_quota_bounds_what_stays_cached_and_is_also_the_tenants_share():
    bench = Bench(device=20, quotas={"a": 15})
    bench.serve("a", pages(18, 0))
    assert bench.cached("a", pages(18, 0)) == 15 * PAGE_SIZE
    for seed in range(1, 20):
        bench.serve("flood", pages(2, seed))
    assert bench.cached("a", pages(18, 0)) == 15 * PAGE_SIZE


def test_a_longer_tail_replaces_a_shorter_one_and_keeps_its_last_hidden_state():
    bench = Bench(device=8)
    bench.serve("a", list(range(20)))
    bench.serve("a", list(range(25)))
    assert bench.cache.pages().cached == 2
    assert bench.serve("a", list(range(20))) == 20


def test_a_lease_that_does_not_fit_evicts_nothing():
    bench = Bench(device=6)
    bench.serve("a", pages(2, 0))
    assert bench.lease(namespace_of("a"), pages(4, 1))
    assert bench.cache.acquire(bench.pool, namespace_of("a"), pages(3, 2)) is None
    assert bench.cached("a", pages(2, 0)) == 32


def test_a_load_that_does_not_fit_holds_nothing_and_succeeds_once_there_is_room():
    bench = Bench(device=6, ram=50)
    bench.serve("a", pages(4, 0))
    running = bench.lease(namespace_of("a"), pages(4, 1))
    assert bench.cache.acquire(bench.pool, namespace_of("a"), pages(4, 0)) is None
    assert bench.cache.pages().in_use == 4
    running.release()
    assert bench.serve("a", pages(4, 0)) == 64


def test_a_lease_cannot_be_released_twice():
    lease = Bench(device=6).lease(namespace_of("a"), pages(4, 1))
    lease.release()
    with pytest.raises(RuntimeError, match="twice"):
        lease.release()


def test_pages_that_only_another_pool_has_end_a_load():
    with Bench(device=8, ram=8) as bench:
        bench.serve("a", list(range(32)))
        bench.serve("a", list(range(64)), offload=False)
        bench.page_store = FakePageStore(8)
        bench.pool = bench.cache.add_pool(bench.page_store, PAGE_BYTES, LAYOUT)
        assert bench.serve("a", list(range(70))) == 32
