"""These tests run several caches, as replicas, on one real Valkey server."""

from contextlib import ExitStack

import pytest

from preheat.cache import Pin, Retention, WriteOptions
from preheat.cache.purge_marks import PurgeMarks
from preheat.cache.snapshot.header import PageRun
from preheat.cache.tiers.shared.tier import SharedTier
from preheat.cache.tiers.shared.valkey_store import CatalogEntry, CommandRefused, ValkeyStore
from preheat.identity import Namespace
from preheat.kv_layout import PAGE_SIZE
from preheat.utils.tokens import pack_tokens
from preheat.utils.units import DAY, GIB, MIB
from tests.support.pages import PAGE_BYTES, Bench, namespace_of, pages
from tests.support.server import wait_until
from tests.support.stores import Valkey, snapshot_keys


class Replica(Bench):
    """This bench has a shared tier. It asks Valkey before each look-up, as a backend does, and waits for its writes."""

    def __init__(self, store, **options):
        self._store_url = store.url
        super().__init__(device=100, **options)

    def open_tiers(self):
        self.shared = SharedTier(self.context, ValkeyStore(self._store_url), PurgeMarks(None), max_queued_bytes=GIB)
        self.shared.wait_for_first_contact(60)
        return [*super().open_tiers(), self.shared]

    def discover(self, tenant, tokens, salt=""):
        self.shared.discover(namespace_of(tenant, salt), pack_tokens(tokens)).result()

    def cached(self, tenant, tokens, salt=""):
        self.discover(tenant, tokens, salt)
        return super().cached(tenant, tokens, salt)

    def serve(self, tenant, tokens, **options):
        self.discover(tenant, tokens)
        hit_tokens = super().serve(tenant, tokens, **options)
        assert self.shared.flush()
        return hit_tokens


@pytest.fixture
def store(valkey_server):
    with Valkey(valkey_server) as store:
        yield store


@pytest.fixture
def new_replica(store):
    """Gives a function that starts one more replica, whose own tiers are empty."""
    with ExitStack() as stack:
        yield lambda **options: stack.enter_context(Replica(store, **options))


def test_repeats_branches_and_later_turns_hit_on_other_replicas_to_the_token(new_replica, store):
    prompt = pages(70, 1)[:-5]
    branch = [*prompt[:600], *pages(40, 2)]
    next_turn = [*prompt, *pages(1, 3)]
    hits = [new_replica().serve("a", tokens) for tokens in (prompt, prompt, branch, next_turn)]
    assert hits == [0, len(prompt), 600, len(prompt)]
    assert [new_replica().serve("a", tokens) for tokens in (branch, next_turn)] == [len(branch), len(next_turn)]
    assert (new_replica().cached("b", prompt), new_replica().cached("a", prompt, "salt")) == (0, 0)
    assert len(snapshot_keys(store)) == 3 + 2 + 1  # The branch and the next turn store only what is new.


def test_a_look_up_is_one_command_and_finds_the_closest_of_many_branches(new_replica, store):
    writer = new_replica()
    reader = new_replica()
    for seed in range(1, 41):
        writer.serve("a", [*pages(2, 0), *pages(3, seed)])
    store.client.config_resetstat()
    assert reader.cached("a", [*pages(2, 0), *pages(3, 17)[:40], *pages(60, 99)]) == 32 + 40
    assert store.client.info("commandstats")["cmdstat_eval"]["calls"] == 1


def test_a_quota_holds_across_replicas_and_evicts_ends_before_starts_and_pins_last(new_replica):
    first = new_replica(quotas={"a": 90})
    second = new_replica(quotas={"a": 90})
    pinned, older, newer = pages(8, 1), pages(64, 2), pages(30, 3)
    first.serve("a", pinned, write_options=WriteOptions(pins=(Pin(len(pinned), 3600),)))
    first.serve("a", older)
    second.clock.now = first.clock.now + 1
    second.serve("a", newer)
    reader = new_replica()
    assert [reader.cached("a", prompt) // PAGE_SIZE for prompt in (pinned, older, newer)] == [8, 32, 30]
    assert 0 < second.cache.usage("a")["shared"].bytes <= 90 * PAGE_BYTES


def test_a_flood_evicts_only_its_own_tenants_snapshots_when_the_server_is_full(new_replica, store):
    store.client.config_set("maxmemory", "16mb")
    quiet_replica = new_replica()
    flooded_replica = new_replica()
    quiet_replica.serve("quiet", pages(8, 0))
    for seed in range(1, 70):
        flooded_replica.serve("flood", pages(32, seed))
        flooded_replica.shared.maintain()
    reader = new_replica()
    assert reader.cached("quiet", pages(8, 0)) == 128
    assert (reader.cached("flood", pages(32, 1)), reader.cached("flood", pages(32, 69))) == (0, 512)
    assert not +flooded_replica.shared.faults.counts


def test_pages_that_must_stay_in_memory_never_reach_the_server(new_replica, store):
    new_replica().serve("a", pages(2, 1), write_options=WriteOptions(Retention(durable=False)))
    assert not snapshot_keys(store)


def test_a_requests_maximum_age_holds_in_the_server_and_on_other_replicas(new_replica, store):
    writer = new_replica(max_age=7 * DAY)
    writer.serve("a", pages(2, 2), write_options=WriteOptions(Retention(max_age=DAY)))
    catalog_and_snapshot_keys = store.client.keys("preheat:1:[cs]*")
    assert all(0 < store.client.ttl(key) <= DAY + 2 for key in catalog_and_snapshot_keys)
    writer.serve("a", pages(2, 3))
    reader = new_replica(max_age=7 * DAY)
    reader.clock.now += DAY + 60
    assert (reader.cached("a", pages(2, 2)), reader.cached("a", pages(2, 3))) == (0, 32)


@pytest.mark.parametrize("fault", ["missing", "damaged"])
def test_a_lost_or_damaged_snapshot_is_a_miss_and_is_written_again(new_replica, store, fault):
    new_replica().serve("a", pages(4, 1))
    [key] = snapshot_keys(store)
    if fault == "missing":
        store.client.delete(key)
    else:
        store.client.setrange(key, 2000, b"rot")
    reader = new_replica()
    assert reader.serve("a", pages(4, 1)) == 0
    assert +reader.shared.faults.counts == {fault: 1}
    assert new_replica().serve("a", pages(4, 1)) == 64


def test_what_the_server_has_lost_is_written_again_after_a_local_hit(new_replica, store):
    replica = new_replica()
    replica.serve("a", pages(4, 1))
    store.client.flushall()
    wait_until(lambda: replica.serve("a", pages(4, 1)) and snapshot_keys(store))


def test_a_write_that_was_under_way_does_not_outlive_another_replicas_purge(new_replica, store):
    purger = new_replica()
    writer = new_replica()
    writer.serve("a", pages(4, 1), offload=False)
    purger.shared.announce_purge("a").result()
    writer.offload()
    assert writer.shared.flush()
    assert snapshot_keys(store) == []
    assert writer.shared.new_purges("a").result().keys() == {"a"}


def test_a_server_that_refuses_writes_still_gives_hits(new_replica, store):
    writer = new_replica()
    writer.serve("a", pages(4, 1))
    store.client.config_set("min-replicas-to-write", 1)
    writer.serve("a", pages(4, 2))
    assert writer.shared.outage is None
    assert writer.shared.faults.counts["refusals"]
    assert new_replica().serve("a", pages(4, 1)) == 64


def test_a_snapshot_over_the_servers_largest_value_is_refused_and_is_no_outage(valkey_server):
    namespace = Namespace(bytes(32), "a", 0)
    entry = CatalogEntry(PageRun(namespace, namespace.key, token_start=0, tokens=bytes(64), max_age=60), size=0)
    with Valkey(valkey_server, "--proto-max-bulk-len", "1mb") as server:
        valkey_store = ValkeyStore(server.url)
        valkey_store.connect()
        with pytest.raises(CommandRefused, match="proto-max-bulk-len"):
            valkey_store.add(entry, bytes(MIB + 1), rank=0, now=0)
        valkey_store.add(entry, bytes(MIB), rank=0, now=0)
        assert len(valkey_store.get(entry)) == MIB
