"""The checkpoints of LFM2's recurrent state. test_checkpoints.py has what it shares with other families."""

import pytest

from preheat.cache.snapshot import snapshot_generated
from preheat.cache.snapshot.folder import inspect, load
from preheat.devices import open_device
from tests.support.chat import ask, cached, explain, fresh_key, prompt_tokens, text, user, words
from tests.support.engine import EngineRig, Reference, rig_with_disk
from tests.support.models import HYBRID, tiny
from tests.support.server import Server, wait_until
from tests.support.stores import Valkey

REFERENCE = Reference(HYBRID)
SYSTEM = {"role": "system", "content": words(300, "system")}


def cached_tokens(rig, prompt, reply=1, checkpoints=()):
    """Runs a prefix of the reference, checks its logits, and returns how many of its tokens were cached."""
    sequence = REFERENCE.submit(rig, prompt, reply)
    sequence.checkpoints.positions = set(checkpoints)
    rig.run()
    REFERENCE.check(sequence)
    return sequence.prefilled.usage.cached


def test_a_repeat_runs_no_layer_and_does_not_advance_the_state_twice(device):
    rig = EngineRig(HYBRID, device)
    cached_tokens(rig, 127)
    rows = rig.runner.computed_tokens
    assert (cached_tokens(rig, 127), rig.runner.computed_tokens) == (127, rows)
    assert cached_tokens(rig, 127, reply=9) == 127


def test_a_miss_starts_from_zeroed_buffers(device):
    rig = EngineRig(HYBRID, device)
    rig.answer([7] * 20, tenant="other")
    assert cached_tokens(rig, 1) == 0


def test_a_long_match_with_no_checkpoint_does_not_hide_a_short_one_with_one(device):
    rig = EngineRig(HYBRID, device)
    other = rig.submit([*REFERENCE.tokens[:120], 7, 7])
    other.checkpoints.positions = {5, 32}
    rig.run()
    assert [cached_tokens(rig, 127), cached_tokens(rig, 128), cached_tokens(rig, 37), cached_tokens(rig, 15)] == [
        32,
        127,
        32,
        5,
    ]
    # Two prompts were seen to branch at 120, so there is a checkpoint there now.
    assert rig.answer([*REFERENCE.tokens[:120], 8]).prefilled.usage.cached == 120


def test_a_checkpoint_at_the_prompts_end_needs_its_last_hidden_state(device):
    rig = EngineRig(HYBRID, device)
    cached_tokens(rig, 127, checkpoints=[20, 64])
    assert [cached_tokens(rig, 64), cached_tokens(rig, 64)] == [20, 64]


def test_a_burst_shares_its_prefix_through_a_checkpoint(device):
    rig = EngineRig(HYBRID, device)
    rig.submit([*REFERENCE.tokens[:90], 7])
    followers = [REFERENCE.submit(rig, length) for length in (127, 140)]
    rig.run()
    REFERENCE.check(*followers)
    assert [follower.prefilled.usage.cached for follower in followers] == [90, 127]


def test_checkpoints_outlive_a_restart_on_another_device(device, tmp_path):
    with rig_with_disk(HYBRID, open_device("cpu"), tmp_path) as rig:
        cached_tokens(rig, 127, reply=5, checkpoints=[41, 64])
    for prompt, expected in [(127, 127), (140, 131), (64, 41), (100, 64)]:
        with rig_with_disk(HYBRID, device, tmp_path) as rig:
            assert cached_tokens(rig, prompt) == expected


def test_a_snapshot_file_has_the_raw_buffers_and_a_damaged_one_gives_way_to_the_one_before(tmp_path):
    device = open_device("cpu")
    with rig_with_disk(HYBRID, device, tmp_path) as rig:
        cached_tokens(rig, 127, checkpoints=[41])
        buffers = rig.store.read_state(0, 0, 1 << 20)().tobytes()
    states = [path for path in tmp_path.glob("*/*.snapshot") if load(path).layout.dtype != "f16"]
    last = max(states, key=lambda path: load(path).run.token_start)
    entry = snapshot_generated.KvCacheEntry.GetRootAs(last.read_bytes()[inspect(last)[0].size :])
    layers = [entry.Layers(index) for index in range(entry.LayersLength())]
    assert [layer.TypeTag() for layer in layers] == [1, 1]
    assert b"".join(layer.KDataAsNumpy() for layer in layers) == buffers
    last.write_bytes(last.read_bytes()[:-1] + b"!")
    with rig_with_disk(HYBRID, device, tmp_path) as rig:
        assert cached_tokens(rig, 127) == 41


def serve(*flags):
    """Returns a server for the tiny hybrid model."""
    return Server(tiny(HYBRID), "--device", "cpu", *flags)


def history_tokens(server, messages):
    """Returns how many tokens the messages have before the generation prompt, which has 7."""
    return explain(server, fresh_key(), messages=messages)["prompt_tokens"] - 7


def test_over_http_each_warm_case_hits_to_a_message_boundary_and_explain_says_what_is_missing():
    question = words(100, 0)
    with serve() as server:
        first = ask(server, messages=[SYSTEM, *user(f"{question} one")])
        turn = [SYSTEM, *user(f"{question} one"), {"role": "assistant", "content": "Rewritten."}, *user("More")]
        branch = [SYSTEM, *user(f"{question} two")]
        found = explain(server, messages=branch)
        assert (found["reason"], found["cached_tokens"]) == ("no_snapshot", history_tokens(server, [SYSTEM]))
        for messages, expected in [(turn, prompt_tokens(first)), (branch, found["cached_tokens"])]:
            warm = ask(server, messages=messages)
            cold = ask(server, fresh_key(), messages=messages)
            assert (cached(warm), text(warm)) == (expected, text(cold))
        assert server.stats()["lost_tokens"]["no_snapshot"] == found["lost_tokens"]["no_snapshot"]
        assert explain(server, messages=[SYSTEM, *user(f"{question} six")])["reason"] == "diverged"


def test_a_breakpoint_gets_a_checkpoint_and_its_pin_keeps_it():
    def marked(ending):
        return user([{"type": "text", "text": words(100, 0), "cache_control": {}}, {"type": "text", "text": ending}])

    with serve("--device-cache", "256KiB", "--ram-cache", 0, "--disk-cache", 0) as server:
        first = ask(server, messages=marked("one"), prompt_cache_options={"mode": "explicit"})
        for seed in range(30):
            ask(server, messages=user(words(200, seed + 1)))
        written = first["usage"]["prompt_tokens_details"]["cache_write_tokens"]
        assert cached(ask(server, messages=marked("two"))) == written
        assert server.stats()["pins"] == {"active": 1, "broken": 0}


@pytest.mark.parametrize("ending", ["Hello", "Goodbye"])
@pytest.mark.slow
def test_checkpoints_reach_another_replica(valkey_server, ending):
    with Valkey(valkey_server) as store:
        flags = ("--shared-cache", store.url, "--shared-timeout", "5s")
        messages = [SYSTEM, *user(ending)]
        with serve(*flags) as server:
            ask(server, messages=[SYSTEM, *user("Hello")])
            cold = ask(server, fresh_key(), messages=messages)
        with serve(*flags) as server:
            warm = ask(server, messages=messages)
            assert cached(warm) == (prompt_tokens(warm) if ending == "Hello" else history_tokens(server, [SYSTEM]))
            assert text(warm) == text(cold)
            wait_until(lambda: server.stats()["tiers"]["shared"]["hit_tokens"] == cached(warm))
