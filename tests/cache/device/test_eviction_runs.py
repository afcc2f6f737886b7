"""The pool evicts a run of pages at once. These tests check where a run ends."""

from preheat.cache import WriteOptions
from preheat.cache.write_options import Pin
from preheat.kv_layout import PAGE_SIZE
from tests.support.pages import Bench, namespace_of, pages


def cached_pages(bench, tenant, tokens):
    return bench.cached(tenant, tokens) // PAGE_SIZE


def test_no_more_of_a_run_is_evicted_than_is_needed_and_each_page_is_counted():
    bench = Bench(device=40)
    bench.serve("a", pages(40, 1))
    bench.serve("a", pages(15, 2))
    assert cached_pages(bench, "a", pages(40, 1)) == 25
    assert bench.cache.usage()["device"].evictions == 15


def test_a_run_ends_where_another_tenant_becomes_the_furthest_over_its_share():
    bench = Bench(device=60)
    bench.serve("a", pages(34, 1))
    bench.serve("b", pages(26, 1))
    bench.serve("c", pages(16, 1))
    assert [cached_pages(bench, tenant, pages(34, 1)) for tenant in "abc"] == [22, 22, 16]


def test_a_run_ends_where_its_tenant_is_within_its_quota():
    bench = Bench(device=60, quotas={"a": 20})
    bench.serve("a", pages(30, 1))
    assert cached_pages(bench, "a", pages(30, 1)) == 20


def test_a_run_ends_at_a_pinned_page():
    bench = Bench(device=40)
    bench.serve("a", pages(20, 1), write_options=WriteOptions(pins=(Pin(12 * PAGE_SIZE, 600),)))
    bench.serve("a", pages(20, 2))
    bench.serve("a", pages(15, 3))
    assert [cached_pages(bench, "a", pages(20, seed)) for seed in (1, 2)] == [12, 13]


def test_a_run_ends_at_a_page_that_was_used_since():
    bench = Bench(device=40)
    bench.serve("a", pages(20, 1))
    bench.serve("a", pages(20, 2))
    bench.serve("a", pages(12, 1))
    bench.serve("a", pages(15, 3))
    assert [cached_pages(bench, "a", pages(20, seed)) for seed in (1, 2)] == [12, 13]


def test_a_run_ends_at_a_leased_page():
    bench = Bench(device=40)
    bench.serve("a", pages(20, 1))
    bench.serve("a", pages(19, 2))
    bench.context.clock = lambda: bench.clock.now - 60  # The lease leaves no mark that tells its pages from the rest.
    bench.context.mark_used(bench.cache.match(namespace_of("a"), pages(20, 1)).nodes)
    bench.lease(namespace_of("a"), [*pages(12, 1), 0])
    bench.serve("a", pages(15, 3))
    assert [cached_pages(bench, "a", pages(20, seed)) for seed in (1, 2)] == [12, 12]
