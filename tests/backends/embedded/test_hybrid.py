"""LFM2's snapshots. test_logits.py has what it shares with the other families."""

import random
import time
from contextlib import contextmanager

import numpy as np
import pytest

from preheat.cache import PrefixCache, SnapshotFolder
from preheat.cache.context import CacheContext
from preheat.cache.snapshot import snapshot_generated
from preheat.cache.snapshot.folder import inspect, load
from preheat.cache.tiers.disk import DiskTier
from preheat.cache.tiers.ram import RamTier
from preheat.devices import open_device
from tests.support.chat import ask, cached, explain, fresh_key, prompt_tokens, text, user, words
from tests.support.engine import IDENTITY, Reference, Rig
from tests.support.models import HYBRID, tiny
from tests.support.server import Server, wait_until
from tests.support.stores import Valkey

REFERENCE = Reference(HYBRID)
STATE_BYTES = 2 * 2 * 64 * 4
SYSTEM = {"role": "system", "content": words(300, "system")}


@contextmanager
def on_disk(device, folder, ram=0, **options):
    context = CacheContext()
    tiers = [RamTier(context, ram)] if ram else []
    tiers.append(DiskTier(context, 1 << 30, SnapshotFolder(folder), 1 << 30, {IDENTITY.tag}))
    cache = PrefixCache(context, tiers)
    yield Rig(HYBRID, device, cache=cache, **options)
    cache.close()


def hit(rig, prompt, reply=1, cuts=()):
    sequence = REFERENCE.submit(rig, prompt, reply)
    sequence.cuts = set(cuts)
    rig.run()
    REFERENCE.check(sequence)
    return sequence.prefilled.usage.cached


def test_a_repeat_runs_no_layer_and_does_not_advance_the_state_twice(device):
    rig = Rig(HYBRID, device)
    hit(rig, 127)
    rows = rig.model.rows
    assert (hit(rig, 127), rig.model.rows) == (127, rows)
    assert hit(rig, 127, reply=9) == 127


def test_a_miss_starts_from_zeroed_buffers(device):
    rig = Rig(HYBRID, device)
    rig.answer([7] * 20, tenant="other")
    assert hit(rig, 1) == 0


def test_a_long_match_with_no_snapshot_does_not_hide_a_short_one_with_one(device):
    rig = Rig(HYBRID, device)
    other = rig.submit([*REFERENCE.tokens[:120], 7, 7])
    other.cuts = {5, 32}
    rig.run()
    assert [hit(rig, 127), hit(rig, 128), hit(rig, 37), hit(rig, 15)] == [32, 127, 32, 5]
    assert rig.answer([*REFERENCE.tokens[:120], 8]).prefilled.usage.cached == 120  # where two were seen to branch


def test_a_snapshot_at_the_prompts_end_needs_its_activation(device):
    rig = Rig(HYBRID, device)
    hit(rig, 127, cuts=[20, 64])
    assert [hit(rig, 64), hit(rig, 64)] == [20, 64]


def test_a_burst_shares_its_prefix_through_a_snapshot(device):
    rig = Rig(HYBRID, device)
    rig.submit([*REFERENCE.tokens[:90], 7])
    followers = [REFERENCE.submit(rig, length) for length in (127, 140)]
    rig.run()
    REFERENCE.check(*followers)
    assert [own.prefilled.usage.cached for own in followers] == [90, 127]


def test_snapshots_outlive_a_restart_on_another_device(device, tmp_path):
    with on_disk(open_device("cpu"), tmp_path) as rig:
        hit(rig, 127, reply=5, cuts=[41, 64])
    for prompt, expected in [(127, 127), (140, 131), (64, 41), (100, 64)]:
        with on_disk(device, tmp_path) as rig:
            assert hit(rig, prompt) == expected


def test_a_snapshot_file_has_the_raw_buffers_and_a_damaged_one_gives_way_to_the_one_before(tmp_path):
    with on_disk(device := open_device("cpu"), tmp_path) as rig:
        hit(rig, 127, cuts=[41])
        buffers = rig.engine._store.read_state(0)
    states = [path for path in tmp_path.glob("*/*.snapshot") if load(path).layout.dtype != "f16"]
    last = max(states, key=lambda path: load(path).run.token_start)
    entry = snapshot_generated.KvCacheEntry.GetRootAs(last.read_bytes()[inspect(last)[0].size :])
    layers = [entry.Layers(at) for at in range(entry.LayersLength())]
    assert ([own.TypeTag() for own in layers], b"".join(own.KDataAsNumpy() for own in layers)) == ([1, 1], buffers)
    last.write_bytes(last.read_bytes()[:-1] + b"!")
    with on_disk(device, tmp_path) as rig:
        assert hit(rig, 127) == 41


def test_random_traffic_on_tiny_budgets_gives_cold_logits_and_keeps_to_them(tmp_path):
    chance, device = random.Random(0), open_device("cpu")
    with on_disk(device, tmp_path, ram=30_000, pages=20, max_rows=32, states_bytes=5 * STATE_BYTES) as rig:
        sequences = []
        for _ in range(150):
            prompt = [token for _ in range(chance.randint(1, 5)) for token in [chance.randrange(3)] * 13]
            sequences.append(
                own := rig.submit(prompt, [chance.randrange(3)] * chance.randint(1, 20), chance.choice("ab"))
            )
            own.cuts = set(range(13, len(prompt), 26))
            for _ in range(chance.randrange(12)):
                rig.engine.step()
                time.sleep(0)
            if chance.random() < 0.03:
                rig.cache.purge("a")
            assert all(own.bytes <= own.capacity_bytes for own in rig.cache.usage().values())
        rig.run()
        assert sum(bool(own.prefilled.usage.cached) for own in sequences) > 50
        rig.cache.purge(None)
        assert ([own.bytes for own in rig.cache.usage().values()], rig.cache.context.index.size) == ([0, 0, 0], 0)
    cold = Rig(HYBRID, device, pages=2000)
    for at, own in enumerate(sequences):
        expected = cold.answer(own.tokens[: own.prompt_length], own.reply.script, tenant=str(at)).reply.logits
        np.testing.assert_allclose(own.reply.logits, expected, atol=0.02)


def serve(*more):
    return Server(tiny(HYBRID), "--device", "cpu", *more)


def history(server, messages):
    """The tokens up to the generation prompt."""
    return explain(server, fresh_key(), messages=messages)["prompt_tokens"] - 7


def test_over_http_each_warm_case_hits_to_a_message_boundary_and_explain_says_what_is_missing():
    question = words(100, 0)
    with serve() as server:
        first = ask(server, messages=[SYSTEM, *user(f"{question} one")])
        turn = [SYSTEM, *user(f"{question} one"), {"role": "assistant", "content": "Rewritten."}, *user("More")]
        branch = [SYSTEM, *user(f"{question} two")]
        found = explain(server, messages=branch)
        assert (found["reason"], found["cached_tokens"]) == ("no_snapshot", history(server, [SYSTEM]))
        for messages, least in [(turn, prompt_tokens(first)), (branch, found["cached_tokens"])]:
            warm, cold = ask(server, messages=messages), ask(server, fresh_key(), messages=messages)
            assert (cached(warm), text(warm)) == (least, text(cold))
        assert server.stats()["lost_tokens"]["no_snapshot"] == found["lost_tokens"]["no_snapshot"]
        assert explain(server, messages=[SYSTEM, *user(f"{question} six")])["reason"] == "diverged"


def test_a_breakpoint_gets_a_snapshot_and_its_pin_keeps_it():
    def marked(ending):
        return user([{"type": "text", "text": words(100, 0), "cache_control": {}}, {"type": "text", "text": ending}])

    with serve("--device-cache", "256KiB", "--ram-cache", 0, "--disk-cache", 0) as server:
        first = ask(server, messages=marked("one"), prompt_cache_options={"mode": "explicit"})
        for seed in range(30):
            ask(server, messages=user(words(200, seed + 1)))
        assert (
            cached(ask(server, messages=marked("two"))) == first["usage"]["prompt_tokens_details"]["cache_write_tokens"]
        )
        assert server.stats()["pins"] == {"active": 1, "broken": 0}


@pytest.mark.parametrize("ending", ["Hello", "Goodbye"])
def test_snapshots_reach_another_replica(valkey_server, ending):
    with Valkey(valkey_server) as store:
        flags, messages = ("--shared-cache", store.url, "--shared-timeout", "5s"), [SYSTEM, *user(ending)]
        with serve(*flags) as server:
            ask(server, messages=[SYSTEM, *user("Hello")])
            cold = ask(server, fresh_key(), messages=messages)
        with serve(*flags) as server:
            warm = ask(server, messages=messages)
            assert cached(warm) == (prompt_tokens(warm) if ending == "Hello" else history(server, [SYSTEM]))
            assert text(warm) == text(cold)
            wait_until(lambda: server.stats()["tiers"]["shared"]["hit_tokens"] == cached(warm))
