import os
import random
import threading

import pytest

from preheat.cache.tiers import disk
from tests.support.pages import LAYOUT, PAGE_BYTES, Bench, namespace, pages

TIERS = pytest.mark.parametrize("tier", ["ram", "disk"])


@pytest.fixture
def bench(tmp_path):
    """Makes a cache on the test's folder. A second call is a restart."""
    made = []

    def make(device=64, **options):
        if made:
            made[-1].cache.close()
        made.append(Bench(device, folder=tmp_path, **options))
        return made[-1]

    yield make
    made[-1].cache.close()


def stored(folder):
    return sum(path.stat().st_size for path in folder.rglob("*.snapshot"))


@TIERS
def test_a_prompt_that_was_pushed_out_comes_back_to_the_token(bench, tier):
    own, prompt = bench(80, **{tier: 500}), pages(70, 1)[:-3]
    own.serve("a", prompt)
    for branch, cached in [(prompt, len(prompt)), ([*prompt[:600], 7], 600), ([*prompt[:5], 7], 5)]:
        own.serve("a", pages(80, 2))
        own.promoted.clear()
        assert own.serve("a", branch) == cached
        assert own.promoted == {tier: cached}


def test_each_page_comes_from_the_fastest_tier_that_has_it(bench):
    own = bench(40, ram=50, disk=500)
    own.serve("a", pages(30, 1))
    own.serve("a", pages(40, 2))
    own.promoted.clear()
    assert own.serve("a", pages(30, 1)) == 30 * 16
    assert own.promoted == {"ram": 10 * 16, "disk": 20 * 16}


@TIERS
def test_pages_that_a_live_request_displaces_go_down_first(bench, tier):
    own = bench(8, **{tier: 100})
    own.serve("a", pages(8, 1), save=False)
    own.serve("a", pages(8, 2), save=False)
    assert own.serve("a", pages(8, 1)) == 8 * 16


def test_a_restart_keeps_repeats_branches_salts_and_tenants_apart(bench):
    prompt = pages(40, 1)[:-3]
    before = bench(disk=500)
    before.serve("a", prompt)
    before.serve("a", [*prompt[:100], 7, 7])
    before.serve("a", pages(2, 2), salt="s")
    after = bench(disk=500)
    assert after.cached("b", prompt) == after.cached("a", prompt, "s") == after.cached("a", pages(2, 2)) == 0
    assert after.serve("a", [*prompt[:100], 7, 7, 7]) == 102
    assert after.serve("a", prompt) == len(prompt)
    assert after.serve("a", pages(2, 2), salt="s") == 32


def test_a_growing_conversation_writes_only_what_is_new(bench, tmp_path):
    own, conversation = bench(ram=500, disk=500), pages(60, 1)
    for length in (500, 505, 510, 700, 900):
        own.serve("a", conversation[:length])
    assert own.ram.table.used_bytes == 900 * LAYOUT.token_bytes
    assert own.disk.table.used_bytes == stored(tmp_path) < 1.1 * 900 * LAYOUT.token_bytes
    assert bench(disk=500).serve("a", conversation) == 900


def test_a_shared_prefix_is_stored_once(bench, tmp_path):
    own, system = bench(200, ram=999, disk=999), pages(94, 1)[:1500]
    for seed in range(2, 22):
        own.serve("a", system + pages(7, seed)[:110])
    distinct = (1500 + 20 * 110) * LAYOUT.token_bytes
    assert distinct <= own.ram.table.used_bytes <= stored(tmp_path) <= 1.1 * distinct


@TIERS
def test_a_prompt_larger_than_a_tier_keeps_its_start_there(bench, tier):
    own = bench(**{tier: 20})
    own.serve("a", pages(60, 1))
    table = getattr(own, tier).table
    assert table.used_bytes <= table.capacity
    assert sorted(node.depth for node in table.locations)[:19] == list(range(19))


@TIERS
@pytest.mark.parametrize("flood_pages", [3, 64])
def test_a_flood_does_not_cost_another_tenant_its_hits(bench, tier, flood_pages):
    own = bench(**{tier: 100})
    own.serve("quiet", pages(45, 0))
    for seed in range(1, 60):
        own.serve("flood", pages(flood_pages, seed))
    assert own.serve("quiet", pages(45, 0)) == 45 * 16


@TIERS
def test_a_newcomer_gets_its_share_of_a_full_tier(bench, tier):
    own = bench(40, **{tier: 100})
    for seed in range(1, 30):
        own.serve("flood", pages(5, seed))
    own.serve("late", pages(40, 0))
    own.serve("flood", pages(40, 99))
    assert own.serve("late", pages(40, 0)) == 40 * 16


def test_a_quota_holds_in_every_tier_and_after_it_is_lowered(bench, tmp_path):
    own = bench(ram=500, disk=500, quotas={"a": 20})
    for seed in range(9):
        own.serve("a", pages(6, seed))
        assert all(0 < usage.bytes <= 20 * PAGE_BYTES for usage in own.cache.usage("a").values())
    bench(disk=500, quotas={"a": 8}).save()
    assert 0 < stored(tmp_path) <= 8 * PAGE_BYTES


@pytest.mark.parametrize("tenant", ["a", None])
def test_a_purge_reaches_every_tier_and_salt(bench, tenant):
    own = bench(ram=500, disk=500)
    prompts = [("a", pages(3, 1), ""), ("a", pages(3, 1), "salt"), ("b", pages(3, 1), "")]
    for prompt in prompts:
        own.serve(*prompt)
    assert all(own.cache.purge(tenant).values())
    expected = [0, 0, 48 if tenant else 0]
    assert [own.cached(*prompt) for prompt in prompts] == expected
    assert [usage.bytes for usage in own.cache.usage(tenant).values()] == [0, 0, 0]
    after = bench(disk=500)
    assert [after.cached(*prompt) for prompt in prompts] == expected


def test_a_purge_catches_running_requests_and_writes_in_flight(bench, tmp_path, monkeypatch):
    own, space, tokens = bench(ram=500, disk=500), namespace("a"), pages(6, 1)
    writing, go_on, write = threading.Event(), threading.Event(), own.disk.folder.write
    monkeypatch.setattr(own.disk.folder, "write", lambda *what: (writing.set(), go_on.wait(), write(*what)))
    for seed in (1, 2, 3):  # one being written, one queued, and one still only on the device
        own.serve("a", pages(3, seed), save=False)
    own.pool.offload.advance(wait=True), own.pool.offload.advance(wait=True), writing.wait()
    running = own.lease(space, tokens)

    purge = threading.Thread(target=own.cache.purge, args=["a"])
    purge.start()
    while own.cached("a", tokens):
        purge.join(0.01)
    assert purge.is_alive()  # it does not return while a file may yet appear
    go_on.set()
    purge.join()

    own.slots.compute(running, space, tokens, running.cached, len(tokens))
    running.commit(tokens, len(tokens))
    assert own.slots.holds(running, space, tokens, len(tokens))
    running.release()
    own.save()
    assert (stored(tmp_path), own.context.index.size, own.cache.pages().free) == (0, 0, 64)


def test_pages_expire_in_every_tier_unless_they_are_used(bench, tmp_path):
    own = bench(ram=500, disk=500, max_age=1000)
    own.serve("a", pages(3, 1)), own.serve("a", pages(3, 2))
    own.clock.now += 600
    own.serve("a", pages(3, 1))
    own.clock.now += 600
    assert [own.cached("a", pages(3, seed)) for seed in (1, 2)] == [48, 0]
    own.cache.expire()
    own.save()
    assert own.context.index.size == 3
    assert len(list(tmp_path.rglob("*.snapshot"))) == 1


def test_age_survives_a_restart(bench, tmp_path):
    before = bench(disk=500, max_age=1000)
    before.serve("a", pages(3, 1)), before.serve("a", pages(3, 2))
    for path in tmp_path.rglob("*.snapshot"):
        os.utime(path, (0, before.clock.now - 2000))
    before.clock.now += 100
    before.serve("a", pages(3, 1))  # a hit on the device renews the file too
    after = bench(disk=500, max_age=1000)
    after.save()
    assert [after.cached("a", pages(3, seed)) for seed in (1, 2)] == [48, 0]
    assert len(list(tmp_path.rglob("*.snapshot"))) == 1


@pytest.mark.parametrize(("tokens_a_second", "cached"), [(100, 640), (1e6, 0)])
def test_a_prefix_is_loaded_only_where_that_beats_computing_it(bench, tokens_a_second, cached):
    bench(disk=500).serve("a", pages(40, 1))
    own = bench(disk=500)
    own.disk.read_rate.record(1e9, 1000)  # 0.3 s for this prompt
    own.pool.cost_model.compute.record(tokens_a_second, 1)
    assert own.serve("a", pages(40, 1)) == cached


def test_a_load_that_gains_nothing_is_not_even_begun(bench):
    own = bench(ram=500)
    own.serve("a", pages(64, 1)), own.serve("a", pages(64, 2))
    own.pool.cost_model.upload.record(1e9, 30)  # 8 ms for each of its two runs: either alone is within the noise
    own.pool.cost_model.compute.record(1e6, 1)
    assert own.serve("a", pages(64, 1)) == 0


def test_eviction_between_look_up_and_load_is_a_miss_and_no_fault(bench, monkeypatch):
    bench(disk=500).serve("a", pages(4, 1))
    own, load = bench(disk=500), disk.load

    def evict_then_load(path):
        with own.context.lock:
            own.disk.make_room("a", 500 * PAGE_BYTES)
        own.disk.flush()
        return load(path)

    monkeypatch.setattr(disk, "load", evict_then_load)
    assert own.serve("a", pages(4, 1)) == 0
    assert own.faults() == {}


@pytest.mark.parametrize("seed", range(12))
def test_random_traffic_stays_right_and_within_budgets(bench, tmp_path, seed):
    chance = random.Random(seed)
    roomy = seed % 3 == 0
    options = {"ram": chance.choice([0, 7, 30]), "disk": 9999 if roomy else chance.choice([12, 40])}
    options["quotas"] = {} if roomy else {"b": 9}
    own, sent = bench(12, **options), {"a": [[]], "b": [[]]}
    for _ in range(250):
        tenant, roll = chance.choice("ab"), chance.random()
        if roll < 0.02:
            own.cache.purge(tenant)
            sent[tenant] = [[]]
        elif roll < 0.06:
            own.save()
            own = bench(12, **options)
        else:
            base = chance.choice(sent[tenant])
            tokens = base[: chance.choice([150, chance.randint(0, 150)])] + chance.choices(range(3), k=30)
            tokens = tokens[: chance.randint(max(len(tokens) - 30, 1), len(tokens))]
            longest = max(len(os.path.commonprefix([tokens, other])) for other in sent[tenant])  # noqa: RUF071
            cached = own.serve(tenant, tokens, save=chance.random() < 0.5)
            assert min(longest, len(tokens) - 1) * roomy <= cached <= longest
            sent[tenant].append(tokens)
        assert own.disk.flush()
        assert stored(tmp_path) == own.disk.table.used_bytes <= own.disk.table.capacity
        assert all(tier.table.used_bytes <= tier.table.capacity for tier in own.cache.tiers)
        assert not any(tier.table.over_quota("b") for tier in own.cache.tiers)
        assert all(node.holders or node.children for node in own.context.index)
        assert own.faults() == {}
    own.cache.purge(None)
    assert (own.context.index.size, own.cache.pages().free, stored(tmp_path)) == (0, 12, 0)


def test_room_is_made_with_saved_pages_before_a_long_prompt_that_waits_to_be_saved(bench):
    own, popular, long = bench(64, ram=500), pages(4, 1), pages(60, 2)
    own.context.policy.hit_density = lambda node, now: node.reuse_class  # as it learns where reuse foretells reuse
    for _ in range(4):
        own.serve("a", popular)
    own.serve("a", long, save=False)
    own.serve("a", pages(1, 3), save=False)
    assert len(own.ram.table.locations) == 4
    assert (own.cached("a", popular), own.cached("a", long)) == (len(popular), len(long))
