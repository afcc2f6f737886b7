"""Tests hybrid and sliding-window models, whose slots are stored as shared pages and checkpoints."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from preheat.backends.llamacpp.slots.checkpoints import (
    LAST_CHECKPOINT_LAG,
    MAX_REWIND_GAP,
    CheckpointRules,
    InSlotCheckpoints,
)
from tests.support.chat import ask, cached, explain, fresh_key, prompt_tokens, text, user, words
from tests.support.managed import LOGPROBS, SYSTEM, Conversation, assert_same_logprobs, details, serve, with_fault
from tests.support.server import Server, wait_until
from tests.support.stores import Valkey
from tests.support.tools import WEATHER

pytestmark = pytest.mark.usefixtures("llama_server")
hybrid_and_windowed = pytest.mark.parametrize("architecture", ["qwen35", "gemma2"])

SYSTEM_TOKENS = len(f"^system\n{SYSTEM['content']}$\n")
TOKEN_BYTES = 256
"""A token's KV takes this much in both models, since each has one layer of full attention."""
STATE_BYTES = {"qwen35": 3 * 4 * (2 * 32 * 32 + 3 * 128), "gemma2": (32 + 16) * 256}
"""A checkpoint holds three layers' matrices and convolutions, or one layer's window with a page to spare."""
SMALL_CACHE = ("--ram-cache", 0, "--disk-cache", "1MiB")


def check_turn(server, conversation, min_cached):
    """Takes a turn, which must hit at least `min_cached` tokens, and must give the logprobs of a cold request."""
    answer, _ = conversation.turn(server)
    cold = conversation.cold(server)
    assert cached(answer) >= min_cached
    assert cached(cold) == 0
    assert_same_logprobs(answer, cold)


def history_length(conversation):
    """Returns how many tokens of the conversation's last prompt its next turn must hit."""
    return prompt_tokens(conversation.last) - LAST_CHECKPOINT_LAG


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "flags"),
    [("qwen35", ""), ("gemma2", ""), ("lfm2", ""), ("qwen35", "-fa off --kv-unified"), ("gemma2", "-fa off")],
)
def test_warm_equals_cold_after_a_branch_another_tenant_and_a_restart(gguf, tmp_path, architecture, flags):
    conversations = [Conversation(number, **LOGPROBS) for number in range(3)]
    with serve(gguf[architecture], tmp_path, flags) as server:
        model = details(server)
        assert (model["cache_mode"], model["in_slot_checkpoints"]) == ("pages and checkpoints", True)
        check_turn(server, conversations[0], 0)
        for conversation in conversations[1:]:
            check_turn(server, conversation, SYSTEM_TOKENS)
        for conversation in conversations * 2:  # each cold answer was another tenant's, in one of the two slots
            check_turn(server, conversation, history_length(conversation))
        del conversations[0].messages[3:]
        conversations[0].label = "another question"
        check_turn(server, conversations[0], SYSTEM_TOKENS + 80)
        assert details(server)["restarts"] == 0
    with serve(gguf[architecture], tmp_path, f"{flags} -np 3 -c 6144") as server:
        check_turn(server, Conversation("new", **LOGPROBS), SYSTEM_TOKENS)
        conversations[1].messages[-1]["content"] = "The reply, without its reasoning."
        for conversation in conversations:
            check_turn(server, conversation, history_length(conversation))
        assert server.stats()["tiers"]["disk"]["hit_tokens"] > SYSTEM_TOKENS


@hybrid_and_windowed
def test_another_tenants_checkpoints_never_serve_a_slots_next_tenant(gguf, tmp_path, architecture):
    """A branch in a restored prompt goes back to a checkpoint. One that the last tenant left would be wrong."""
    opening = words(500, "own")
    original = [SYSTEM, *user(opening + words(400, 1))]
    branch = [SYSTEM, *user(opening + words(400, 2))]
    with serve(gguf[architecture], tmp_path, "-np 1") as server:
        ask(server, "first", messages=original)
        assert cached(ask(server, "second", messages=user(words(1000, "second")))) == 0
        assert cached(ask(server, "first", messages=original)) > 1400
        warm, cold = (ask(server, key, messages=branch, **LOGPROBS) for key in ("first", "third"))
        assert cached(cold) == 0
        assert_same_logprobs(warm, cold)


def test_checkpoints_that_cannot_be_cleared_are_turned_off(gguf, tmp_path):
    with serve(gguf["qwen35"], tmp_path, **with_fault("no-clearing")) as server:
        assert details(server)["in_slot_checkpoints"] is False
        assert "They are turned off" in server.log
        conversations = [Conversation(number, **LOGPROBS) for number in range(2)]
        check_turn(server, conversations[0], 0)
        check_turn(server, conversations[1], SYSTEM_TOKENS)


@hybrid_and_windowed
def test_cached_checkpoints_hit_when_in_slot_checkpoints_are_off(gguf, tmp_path, architecture):
    conversations = [Conversation(number, **LOGPROBS) for number in range(2)]
    with serve(gguf[architecture], tmp_path, "--ctx-checkpoints 0") as server:
        assert details(server)["in_slot_checkpoints"] is False
        check_turn(server, conversations[0], 0)
        check_turn(server, conversations[1], SYSTEM_TOKENS)
        for conversation in conversations:
            check_turn(server, conversation, history_length(conversation))


@hybrid_and_windowed
def test_pages_are_stored_once_beside_a_few_checkpoints(gguf, tmp_path, architecture):
    system = {"role": "system", "content": words(3000, 0)}
    with serve(gguf[architecture], tmp_path) as server:
        lengths = [prompt_tokens(ask(server, messages=[system, *user(words(200, seed))])) for seed in range(8)]
    distinct_tokens = 3000 + sum(length - 3000 for length in lengths)
    page_bytes = distinct_tokens * TOKEN_BYTES
    checkpoint_bytes = STATE_BYTES[architecture]
    stored = sum(file.stat().st_size for file in tmp_path.rglob("*.snapshot"))
    # There is a checkpoint for the system prompt, and at most two for each turn: before its reply, and after.
    assert page_bytes + 8 * checkpoint_bytes < stored < 1.25 * (page_bytes + 17 * checkpoint_bytes)
    assert stored < 0.4 * sum(lengths) * TOKEN_BYTES


@hybrid_and_windowed
@pytest.mark.slow
def test_the_system_prompt_and_tools_still_hit_after_a_long_conversation(gguf, tmp_path, architecture):
    """llama-server keeps only so many checkpoints in a slot, and drops the oldest."""
    fields = {"tools": [WEATHER], "max_tokens": 1}
    with serve(gguf[architecture], tmp_path, "-np 1 --ctx-checkpoints 16") as server:
        conversation = Conversation(0, **fields)
        first, _ = conversation.turn(server)
        for _ in range(24):
            conversation.turn(server)
        newcomer, _ = Conversation(1, **fields).turn(server)
        assert cached(newcomer) > prompt_tokens(first) - 100 - LAST_CHECKPOINT_LAG


def test_conversations_that_take_turns_in_one_slot_keep_the_system_prompts_checkpoint():
    checkpoints = InSlotCheckpoints(CheckpointRules())
    checkpoints.record_prefill(0, 20_008)
    for turn in range(100):
        checkpoints.record_rewind(checkpoints.deepest(20_008))
        checkpoints.record_prefill(20_004, 20_235 + turn)
        assert checkpoints.can_rewind_to(20_008)


def test_a_repeat_does_not_abort_a_hybrid_model(gguf, tmp_path):
    """Some builds abort if a prompt ends just where the slot, or one of its checkpoints, does."""
    tokens = [ord(letter) - 33 for letter in words(300, 0).replace(" ", "x")]
    with serve(gguf["qwen35"], tmp_path, "-np 1") as server:
        for length in (300, 300, 300 - LAST_CHECKPOINT_LAG, 300 - LAST_CHECKPOINT_LAG, 300, 1, 1):
            body = {"prompt": tokens[:length], "max_tokens": 1, "temperature": 0}
            assert server.http.post("/v1/completions", json=body).status_code == 200
        assert details(server)["restarts"] == 0


def test_quick_turns_are_not_saved_and_an_idle_slot_is(gguf, tmp_path):
    conversation = Conversation(0)
    with serve(gguf["qwen35"], tmp_path) as server:
        for _ in range(12):
            conversation.turn(server)
        assert details(server)["saves"] < 12  # there are none, unless the machine stalls for a second between turns
        wait_until(lambda: list(tmp_path.rglob("*.snapshot")))
        answer, computed_before = conversation.turn(server)
        assert cached(answer) == computed_before


@hybrid_and_windowed
@pytest.mark.slow
def test_a_burst_on_one_system_prompt_computes_it_once(gguf, tmp_path, architecture):
    system = {"role": "system", "content": words(3000, 1)}
    with serve(gguf[architecture], tmp_path) as server, ThreadPoolExecutor(6) as threads:
        prompts = [[system, *user(str(number))] for number in range(6)]
        answers = list(threads.map(lambda messages: ask(server, messages=messages, max_tokens=50), prompts))
    assert sorted(cached(answer) > 3000 for answer in answers) == [False] + [True] * 5


@hybrid_and_windowed
@pytest.mark.slow
def test_explain_counts_up_to_a_checkpoint_and_a_purge_removes_only_its_tenants(gguf, tmp_path, architecture):
    question = words(900, 0)
    asked = [SYSTEM, *user(question)]
    edited = [SYSTEM, *user(question[:200] + "!" + question[200:])]
    with serve(gguf[architecture], tmp_path) as server:
        for key in ("kept", "purged"):
            ask(server, key, messages=asked)
    with serve(gguf[architecture], tmp_path) as server:
        found = explain(server, "purged", messages=edited)
        assert found["divergence"]["place"].startswith("messages[1]")
        assert found["lost_tokens"]["no_snapshot"] > 200 - MAX_REWIND_GAP
        assert found["cached_tokens"] == cached(ask(server, "purged", messages=edited)) >= SYSTEM_TOKENS
        [tenant] = (name for name, totals in server.stats()["tenants"].items() if totals["requests"])
        server.http.delete("/cache", params={"tenant": tenant}).raise_for_status()
        assert cached(ask(server, "purged", messages=edited)) == 0
        assert cached(ask(server, "kept", messages=asked)) > SYSTEM_TOKENS + 900


@hybrid_and_windowed
@pytest.mark.slow
def test_a_breakpoint_gets_a_checkpoint_that_is_pinned_through_a_flood(gguf, tmp_path, architecture):
    manual = {"type": "text", "text": words(300, "manual"), "cache_control": {"type": "ephemeral", "ttl": "1h"}}
    with serve(gguf[architecture], tmp_path, "-np 1", *SMALL_CACHE) as server:
        ask(server, messages=user([manual, words(700, 0)]))
        ask(server, messages=user(words(600, "unpinned")))
        for seed in range(12):
            ask(server, messages=user(words(600, seed)))
    with serve(gguf[architecture], tmp_path, "-np 1", *SMALL_CACHE) as server:
        assert server.stats()["pins"]["broken"] == 0
        messages = user([manual, words(100, 1)])
        warm, cold = (ask(server, key, messages=messages, **LOGPROBS) for key in (None, fresh_key()))
        assert 300 <= cached(warm) <= 310
        assert_same_logprobs(warm, cold)
        assert cached(ask(server, messages=user(words(600, "unpinned")))) == 0


def test_a_quota_holds_and_what_it_keeps_out_is_reported(gguf, tmp_path):
    config = tmp_path / "preheat.toml"
    config.write_text('admin_key = "admin"\n[tenants.small]\nkeys = ["small"]\ncache_quota = "256KiB"')
    with serve(gguf["qwen35"], tmp_path / "cache", "", "--config", config) as server:
        answer = ask(server, "small", messages=user(words(3000, 0)))
        wait_until(lambda: "tokens are kept" in server.log)
        stats = server.stats("admin")
        [model] = stats["models"].values()
        assert model["unkept_saves"] > 0
        assert model["unkept_tokens"] > 2000
        assert all(tier["bytes"] <= 256 * 1024 for tier in stats["tiers"].values())
        assert text(ask(server, "small", messages=user(words(3000, 0)))) == text(answer)


@pytest.mark.slow
def test_a_full_tier_drops_a_conversations_old_checkpoints_before_its_pages(gguf, tmp_path):
    conversation = Conversation(0, **LOGPROBS)
    with serve(gguf["qwen35"], tmp_path, "--ctx-checkpoints 0", *SMALL_CACHE) as server:  # so that each turn is saved
        for _ in range(20):
            conversation.turn(server)
    assert history_length(conversation) * TOKEN_BYTES + 20 * STATE_BYTES["qwen35"] > 2**20
    with serve(gguf["qwen35"], tmp_path, "", *SMALL_CACHE) as server:
        assert cached(Conversation(1).turn(server)[0]) >= SYSTEM_TOKENS
        check_turn(server, conversation, history_length(conversation))


def test_a_checkpoint_that_has_lost_a_part_is_passed_over(gguf, tmp_path):
    conversation = Conversation(0, **LOGPROBS)
    with serve(gguf["qwen35"], tmp_path, **with_fault("small-parts")) as server:
        conversation.turn(server)
    parts_by_position = defaultdict(list)
    for file in tmp_path.rglob("*.snapshot"):
        content = file.read_bytes()
        if b"\xff\xff\xff\xff\xfe\xff\xff\xff" in content:  # only the label of a checkpoint's part has these marks
            position = int.from_bytes(content[128:132], "little")
            parts_by_position[position].append(file)
    assert min(map(len, parts_by_position.values())) >= 6
    for position, parts in parts_by_position.items():
        if position > SYSTEM_TOKENS + 16:
            for part in parts[1:]:
                part.unlink()
    with serve(gguf["qwen35"], tmp_path) as server:
        check_turn(server, conversation, SYSTEM_TOKENS)
        assert cached(conversation.last) < SYSTEM_TOKENS + 16


def test_slot_files_go_to_a_disk_when_shared_memory_is_full(gguf, tmp_path):
    conversation = Conversation(0, **LOGPROBS)
    with serve(gguf["qwen35"], tmp_path, "-np 1", **with_fault("full-shared-memory")) as server:
        check_turn(server, conversation, 0)
        check_turn(server, conversation, history_length(conversation))
        assert details(server)["restores"] > 0
        assert details(server)["failed_saves"] == 0
        ask(server, "private", messages=[SYSTEM, *user("Hello")], prompt_cache_retention="in_memory")
        wait_until(lambda: "there is no room for its" in server.log)  # such a prompt may not touch a disk


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["llama", "qwen35", "gemma2"])
def test_replicas_share_pages_and_checkpoints_through_valkey(valkey_server, gguf, architecture):
    first, second = Conversation(0, **LOGPROBS), Conversation(1, **LOGPROBS)
    with Valkey(valkey_server) as store:
        flags = ["--shared-cache", store.url, "--shared-timeout", "5s", "--disk-cache", 0]
        with Server(gguf[architecture], *flags, "--llama-args", "-np 1 -t 1", **with_fault("small-parts")) as server:
            first.turn(server)
        with Server(gguf[architecture], *flags, "--llama-args", "-np 2 -t 1") as server:
            check_turn(server, second, SYSTEM_TOKENS)
            check_turn(server, first, history_length(first))
            assert server.stats()["tiers"]["shared"]["hit_tokens"] >= SYSTEM_TOKENS


def test_a_displaced_prompts_checkpoints_do_not_stand_in_for_a_system_prompt_of_the_same_length(gguf, tmp_path):
    systems = [{"role": "system", "content": words(1500, seed).strip()} for seed in range(5)]
    with serve(gguf["lfm2"], tmp_path) as server:
        for system in systems:
            ask(server, messages=[system, *user("One")], prompt_cache_options={"prewarm": True})
        for system in systems:
            assert cached(ask(server, messages=[system, *user("Another question")])) >= 1500
