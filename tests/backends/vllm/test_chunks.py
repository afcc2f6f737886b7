"""Tests what the module and the chunk server store and load together. The engine checks every byte of each hit."""

import ast
import shutil
import sys
from pathlib import Path

import pytest

from preheat.backends.vllm import plugin
from preheat.backends.vllm.plugin.layout import ChunkLayout, Group
from preheat.cache import Pin, Retention, WriteOptions
from preheat.cache.tiers import read_rate
from preheat.utils.units import KIB
from tests.support.chunk_rig import ChunkRig
from tests.support.models import FIXTURES
from tests.support.pages import pages
from tests.support.simulated_vllm import STALE, dense_layout
from tests.support.stores import Valkey

SLOT_BYTES = 4 * KIB
WHOLE_SLOT = [(0, SLOT_BYTES)]
DENSE = dense_layout(SLOT_BYTES)
LARGE_BLOCKS = dense_layout(SLOT_BYTES, chunk_tokens=48)
HYBRID = ChunkLayout((Group(0, 48, 1, [(0, 200), (2048, 2248)]), Group(1, 48, None, WHOLE_SLOT)), SLOT_BYTES, 16)
"""Its hits may end inside a block. Its recurrent state fills only a part of each of two ranks' areas."""
WINDOWED = ChunkLayout((Group(0, 16, 3, WHOLE_SLOT), Group(1, 32, None, WHOLE_SLOT)), SLOT_BYTES, 32)
ONLY_WINDOWS = ChunkLayout((Group(0, 16, 3, WHOLE_SLOT),), SLOT_BYTES, 16)

PROMPT = [*pages(41, 1), 1, 2, 3]
LAYOUTS = pytest.mark.parametrize(
    ("layout", "hit"),
    [(DENSE, 656), (LARGE_BLOCKS, 624), (HYBRID, 656), (WINDOWED, 640), (ONLY_WINDOWS, 656)],
    ids=["dense", "large blocks", "hybrid", "windowed", "only windows"],
)


@LAYOUTS
def test_a_prompt_hits_from_ram_and_after_a_restart_from_the_disk_which_refills_ram(layout, hit):
    with ChunkRig(layout) as rig:
        assert rig.ask(PROMPT).hits == {}
        assert rig.ask(PROMPT).hits == {"ram": hit}
        rig.open_cache()
        assert rig.run(rig.server.find(rig.namespace(), PROMPT)).tokens_by_tier == {"disk": hit}
        report = rig.ask(PROMPT)
        assert (report.tokens, report.hits, report.lookup.cached) == (PROMPT, {"disk": hit}, hit)
        assert rig.ask(PROMPT).hits == {"ram": hit}


@pytest.mark.slow
@pytest.mark.parametrize("layout", [DENSE, HYBRID], ids=["dense", "hybrid"])
def test_a_prompt_hits_on_another_replica(valkey_server, layout):
    with Valkey(valkey_server) as valkey:
        with ChunkRig(layout, shared_cache=valkey.url) as first:
            first.ask(PROMPT)
        with ChunkRig(layout, shared_cache=valkey.url) as second:
            assert second.ask(PROMPT).hits == {"shared": 656}


def test_a_reply_is_stored_too():
    reply = pages(20, 2)
    with ChunkRig(DENSE) as rig:
        rig.ask(PROMPT, reply=reply)
        assert rig.ask([*PROMPT, *reply, 9]).hits == {"ram": 976}


def test_prompts_that_part_inside_a_block_keep_a_chunk_each():
    branch = [*PROMPT[:80], *pages(5, 2)]
    with ChunkRig(LARGE_BLOCKS) as rig:
        rig.ask(PROMPT)
        report = rig.ask(branch)
        assert (report.hits, report.lookup.known_tokens) == ({"ram": 48}, 80)
        assert report.lookup.other_continuation[:3] == tuple(PROMPT[80:83])
        assert rig.ask(branch).hits == {"ram": 144}
        assert rig.ask(PROMPT).hits == {"ram": 624}


def test_a_hybrid_keeps_a_checkpoint_where_a_prompt_has_branched():
    with ChunkRig(HYBRID) as rig:
        rig.ask(PROMPT)
        report = rig.ask([*PROMPT[:100], *pages(9, 2)])
        assert (report.hits, report.lookup.loss) == ({}, "no_snapshot")
        assert rig.ask([*PROMPT[:100], *pages(9, 3)]).hits == {"ram": 96}


def test_the_server_says_whether_a_prefix_has_left_its_checkpoint():
    with ChunkRig(HYBRID) as rig:
        rig.ask(PROMPT)
        assert rig.run(rig.server.has_checkpoint(rig.namespace(), PROMPT))
        assert not rig.run(rig.server.has_checkpoint(rig.namespace(), PROMPT[:200]))


def test_what_another_request_left_in_a_slot_is_not_stored():
    with ChunkRig(HYBRID) as rig:
        rig.ask(PROMPT)
        assert all(bytes([STALE]) * 16 not in path.read_bytes() for path, _ in rig.snapshots())


def test_a_hit_in_the_engines_own_cache_refills_a_tier_and_is_not_stored_twice():
    with ChunkRig(DENSE) as rig:
        rig.ask(PROMPT)
        snapshots = rig.snapshots()
        rig.ask(PROMPT, keeps_region=True)
        assert rig.snapshots() == snapshots
        rig.cache.prefixes.set_quotas({"a": 0})
        rig.cache.prefixes.set_quotas({})
        report = rig.ask(PROMPT, keeps_region=True)
        assert (report.hits, report.lookup.cached) == ({"ram": 656}, 0)
        assert rig.ask(PROMPT).lookup.cached == 656


def test_a_hit_in_the_engines_own_cache_keeps_a_prompt_from_expiring():
    with ChunkRig(DENSE, cache_max_age=1000) as rig:
        context = rig.cache.prefixes.context
        rig.ask(PROMPT)
        start = context.clock()
        context.clock = lambda: start + 600
        rig.ask(PROMPT, keeps_region=True)
        context.clock = lambda: start + 1200
        assert rig.run(rig.server.find(rig.namespace(), PROMPT)).cached == 656
        context.clock = lambda: start + 1800
        assert rig.ask(PROMPT).lookup.loss == "expired"


def test_tenants_share_nothing_and_a_purge_also_hides_the_engines_own_cache():
    with ChunkRig(DENSE) as rig:
        rig.ask(PROMPT)
        assert rig.ask(PROMPT, rig.ticket("b"), keeps_region=True).hits == {}
        rig.run(rig.cache.purger.purge("a"))
        assert rig.ask(PROMPT, keeps_region=True).hits == {}
        assert rig.ask(PROMPT, rig.ticket("b"), keeps_region=True).hits == {"ram": 656}


def test_a_tenant_keeps_the_start_of_a_prompt_that_is_over_its_quota():
    with ChunkRig(DENSE, disk_cache=0) as rig:
        rig.cache.prefixes.set_quotas({"a": 10 * SLOT_BYTES})
        rig.ask(PROMPT)
        assert rig.ask(PROMPT).hits == {"ram": 160}


@pytest.mark.parametrize("layout", [DENSE, HYBRID], ids=["dense", "hybrid"])
def test_a_pinned_prompt_outlasts_later_ones(layout):
    with ChunkRig(layout, disk_cache=0, ram_cache=50 * SLOT_BYTES) as rig:
        rig.ask(PROMPT, rig.ticket(pins=(Pin(len(PROMPT), 300),)))
        for seed in range(2, 6):
            rig.ask(pages(41, seed))
        assert rig.ask(PROMPT).hits == {"ram": 656}
        pins = rig.cache.prefixes.pins()
        assert (pins.active, pins.broken) == (1, 0)


def test_a_pin_counts_if_it_is_placed_after_the_engine_has_answered():
    with ChunkRig(DENSE) as rig:
        ticket = rig.ticket()
        rig.run(rig.engine.answer(PROMPT, ticket))
        rig.run(rig.engine.settle())
        rig.run(rig.answer(pages(3, 2), rig.ticket()))  # Its store comes after all the first request's messages.
        rig.run(rig.engine.settle())
        ticket.write_options = WriteOptions(pins=(Pin(100, 300),))
        rig.call(ticket.close)
        rig.settle()
        assert rig.cache.prefixes.pins().active == 1


def test_write_options_limit_what_is_stored_and_where():
    with ChunkRig(DENSE) as rig:
        rig.ask(PROMPT, rig.ticket(max_cached_tokens=100, retention=Retention(durable=False)))
        assert (rig.stored_bytes("ram"), rig.stored_bytes("disk")) == (6 * SLOT_BYTES, 0)
        rig.ask(PROMPT, keeps_region=True)
        rig.open_cache()
        assert rig.ask(PROMPT).hits == {"disk": 656}


def test_tokens_from_a_medium_on_are_neither_loaded_nor_stored():
    with ChunkRig(DENSE) as rig:
        rig.ask(PROMPT, named_length=100)
        assert rig.ask(PROMPT).hits == {"ram": 96}
        report = rig.ask(PROMPT, named_length=200)
        assert (report.hits, report.uncached_reason) == ({"ram": 192}, "it has media")


def test_a_region_that_is_smaller_than_the_context_is_reported(caplog):
    with ChunkRig(DENSE, slot_count=64) as rig:
        assert rig.facts.region_tokens == 1024
    assert "at most 1024 tokens are loaded" in caplog.text


@pytest.mark.parametrize(
    ("tokens_per_second", "hits"), [(1000, {"ram": 656}), (1e6, {})], ids=["slow engine", "fast engine"]
)
def test_the_first_request_loads_only_what_calibration_shows_to_be_slower_to_compute(tokens_per_second, hits):
    with ChunkRig(DENSE) as rig:
        rig.ask(PROMPT)
        rig.calibrate(tokens_per_second)
        report = rig.ask(PROMPT)
        assert (report.hits, report.lookup.cached) == (hits, 656)


def test_the_disk_is_timed_at_start_up_so_that_the_first_load_is_not_declined_for_a_guess(monkeypatch):
    monkeypatch.setattr(read_rate, "_GUESSED_BYTES_PER_SECOND", 1000)
    with ChunkRig(DENSE) as rig:
        rig.ask(PROMPT)
        rig.calibrate(tokens_per_second=10)
        rig.open_cache()
        assert rig.ask(PROMPT).hits == {"disk": 656}


@pytest.mark.parametrize(("name", "layout", "hit"), [("dense", LARGE_BLOCKS, 96), ("hybrid", HYBRID, 112)])
def test_the_spans_and_checkpoints_that_a_release_stored_still_load(name, layout, hit):
    """Release 0.2.0 wrote these files for the prompt's first 120 tokens. Never write them again."""
    with ChunkRig(layout) as rig:
        released = FIXTURES / "vllm-spans-0.2.0" / name
        shutil.copytree(released, rig.cache_dir, copy_function=shutil.copyfile, dirs_exist_ok=True)
        rig.open_cache()
        assert rig.ask(PROMPT[:120]).hits == {"disk": hit}


def test_the_module_imports_only_itself_the_standard_library_and_vllm():
    for path in Path(plugin.__file__).parent.glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
            if isinstance(node, ast.ImportFrom) and node.level != 1:
                names = [node.module or ".."]
            assert {name.partition(".")[0] for name in names} <= {*sys.stdlib_module_names, "vllm"}, path.name
