"""These tests cover offloading to RAM and the disk, loading from them, and their budgets, purges and expiry."""

import os
import random
import threading

import pytest

from preheat.cache.tiers import disk
from preheat.kv_layout import PAGE_SIZE
from preheat.utils.tokens import common_prefix
from tests.support.page_cache import drop_from_page_cache, has_page_cache
from tests.support.pages import LAYOUT, PAGE_BYTES, Bench, namespace_of, pages
from tests.support.server import wait_until

for_each_tier = pytest.mark.parametrize("tier", ["ram", "disk"])


@pytest.fixture
def start_bench(tmp_path):
    """Gives a function that starts a cache on the test's folder. Calling it again closes that cache: a restart."""
    benches = []

    def start(device=64, **options):
        if benches:
            benches[-1].cache.close()
        benches.append(Bench(device, folder=tmp_path, **options))
        return benches[-1]

    yield start
    benches[-1].cache.close()


def snapshot_files(folder):
    return list(folder.rglob("*.snapshot"))


def bytes_on_disk(folder):
    return sum(path.stat().st_size for path in snapshot_files(folder))


@for_each_tier
def test_a_prompt_that_was_evicted_from_the_device_is_loaded_to_the_token(start_bench, tier):
    bench = start_bench(device=80, **{tier: 500})
    prompt = pages(70, 1)[:-3]
    bench.serve("a", prompt)
    for branch, shared_tokens in [(prompt, len(prompt)), ([*prompt[:600], 7], 600), ([*prompt[:5], 7], 5)]:
        bench.serve("a", pages(80, 2))
        bench.loaded.clear()
        assert bench.serve("a", branch) == shared_tokens
        assert bench.loaded == {tier: shared_tokens}


def test_each_page_is_loaded_from_the_fastest_tier_that_has_it(start_bench):
    bench = start_bench(device=40, ram=50, disk=500)
    bench.serve("a", pages(30, 1))
    bench.serve("a", pages(40, 2))
    bench.loaded.clear()
    assert bench.serve("a", pages(30, 1)) == 30 * PAGE_SIZE
    assert bench.loaded == {"ram": 10 * PAGE_SIZE, "disk": 20 * PAGE_SIZE}


@for_each_tier
def test_pages_that_a_running_request_displaces_are_offloaded_first(start_bench, tier):
    bench = start_bench(device=8, **{tier: 100})
    bench.serve("a", pages(8, 1), offload=False)
    bench.serve("a", pages(8, 2), offload=False)
    assert bench.serve("a", pages(8, 1)) == 8 * PAGE_SIZE


def test_after_a_restart_repeats_and_branches_hit_and_salts_and_tenants_stay_apart(start_bench):
    prompt = pages(40, 1)[:-3]
    before = start_bench(disk=500)
    before.serve("a", prompt)
    before.serve("a", [*prompt[:100], 7, 7])
    before.serve("a", pages(2, 2), salt="s")
    after = start_bench(disk=500)
    assert after.cached("b", prompt) == after.cached("a", prompt, "s") == after.cached("a", pages(2, 2)) == 0
    assert after.serve("a", [*prompt[:100], 7, 7, 7]) == 102
    assert after.serve("a", prompt) == len(prompt)
    assert after.serve("a", pages(2, 2), salt="s") == 32


def test_a_growing_conversation_writes_only_what_is_new(start_bench, tmp_path):
    bench = start_bench(ram=500, disk=500)
    conversation = pages(60, 1)
    for length in (500, 505, 510, 700, 900):
        bench.serve("a", conversation[:length])
    kv_bytes = 900 * LAYOUT.token_bytes
    assert bench.ram.table.used_bytes == kv_bytes
    assert bench.disk.table.used_bytes == bytes_on_disk(tmp_path) < 1.1 * kv_bytes
    assert start_bench(disk=500).serve("a", conversation) == 900


def test_a_prefix_that_many_prompts_share_is_stored_once(start_bench, tmp_path):
    bench = start_bench(device=200, ram=999, disk=999)
    system_prompt = pages(94, 1)[:1500]
    for seed in range(2, 22):
        bench.serve("a", system_prompt + pages(7, seed)[:110])
    distinct_kv_bytes = (1500 + 20 * 110) * LAYOUT.token_bytes
    assert distinct_kv_bytes <= bench.ram.table.used_bytes <= bytes_on_disk(tmp_path) <= 1.1 * distinct_kv_bytes


@for_each_tier
def test_a_prompt_that_is_larger_than_a_tier_keeps_its_start_there(start_bench, tier):
    bench = start_bench(**{tier: 20})
    bench.serve("a", pages(60, 1))
    table = getattr(bench, tier).table
    assert table.used_bytes <= table.capacity
    assert sorted(node.depth for node in table.locations)[:19] == list(range(19))


@for_each_tier
@pytest.mark.parametrize("flood_pages", [3, 64])
def test_a_flood_does_not_cost_another_tenant_its_hits(start_bench, tier, flood_pages):
    bench = start_bench(**{tier: 100})
    bench.serve("quiet", pages(45, 0))
    for seed in range(1, 60):
        bench.serve("flood", pages(flood_pages, seed))
    assert bench.serve("quiet", pages(45, 0)) == 45 * PAGE_SIZE


@for_each_tier
def test_a_new_tenant_gets_its_share_of_a_full_tier(start_bench, tier):
    bench = start_bench(device=40, **{tier: 100})
    for seed in range(1, 30):
        bench.serve("flood", pages(5, seed))
    bench.serve("late", pages(40, 0))
    bench.serve("flood", pages(40, 99))
    assert bench.serve("late", pages(40, 0)) == 40 * PAGE_SIZE


def test_a_quota_holds_in_every_tier_and_after_a_restart_with_a_lower_one(start_bench, tmp_path):
    bench = start_bench(ram=500, disk=500, quotas={"a": 20})
    for seed in range(9):
        bench.serve("a", pages(6, seed))
        assert all(0 < usage.bytes <= 20 * PAGE_BYTES for usage in bench.cache.usage("a").values())
    start_bench(disk=500, quotas={"a": 8}).offload()
    assert 0 < bytes_on_disk(tmp_path) <= 8 * PAGE_BYTES


@pytest.mark.parametrize("tenant", ["a", None])
def test_a_purge_reaches_every_tier_and_salt(start_bench, tenant):
    bench = start_bench(ram=500, disk=500)
    requests = [("a", pages(3, 1), ""), ("a", pages(3, 1), "salt"), ("b", pages(3, 1), "")]
    for request in requests:
        bench.serve(*request)
    assert all(bench.cache.purge(tenant).values())
    still_cached = [0, 0, 48 if tenant else 0]
    assert [bench.cached(*request) for request in requests] == still_cached
    assert [usage.bytes for usage in bench.cache.usage(tenant).values()] == [0, 0, 0]
    restarted = start_bench(disk=500)
    assert [restarted.cached(*request) for request in requests] == still_cached


def test_a_purge_catches_running_requests_and_writes_in_flight(start_bench, tmp_path, monkeypatch):
    bench = start_bench(ram=500, disk=500)
    namespace = namespace_of("a")
    tokens = pages(6, 1)
    is_writing = threading.Event()
    may_write = threading.Event()
    real_write = bench.disk.folder.write

    def stalled_write(path, parts):
        is_writing.set()
        may_write.wait()
        real_write(path, parts)

    # Of three prompts, one is being written, one is in the disk's queue, and one is still only on the device.
    monkeypatch.setattr(bench.disk.folder, "write", stalled_write)
    for seed in (1, 2, 3):
        bench.serve("a", pages(3, seed), offload=False)
    for _ in range(2):
        bench.pool.offload.advance(wait=True)
    is_writing.wait()
    lease = bench.lease(namespace, tokens)

    purge = threading.Thread(target=bench.cache.purge, args=["a"])
    purge.start()
    while bench.cached("a", tokens):
        purge.join(0.01)
    assert purge.is_alive()  # The purge must not return while a file may yet appear.
    may_write.set()
    purge.join()

    bench.page_store.compute(lease, tokens, lease.cached, len(tokens))
    lease.commit(tokens, len(tokens))
    assert bench.page_store.has_right_kv(lease, namespace, tokens, len(tokens))
    lease.release()
    bench.offload()
    assert (bytes_on_disk(tmp_path), bench.context.index.size, bench.cache.pages().free) == (0, 0, 64)


def test_pages_expire_in_every_tier_unless_they_are_used(start_bench, tmp_path):
    bench = start_bench(ram=500, disk=500, max_age=1000)
    reused, idle = pages(3, 1), pages(3, 2)
    bench.serve("a", reused)
    bench.serve("a", idle)
    bench.clock.now += 600
    bench.serve("a", reused)
    bench.clock.now += 600
    assert (bench.cached("a", reused), bench.cached("a", idle)) == (48, 0)
    bench.cache.expire()
    bench.offload()
    assert bench.context.index.size == 3
    assert len(snapshot_files(tmp_path)) == 1


def test_the_age_of_pages_survives_a_restart(start_bench, tmp_path):
    before = start_bench(disk=500, max_age=1000)
    reused, idle = pages(3, 1), pages(3, 2)
    before.serve("a", reused)
    before.serve("a", idle)
    for path in snapshot_files(tmp_path):
        os.utime(path, (0, before.clock.now - 2000))
    before.clock.now += 100
    before.serve("a", reused)  # A hit on the device renews the file too.
    after = start_bench(disk=500, max_age=1000)
    after.offload()
    assert (after.cached("a", reused), after.cached("a", idle)) == (48, 0)
    assert len(snapshot_files(tmp_path)) == 1


@pytest.mark.parametrize(("tokens_per_second", "hit_tokens"), [(100, 640), (1e6, 0)])
def test_a_prefix_is_loaded_only_where_that_beats_computing_it(start_bench, tokens_per_second, hit_tokens):
    start_bench(disk=500).serve("a", pages(40, 1))
    bench = start_bench(disk=500)
    bench.disk.read_rate.record(1e9, 1000)  # At this rate the prompt takes 0.3 s to read.
    bench.pool.cost_model.compute.record(tokens_per_second, 1)
    assert bench.serve("a", pages(40, 1)) == hit_tokens


def test_a_prefix_that_is_faster_to_compute_is_reported_as_cached_and_a_slow_spell_does_not_last(start_bench):
    start_bench(disk=500).serve("a", pages(40, 1))
    bench = start_bench(disk=500)
    bench.disk.read_rate.record(1e9, 1e7)
    bench.pool.cost_model.compute.record(10, 1)
    lease = bench.lease(namespace_of("a"), pages(40, 1))
    # The miss report calls the difference between these two "recomputed".
    assert (lease.cached, lease.lookup.tokens_by_tier) == (0, {"disk": 640})
    lease.release()

    wait_until(lambda: bench.disk.read_rate.seconds_for(1e9) < 1e6)
    assert bench.serve("a", pages(40, 1)) == 640
    assert bench.disk_faults() == {}


def test_files_are_loaded_from_the_page_cache_and_not_from_a_disk_that_is_slower_than_computing(start_bench, tmp_path):
    if not has_page_cache(tmp_path):
        pytest.skip("the folder is in memory, or its file system does not say what the page cache holds")
    writer = start_bench(disk=500)
    writer.serve("a", pages(40, 1))
    writer.serve("b", pages(40, 1))
    bench = start_bench(disk=500)
    drop_from_page_cache(bench.disk.folder.scan("b").snapshots)
    bench.disk.uncached_read_rate.record(1e9, 1e7)
    bench.pool.cost_model.compute.record(100, 1)
    assert (bench.serve("a", pages(40, 1)), bench.serve("b", pages(40, 1))) == (640, 0)


def test_a_load_that_gains_nothing_is_not_even_begun(start_bench):
    bench = start_bench(ram=500)
    bench.serve("a", pages(64, 1))
    bench.serve("a", pages(64, 2))
    # Each of the prompt's two runs takes 0.08 ms longer to upload than to compute, which is within the noise of 0.13.
    bench.pool.cost_model.upload.record(1e9, 2.3)
    bench.pool.cost_model.compute.record(1e6, 1)
    assert bench.serve("a", pages(64, 1)) == 0


def test_an_eviction_between_look_up_and_load_is_a_miss_and_no_fault(start_bench, monkeypatch):
    start_bench(disk=500).serve("a", pages(4, 1))
    bench = start_bench(disk=500)
    real_load = disk.load

    def evict_then_load(path, buffers):
        with bench.context.lock:
            bench.disk.make_room("a", 500 * PAGE_BYTES)
        bench.disk.flush()
        return real_load(path, buffers)

    monkeypatch.setattr(disk, "load", evict_then_load)
    assert bench.serve("a", pages(4, 1)) == 0
    assert bench.disk_faults() == {}


def random_prompt(rng, earlier_prompts):
    """Returns all or the start of an earlier prompt, with up to 30 new tokens after it."""
    earlier = rng.choice(earlier_prompts)
    tokens = earlier[: rng.choice([150, rng.randint(0, 150)])] + rng.choices(range(3), k=30)
    return tokens[: rng.randint(max(len(tokens) - 30, 1), len(tokens))]


def assert_tiers_are_consistent(bench, folder):
    assert bench.disk.flush()
    assert bytes_on_disk(folder) == bench.disk.table.used_bytes <= bench.disk.table.capacity
    assert all(tier.table.used_bytes <= tier.table.capacity for tier in bench.cache.tiers)
    assert not any(tier.table.over_quota("b") for tier in bench.cache.tiers)
    assert all(node.holders or node.children for node in bench.context.index)
    assert bench.disk_faults() == {}


@pytest.mark.parametrize("seed", range(12))
def test_random_requests_purges_and_restarts_stay_right_and_within_budgets(start_bench, tmp_path, seed):
    rng = random.Random(seed)
    has_room_for_all = seed % 3 == 0
    options = {
        "device": 12,
        "ram": rng.choice([0, 7, 30]),
        "disk": 9999 if has_room_for_all else rng.choice([12, 40]),
        "quotas": {} if has_room_for_all else {"b": 9},
    }
    bench = start_bench(**options)
    sent = {"a": [[]], "b": [[]]}
    for _ in range(250):
        tenant = rng.choice("ab")
        roll = rng.random()
        if roll < 0.02:
            bench.cache.purge(tenant)
            sent[tenant] = [[]]
        elif roll < 0.06:
            bench.offload()
            bench = start_bench(**options)
        else:
            tokens = random_prompt(rng, sent[tenant])
            longest = max(common_prefix(tokens, earlier) for earlier in sent[tenant])
            fewest_hits = min(longest, len(tokens) - 1) if has_room_for_all else 0
            assert fewest_hits <= bench.serve(tenant, tokens, offload=rng.random() < 0.5) <= longest
            sent[tenant].append(tokens)
        assert_tiers_are_consistent(bench, tmp_path)
    bench.cache.purge(None)
    assert (bench.context.index.size, bench.cache.pages().free, bytes_on_disk(tmp_path)) == (0, 12, 0)


def test_offloaded_pages_are_evicted_before_a_long_prompt_that_still_waits_to_be_offloaded(start_bench):
    bench = start_bench(device=64, ram=500)
    popular, long = pages(4, 1), pages(60, 2)
    # The policy learns this order on traffic where reuse foretells reuse. By it alone, the long prompt would go.
    bench.context.policy.hit_density = lambda node, now: node.reuse.reuse_count
    for _ in range(4):
        bench.serve("a", popular)
    bench.serve("a", long, offload=False)
    bench.serve("a", pages(1, 3), offload=False)
    assert len(bench.ram.table.locations) == 4
    assert (bench.cached("a", popular), bench.cached("a", long)) == (len(popular), len(long))
