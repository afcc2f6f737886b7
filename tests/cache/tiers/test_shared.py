"""Two caches on one real Valkey."""

from contextlib import ExitStack

import pytest

from preheat.cache import Pin, Retention, WriteOptions
from preheat.cache.purge_marks import PurgeMarks
from preheat.cache.snapshot.header import PageRun
from preheat.cache.tiers.shared.tier import SharedTier
from preheat.cache.tiers.shared.valkey_store import CatalogEntry, CommandRefused, ValkeyStore
from preheat.identity import Namespace
from preheat.utils.tokens import pack_tokens
from preheat.utils.units import DAY
from tests.support.pages import PAGE_BYTES, Bench, namespace, pages
from tests.support.server import wait_until
from tests.support.stores import Valkey, snapshot_keys


class Replica(Bench):
    def __init__(self, store, **options):
        self._store_url = store.url
        super().__init__(100, **options)

    def open_tiers(self):
        self.shared = SharedTier(self.context, ValkeyStore(self._store_url), PurgeMarks(None), 1 << 30)
        self.shared.wait_for_first_contact(60)
        return [*super().open_tiers(), self.shared]

    def cached(self, tenant, tokens, salt=""):
        self.shared.discover(namespace(tenant, salt), pack_tokens(tokens)).result()
        return super().cached(tenant, tokens, salt)

    def serve(self, tenant, tokens, **options):
        self.cached(tenant, tokens)
        hit = super().serve(tenant, tokens, **options)
        assert self.shared.flush()
        return hit


@pytest.fixture
def store(valkey_server):
    with Valkey(valkey_server) as store:
        yield store


@pytest.fixture
def replica(store):
    """Makes a new one, with nothing of its own."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(Replica(store, **options))


def test_repeats_branches_and_turns_hit_elsewhere_to_the_token(replica, store):
    long = pages(70, 1)[:-5]
    branch, turn = [*long[:600], *pages(40, 2)], [*long, *pages(1, 3)]
    assert [replica().serve("a", tokens) for tokens in (long, long, branch, turn)] == [0, len(long), 600, len(long)]
    assert [replica().serve("a", tokens) for tokens in (branch, turn)] == [len(branch), len(turn)]
    assert (replica().cached("b", long), replica().cached("a", long, "salt")) == (0, 0)
    assert len(snapshot_keys(store)) == 3 + 2 + 1


def test_a_look_up_is_one_command_and_finds_the_closest_of_many(replica, store):
    writer, reader = replica(), replica()
    for seed in range(40):
        writer.serve("a", [*pages(2, 0), *pages(3, seed + 1)])
    store.client.config_resetstat()
    assert reader.cached("a", [*pages(2, 0), *pages(3, 17)[:40], *pages(60, 99)]) == 72
    assert store.client.info("commandstats")["cmdstat_eval"]["calls"] == 1


def test_a_quota_holds_across_replicas_and_takes_ends_before_starts_and_pins_last(replica):
    a, b = (replica(quotas={"t": 90}) for _ in range(2))
    a.serve("t", pages(8, 1), write_options=WriteOptions(pins=(Pin(128, 3600),)))
    a.serve("t", pages(64, 2))
    b.clock.now = a.clock.now + 1
    b.serve("t", pages(30, 3))
    fresh = replica()
    assert [fresh.cached("t", pages(count, seed)) // 16 for count, seed in [(8, 1), (64, 2), (30, 3)]] == [8, 32, 30]
    assert 0 < b.cache.usage("t")["shared"].bytes <= 90 * PAGE_BYTES


def test_a_flood_takes_only_from_its_own_tenant_when_the_server_is_full(replica, store):
    store.client.config_set("maxmemory", "16mb")
    a, b = replica(), replica()
    a.serve("quiet", pages(8, 0))
    for seed in range(1, 70):
        b.serve("loud", pages(32, seed))
        b.shared.maintain()
    fresh = replica()
    assert (fresh.cached("quiet", pages(8, 0)), fresh.cached("loud", pages(32, 1))) == (128, 0)
    assert fresh.cached("loud", pages(32, 69)) == 512
    assert not +b.shared.faults.counts


def test_retention_holds_there(replica, store):
    a = replica(max_age=7 * DAY)
    a.serve("a", pages(2, 1), write_options=WriteOptions(Retention(durable=False)))
    assert not snapshot_keys(store)
    a.serve("a", pages(2, 2), write_options=WriteOptions(Retention(max_age=DAY)))
    assert all(0 < store.client.ttl(key) <= DAY + 2 for key in store.client.keys("preheat:1:[cs]*"))
    a.serve("a", pages(2, 3))
    later = replica(max_age=7 * DAY)
    later.clock.now += DAY + 60
    assert (later.cached("a", pages(2, 2)), later.cached("a", pages(2, 3))) == (0, 32)


@pytest.mark.parametrize("fault", ["missing", "damaged"])
def test_a_lost_or_damaged_snapshot_is_a_miss_and_is_written_again(replica, store, fault):
    replica().serve("a", pages(4, 1))
    [key] = snapshot_keys(store)
    store.client.delete(key) if fault == "missing" else store.client.setrange(key, 2000, b"rot")
    assert (reader := replica()).serve("a", pages(4, 1)) == 0
    assert +reader.shared.faults.counts == {fault: 1}
    assert replica().serve("a", pages(4, 1)) == 64


def test_what_the_server_has_lost_is_written_again_when_it_is_used(replica, store):
    (a := replica()).serve("a", pages(4, 1))
    store.client.flushall()
    wait_until(lambda: a.serve("a", pages(4, 1)) and snapshot_keys(store))


def test_a_write_that_was_under_way_does_not_outlive_anothers_purge(replica, store):
    a, b = replica(), replica()
    b.serve("t", pages(4, 1), save=False)
    a.shared.announce_purge("t").result()
    b.save()
    assert b.shared.flush()
    assert (snapshot_keys(store), b.shared.new_purges("t").result().keys()) == ([], {"t"})


def test_a_server_that_refuses_writes_still_gives_hits(replica, store):
    (a := replica()).serve("a", pages(4, 1))
    store.client.config_set("min-replicas-to-write", 1)
    a.serve("a", pages(4, 2))
    assert (a.shared.outage, bool(a.shared.faults.counts["refusals"])) == (None, True)
    assert replica().serve("a", pages(4, 1)) == 64


def test_a_snapshot_over_the_largest_value_is_refused_and_is_no_outage(valkey_server):
    namespace = Namespace(bytes(32), "t", 0)
    listing = CatalogEntry(PageRun(namespace, namespace.key, 0, bytes(64), 60), 0)
    with Valkey(valkey_server, "--proto-max-bulk-len", "1mb") as small:
        remote = ValkeyStore(small.url)
        remote.connect()
        with pytest.raises(CommandRefused, match="proto-max-bulk-len"):
            remote.add(listing, bytes(2**20 + 1), 0, 0)
        remote.add(listing, bytes(2**20), 0, 0)
        assert len(remote.get(listing)) == 2**20
