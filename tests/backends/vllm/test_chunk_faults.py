"""Tests that a fault on either side of the socket is a miss. The engine checks every byte of each hit."""

import asyncio
import gc
import threading
import time
from contextlib import contextmanager

import pytest

from preheat.backends.vllm.plugin.layout import ChunkLayout, Group
from preheat.cache import SpanConnector
from preheat.cache.connectors import span_load
from preheat.cache.tiers import disk, read_ahead
from preheat.errors import Unavailable
from preheat.utils.units import KIB
from tests.support.chunk_rig import ChunkRig
from tests.support.pages import pages
from tests.support.simulated_vllm import dense_layout

SLOT_BYTES = 4 * KIB
DENSE = dense_layout(SLOT_BYTES)
HYBRID = ChunkLayout((Group(0, 16, 1, [(0, 512)]), Group(1, 16, None, [(0, SLOT_BYTES)])), SLOT_BYTES, 16)
PROMPT = [*pages(80, 1), 1]
"""It makes three snapshots, which start at 0, 512 and 1024."""


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


@contextmanager
def held_up(monkeypatch, owner, name, when=lambda *arguments: True):
    """Makes calls of a function wait until the block ends. Yields an event that is set once one is waiting."""
    function = getattr(owner, name)
    is_waiting, may_go_on = threading.Event(), threading.Event()

    def wait_and_call(*arguments):
        if when(*arguments):
            is_waiting.set()
            may_go_on.wait()
        return function(*arguments)

    monkeypatch.setattr(owner, name, wait_and_call)
    try:
        yield is_waiting
    finally:
        may_go_on.set()


async def answer_late(rig, is_waiting, ticket):
    """Has the engine answer, and puts its clock forward past every deadline once the server is held up."""
    answer = asyncio.create_task(rig.engine.answer(PROMPT, ticket))
    await asyncio.to_thread(is_waiting.wait)
    rig.engine.skew += 1000
    hit = await answer
    ticket.close()
    return hit


@pytest.mark.parametrize(
    ("harm", "fault"),
    [(flip_a_bit, "damaged"), (lambda path: path.write_bytes(path.read_bytes()[:-9]), "damaged"), (None, "missing")],
    ids=["flipped", "short", "missing"],
)
def test_a_bad_snapshot_keeps_the_pages_before_it_and_is_replaced(harm, fault):
    with ChunkRig(DENSE, ram_cache=0) as rig:
        rig.ask(PROMPT)
        path, _ = rig.snapshots()[1]
        harm(path) if harm else path.unlink()
        assert rig.ask(PROMPT).hits == {"disk": 512}
        rig.snapshots()
        assert rig.ask(PROMPT).hits == {"disk": 1280}
        assert rig.cache.prefixes.faults()["disk"] == {fault: 1}


def test_a_damaged_checkpoint_gives_way_to_the_one_before_it():
    with ChunkRig(HYBRID, ram_cache=0) as rig:
        rig.ask(PROMPT[:200])
        rig.ask(PROMPT)
        path, _ = rig.snapshots()[-1]
        flip_a_bit(path)
        assert rig.ask(PROMPT).hits == {"disk": 192}
        assert rig.ask(PROMPT).hits == {"disk": 1280}


def test_a_read_that_hangs_keeps_the_pages_before_it(monkeypatch):
    monkeypatch.setattr(read_ahead, "_MAX_TIMEOUT_SECONDS", 0.3)
    with ChunkRig(DENSE, ram_cache=0) as rig:
        rig.ask(PROMPT)
        slow_path, _ = rig.snapshots()[2]
        with held_up(monkeypatch, disk, "load", lambda path, buffers: path == str(slow_path)):
            assert rig.ask(PROMPT).hits == {"disk": 1024}
        assert rig.cache.prefixes.faults()["disk"] == {"slow_reads": 1}


def test_a_load_stops_where_its_pace_shows_that_computing_the_rest_is_faster(monkeypatch):
    monkeypatch.setattr(span_load, "_STARTED_READS", 8)
    load = disk.load
    with ChunkRig(DENSE, ram_cache=0) as rig:
        for length in range(128, 1281, 128):
            rig.ask(PROMPT[:length])
        assert len(rig.snapshots()) == 10
        rig.calibrate(tokens_per_second=20_000)
        monkeypatch.setattr(disk, "load", lambda *arguments: time.sleep(0.06) or load(*arguments))
        assert rig.ask(PROMPT).hits == {"disk": 1024}
        assert rig.cache.prefixes.faults()["disk"] == {"slow_reads": 1}


def test_a_server_that_stalls_in_a_look_up_holds_no_request_up(monkeypatch):
    with ChunkRig(DENSE) as rig:
        rig.ask(PROMPT)
        rig.engine.forget()
        with held_up(monkeypatch, SpanConnector, "find") as is_waiting:
            assert rig.run(answer_late(rig, is_waiting, rig.ticket())) == 0
            rig.engine.skew += 1000
            rig.run(rig.engine.settle())
        assert rig.ask(PROMPT).hits == {"ram": 1280}


def test_the_slots_of_a_load_that_was_given_up_stay_out_of_use_until_the_server_lets_go(monkeypatch):
    with ChunkRig(DENSE, ram_cache=0) as rig:
        rig.ask(PROMPT)
        rig.snapshots()
        rig.engine.forget()
        with held_up(monkeypatch, disk, "load") as is_waiting:
            assert rig.run(answer_late(rig, is_waiting, rig.ticket())) == 0
            [(released, slots)] = rig.engine.held_back
            assert (released.is_set(), len(slots)) == (False, 80)
        rig.engine.client.drain()
        assert released.is_set()


def test_a_purge_during_a_store_leaves_nothing(monkeypatch):
    with ChunkRig(DENSE) as rig:
        with held_up(monkeypatch, SpanConnector, "store") as is_waiting:
            rig.run(rig.answer(PROMPT, rig.ticket()))
            assert is_waiting.wait(10)
            rig.run(rig.cache.purger.purge("a"))
        rig.settle()
        assert (rig.stored_bytes("ram"), rig.snapshots(), rig.cache.prefixes.context.index.size) == (0, [], 0)


def test_a_request_that_began_before_a_purge_neither_loads_nor_stores():
    with ChunkRig(DENSE) as rig:
        ticket = rig.ticket()
        rig.run(rig.cache.purger.purge("a"))
        rig.ask(PROMPT[:100])
        assert rig.ask(PROMPT, ticket).hits == {}
        assert rig.stored_bytes("ram") == 6 * SLOT_BYTES


def test_a_bug_in_the_cache_is_a_miss(monkeypatch, caplog):
    with ChunkRig(DENSE) as rig:
        rig.ask(PROMPT)
        for name in ("plan", "store"):
            monkeypatch.setattr(SpanConnector, name, lambda *arguments: 1 / 0)
        assert rig.ask(PROMPT).hits == {}
    assert "ZeroDivisionError" in caplog.text


def test_the_engine_goes_on_alone_when_the_server_has_gone():
    with ChunkRig(DENSE) as rig:
        rig.ask(PROMPT)
        tickets = [rig.ticket(), rig.ticket()]
        rig.engine.forget()
        rig.run(rig.server.close())
        assert [rig.run(rig.engine.answer(PROMPT, ticket)) for ticket in tickets] == [0, 1280]
        rig.run(rig.engine.settle())


def test_a_server_that_stops_keeps_its_slots_pinned_until_it_has_copied_them(monkeypatch):
    async def close_while_storing(rig, is_waiting):
        await rig.answer(PROMPT, rig.ticket())
        await asyncio.to_thread(is_waiting.wait)
        closing = asyncio.create_task(rig.server.close())
        for _ in range(20):
            await rig.engine.step()
        await rig.engine.answer(PROMPT[:5], rig.ticket())  # Its message finds the socket shut.
        return closing

    with ChunkRig(DENSE) as rig:
        with held_up(monkeypatch, SpanConnector, "store") as is_waiting:
            closing = rig.run(close_while_storing(rig, is_waiting))
            assert not closing.done()
            assert rig.engine.pinned_jobs
        rig.run(asyncio.wait([closing]))
        rig.run(rig.engine.settle())
        assert rig.stored_bytes("ram") == 80 * SLOT_BYTES


def test_a_look_at_the_tiers_waits_for_the_stores_of_its_own_namespace_only(monkeypatch):
    async def look_while_storing(rig, is_waiting):
        await rig.answer(PROMPT, rig.ticket())
        while not is_waiting.is_set():
            await rig.engine.step()
        own = asyncio.create_task(rig.server.find(rig.namespace(), PROMPT))
        for _ in range(5):
            assert (await rig.server.find(rig.namespace("b"), PROMPT)).cached == 0
        assert not own.done()
        return own

    with ChunkRig(DENSE) as rig:
        with held_up(monkeypatch, SpanConnector, "store") as is_waiting:
            own = rig.run(look_while_storing(rig, is_waiting))
        rig.run(asyncio.wait([own]))
        assert own.result().cached == 1280


def test_the_server_outlives_an_engine_and_unmaps_its_region():
    def mapped_regions():
        with open("/proc/self/maps") as mappings:
            return mappings.read().count("memfd:region")

    with ChunkRig(DENSE) as rig:
        rig.ask(PROMPT)
        ticket = rig.ticket()
        gc.collect()  # Earlier tests may have left mappings.
        mapped_by_both = mapped_regions()
        rig.engine.client.close()
        assert rig.run(ticket.report()) is None
        assert mapped_regions() == mapped_by_both - 2
        with pytest.raises(Unavailable):
            rig.run(rig.server.find(rig.namespace(), PROMPT))
        rig.start_engine()
        assert rig.ask(PROMPT).hits == {"ram": 1280}


def test_an_engine_with_other_settings_cannot_use_the_last_ones_chunks_or_tickets():
    with ChunkRig(DENSE) as rig:
        rig.ask(PROMPT)
        ticket = rig.ticket()
        rig.engine.client.close()
        rig.run(ticket.report())
        ticket_between_runs = rig.call(rig.ticket)
        rig.start_engine(settings='{"ranks": 2}')
        for old_ticket in (ticket, ticket_between_runs):
            rig.engine.forget()
            assert rig.run(rig.engine.answer(PROMPT, old_ticket)) == 0
        assert rig.ask(PROMPT).hits == {}
