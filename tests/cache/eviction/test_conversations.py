"""These tests check what the eviction policy makes of single conversations, and what the tiers then do."""

import threading

import pytest

from preheat.cache import Pin, WriteOptions
from preheat.cache.eviction.exchanges import Ending
from preheat.cache.eviction.forecast import Forecast
from preheat.cache.eviction.records import ReuseClass
from preheat.kv_layout import PAGE_SIZE
from tests.support.pages import Bench, namespace_of, pages

NAMESPACE = namespace_of("a")
SYSTEM = pages(6, 1)


def classes_along(bench, tokens):
    """Returns the class and the number of pages of each run of a cached prompt."""
    records = [node.reuse for node in bench.cache.match(NAMESPACE, tokens).nodes]
    return [(record.left_behind_as or record.first_class, records.count(record)) for record in dict.fromkeys(records)]


def run_choices(bench, prompt, replies):
    """Runs a request's choices side by side, as the embedded engine does. Each reply calls a tool."""
    exchanges = [bench.cache.open_exchange(NAMESPACE, prompt) for _ in replies]
    leases = [bench.lease(NAMESPACE, prompt) for _ in replies]
    for exchange, lease, reply in zip(exchanges, leases, replies, strict=True):
        tokens = prompt + reply
        assert lease.grow(len(tokens))
        bench.page_store.compute(lease, tokens, lease.cached, len(tokens))
        lease.commit(tokens, len(tokens))
        lease.release(exchange=exchange)
        bench.cache.note_reply(NAMESPACE, prompt, has_tools=True, calls_tool=True)


def teach(bench, tenant="a"):
    """Shows the policy that a tool call is followed up within a minute, and that an ended turn never is."""
    for number in range(20):
        prompt = pages(2, 1000 + number)
        bench.serve(tenant, prompt, calls_tool=True)
        bench.clock.now += 3 * number
        bench.serve(tenant, prompt + pages(1, 2), calls_tool=False)


def test_a_reply_that_the_next_prompt_drops_is_set_apart_from_its_conversation():
    bench = Bench(100)
    prompt, reasoning = pages(8, 2), pages(3, 3)
    run_choices(bench, prompt, [reasoning])
    bench.serve("a", prompt + pages(2, 4), calls_tool=False)
    assert classes_along(bench, prompt + pages(2, 4)) == [(ReuseClass.AFTER_END_OF_TURN, 10)]
    assert classes_along(bench, prompt + reasoning)[-1] == (ReuseClass.DROPPED, 3)


def test_a_shared_system_prompt_takes_on_no_conversations_ending():
    bench = Bench(100)
    prompts = {True: SYSTEM, False: SYSTEM}
    for turn in range(3):
        for calls_tool in prompts:
            prompts[calls_tool] = prompts[calls_tool] + pages(2, 10 + 2 * turn + calls_tool)
            bench.serve("a", prompts[calls_tool], calls_tool=calls_tool)
    assert classes_along(bench, prompts[True]) == [(ReuseClass.REUSED_OFTEN, 6), (ReuseClass.AFTER_TOOL_CALL, 6)]
    assert classes_along(bench, prompts[False]) == [(ReuseClass.REUSED_OFTEN, 6), (ReuseClass.AFTER_END_OF_TURN, 6)]


@pytest.mark.parametrize("chosen", range(3))
def test_choices_count_as_one_use_and_their_conversation_stays_one_run(chosen):
    bench = Bench(200)
    prompt = pages(8, 2)
    for turn in range(5):
        replies = [pages(2, 10 + 3 * turn + choice) for choice in range(3)]
        run_choices(bench, prompt, replies)
        prompt = prompt + replies[chosen] + pages(1, 3)
    bench.serve("a", prompt, calls_tool=True)
    bench.serve("a", prompt, calls_tool=True)
    assert classes_along(bench, prompt) == [(ReuseClass.AFTER_TOOL_CALL, len(prompt) // PAGE_SIZE)]
    assert bench.cache.match(NAMESPACE, prompt).nodes[0].reuse.reuse_count == 6


def test_a_gap_ends_when_the_next_request_arrives_however_long_its_reply_takes():
    bench = Bench(100)
    bench.serve("a", SYSTEM)
    record = bench.cache.match(NAMESPACE, SYSTEM).nodes[0].reuse
    bench.clock.now += 2
    exchange = bench.cache.open_exchange(NAMESPACE, SYSTEM)
    lease = bench.lease(NAMESPACE, SYSTEM)
    lease.commit(SYSTEM, len(SYSTEM))
    bench.clock.now += 60
    lease.release(exchange=exchange)
    assert record.returns == [(pytest.approx(2, abs=0.1), 6)]


def test_an_ending_reaches_only_its_own_prompt_and_nothing_from_before_a_purge():
    cache = Bench(1).cache
    purged = cache.open_exchange(NAMESPACE, SYSTEM)
    cache.purge("a")
    own = cache.open_exchange(NAMESPACE, SYSTEM)
    other_start = cache.open_exchange(NAMESPACE, [0, *SYSTEM[1:]])
    other_salt = cache.open_exchange(namespace_of("a", "salt"), SYSTEM)
    other_tenant = cache.open_exchange(namespace_of("b"), SYSTEM)
    cache.note_reply(NAMESPACE, SYSTEM, has_tools=True, calls_tool=True)
    assert own.ending is Ending.TOOL_CALL
    assert [exchange.ending for exchange in (purged, other_start, other_salt, other_tenant)] == [None] * 4


def test_the_event_loops_calls_do_not_wait_for_the_lock():
    cache = Bench(1).cache

    def exchange():
        cache.open_exchange(NAMESPACE, SYSTEM)
        cache.note_reply(NAMESPACE, SYSTEM, has_tools=False, calls_tool=False)

    thread = threading.Thread(target=exchange)
    with cache.context.lock:
        thread.start()
        thread.join(30)
        assert not thread.is_alive()


@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_a_full_tier_declines_a_prompt_that_is_worth_less_than_what_it_holds_unless_it_is_pinned(tier, tmp_path):
    with Bench(8, folder=tmp_path, **{tier: 9}) as bench:
        teach(bench)
        waiting, ended, pinned = pages(8, 3), pages(8, 4), pages(8, 5)
        bench.serve("a", waiting, calls_tool=True)
        bench.serve("a", ended, calls_tool=False)
        assert bench.cached("a", waiting) == len(waiting)
        bench.serve("a", pinned, write_options=WriteOptions(pins=(Pin(len(pinned), 600),)), calls_tool=False)
        bench.serve("a", pages(8, 6), calls_tool=True)
        assert bench.cached("a", pinned) == len(pinned)


def test_a_tenant_whose_pages_are_worth_more_gets_no_more_than_its_share():
    bench = Bench(8, ram=16)
    teach(bench, "a")
    teach(bench, "b")
    for seed in range(3, 6):
        bench.serve("a", pages(8, seed), calls_tool=True)
    bench.serve("b", pages(8, 6), calls_tool=False)
    for seed in range(7, 10):
        bench.serve("a", pages(8, seed), calls_tool=True)
    usage = bench.ram.table.bytes_by_tenant
    assert usage["a"] == usage["b"]


def test_among_many_leaves_the_old_ones_go_first_and_the_pinned_ones_stay():
    bench = Bench(600)
    prompts = [pages(1, seed) for seed in range(700)]
    pinned = WriteOptions(pins=(Pin(PAGE_SIZE, 600),))
    for number, prompt in enumerate(prompts):
        bench.serve("a", prompt, write_options=pinned if number < 100 else WriteOptions())
    evicted = [number for number, prompt in enumerate(prompts) if not bench.cached("a", prompt)]
    assert len(evicted) == 100
    assert min(evicted) >= 100
    assert max(evicted) < 250


def test_a_forecast_in_use_is_computed_as_requests_end_so_that_no_eviction_waits_for_it(monkeypatch):
    bench = Bench(device=12)
    computed_at = []
    compute = Forecast._compute

    def note_and_compute(forecast, now):
        computed_at.append("release" if bench.cache.pages().in_use == 0 else "acquire")
        compute(forecast, now)

    monkeypatch.setattr(Forecast, "_compute", note_and_compute)
    for number in range(60):
        bench.serve("a", pages(5, number % 3))
    assert set(computed_at) == {"release"}
