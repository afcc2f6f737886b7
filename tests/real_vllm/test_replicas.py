"""Tests two replicas of a dense model on real vLLMs over one Valkey: their APIs, their cache, and then their deaths."""

import json
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import psutil
import pytest

from preheat.cache import SnapshotFolder
from tests.real_vllm.servers import (
    BLOCK,
    Traces,
    engine_core,
    serve,
    stats_of,
    system_tokens,
    tenant_of,
    wait_until_stored,
    whole_blocks,
)
from tests.support import messages as anthropic
from tests.support.chat import (
    ask,
    cached,
    explain,
    fresh_key,
    open_stream,
    payloads,
    post,
    prompt_tokens,
    refusal,
    sdk,
    text,
    user,
    words,
)
from tests.support.commands import run_client
from tests.support.managed import LOGPROBS, assert_same_logprobs, details, is_running, signal_every_process
from tests.support.server import START_SECONDS, bearer, wait_until
from tests.support.stores import Valkey

REPLY = {"max_tokens": 12, "ignore_eos": True, "return_token_ids": True} | LOGPROBS
SMALL_CACHES = f"--num-gpu-blocks-override 260 --kv-offloading-size {300 * 16 / 2**20}"  # A chunk has 16 KiB.
SYSTEM = words(900, "system")


@pytest.fixture(scope="module")
def team(valkey_server, tmp_path_factory):
    folders = [tmp_path_factory.mktemp("cache") for _ in range(2)]
    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        store = stack.enter_context(Valkey(valkey_server))
        shared = ["--shared-cache", store.url, "--shared-timeout", "10s"]

        def start(folder, in_rust):
            return stack.enter_context(serve("qwen3", folder, *shared, in_rust=in_rust))

        first, second = threads.map(start, folders, (False, True))
        yield SimpleNamespace(first=first, second=second, second_folder=folders[1], stack=stack)


@pytest.fixture(params=["first", "second"], ids=["front end in Python", "front end in Rust"])
def server(team, request):
    return getattr(team, request.param)


def chat(question, system=SYSTEM):
    return [{"role": "system", "content": system}, *user(question)]


def assert_same_reply(warm, cold):
    assert warm["choices"][0]["token_ids"] == cold["choices"][0]["token_ids"]
    assert_same_logprobs(warm, cold)


def assert_whole_hit(response, cold, tier):
    assert cached(response.json()) == whole_blocks(prompt_tokens(cold)) > 0
    assert int(response.headers["x-preheat-cached-tokens"]) == cached(response.json())
    assert response.headers["x-preheat-cache-tier"] == tier
    assert_same_reply(response.json(), cold)


def test_vllm_is_private_and_has_the_models_parser(server):
    api_server = psutil.Process(details(server)["pid"])
    assert api_server.net_connections("inet") == []
    listeners = [each for child in api_server.children(recursive=True) for each in child.net_connections("inet")]
    assert {each.laddr.ip for each in listeners if each.type == socket.SOCK_STREAM} <= {"127.0.0.1", "::1"}
    assert Traces(server).folder.stat().st_mode & 0o077 == 0
    assert "tool parser hermes" in server.log
    assert "has been loading qwen3" in server.log
    ask(server, tools=[{"type": "function", "function": {"name": "weather"}}])


def test_the_operator_chooses_the_front_end(team):
    def runs_rust(server):
        return any("vllm-rs" in child.name() for child in psutil.Process(details(server)["pid"]).children())

    assert (runs_rust(team.first), runs_rust(team.second)) == (False, True)


def test_a_second_replica_hits_with_the_same_tokens_and_another_tenant_does_not(team):
    key, messages = fresh_key(), user(words(3000, "replicas"))
    cold = ask(team.first, key, messages=messages, **REPLY)
    assert cached(cold) == 0
    wait_until_stored(team.second, key, messages)
    assert_whole_hit(post(team.second, key, messages=messages, **REPLY), cold, "shared")
    assert stats_of(team.second, key)["tiers"]["shared"]["hit_tokens"] == whole_blocks(prompt_tokens(cold))
    for server in (team.first, team.second):
        assert cached(ask(server, fresh_key(), messages=messages)) == 0
    assert cached(ask(team.first, key, messages=messages, cache_salt="another")) == 0


def test_a_purge_makes_the_tiers_and_vllms_own_caches_miss_on_every_replica(team):
    purged, kept = fresh_key(), fresh_key()
    prompts = [chat("Hello", words(600, seed)) for seed in ("here", "there")]
    servers = (team.first, team.second)
    for server, messages in zip(servers, prompts, strict=True):
        for key in (purged, kept):
            ask(server, key, messages=messages)
            assert cached(ask(server, key, messages=messages)) > 0
            wait_until_stored(server, key, messages)
    team.first.http.delete("/cache", params={"tenant": tenant_of(team.first, purged)}).raise_for_status()
    for server, messages in zip(servers, prompts, strict=True):
        assert cached(ask(server, purged, messages=messages)) == 0
        assert cached(ask(server, kept, messages=messages)) > 0


def test_a_reply_is_stored_for_the_next_turn(team):
    key, prompt = fresh_key(), [ord(letter) for letter in words(2000, "reply")]

    def complete(server, **fields):
        return server.http.post("/v1/completions", json=fields, headers=bearer(key)).raise_for_status().json()

    reply = complete(team.first, prompt=prompt, max_tokens=70, ignore_eos=True, return_token_ids=True)
    longer = [*prompt, *reply["choices"][0]["token_ids"], 1, 2, 3]
    wait_until(lambda: explain(team.second, key, prompt=longer)["cached_tokens"] == whole_blocks(2069))
    assert cached(complete(team.second, prompt=longer, max_tokens=1)) == whole_blocks(2069)


@pytest.mark.parametrize("reply_tokens", [1, 5])
def test_a_short_turn_is_stored_although_that_waits_for_its_first_token(team, reply_tokens):
    key, messages = fresh_key(), user(words(3000, "turn"))
    ask(team.first, key, messages=messages, max_tokens=1)
    messages += [{"role": "assistant", "content": "Yes."}, *user(words(40, "next"))]
    cold = ask(team.first, key, messages=messages, max_tokens=reply_tokens, ignore_eos=True)
    assert 0 < cached(cold) < whole_blocks(prompt_tokens(cold))
    wait_until_stored(team.second, key, messages)
    assert_same_reply(ask(team.second, key, messages=messages, **REPLY), ask(team.first, messages=messages, **REPLY))


def test_a_miss_is_explained_in_real_tokens_before_and_after_it_is_sent(server):
    key = fresh_key()
    ask(server, key, messages=chat("Hello"))
    wait_until_stored(server, key, chat("Hello"))
    edited = chat("Hello", SYSTEM[:500] + "X" + SYSTEM[501:])
    before = explain(server, key, messages=edited)
    response = post(server, key, messages=edited)
    answer = response.json()
    assert (before["prompt_tokens"], before["cached_tokens"]) == (prompt_tokens(answer), cached(answer))
    assert 0 < cached(answer) < 520
    assert (before["reason"], before["divergence"]["character"]) == ("diverged", 500)
    assert response.headers["x-preheat-miss-reason"] == "diverged"
    assert response.headers["x-preheat-miss-place"] == "messages[0].content"
    last_sent = explain(server, key, messages=edited)["last_sent"]
    assert (last_sent["request_id"], last_sent["character"]) == (response.headers["x-request-id"], 500)
    wait_until_stored(server, key, edited)
    assert "x-preheat-miss-reason" not in post(server, key, messages=edited).headers


def test_a_stream_has_its_hit_in_the_headers_and_its_usage_only_if_asked(server):
    key = fresh_key()
    whole = ask(server, key, messages=chat("Hello"), ignore_eos=True)
    with open_stream(server, key, messages=chat("Hello"), ignore_eos=True) as response:
        *chunks, done = payloads(response.iter_lines())
    assert int(response.headers["x-preheat-cached-tokens"]) == whole_blocks(prompt_tokens(whole))
    assert done == "[DONE]"
    assert "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks) == text(whole)
    options = {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 2, "n": 2}
    *_, last = sdk(server, key).chat.completions.create(model="any", messages=chat("Hello"), **options)
    assert last.usage.prompt_tokens_details.cached_tokens == whole_blocks(prompt_tokens(whole))
    totals = stats_of(server, key)
    assert (totals["requests"], totals["prompt_tokens"]) == (3, 3 * prompt_tokens(whole))


def test_responses_are_stored_by_preheat_for_their_tenant_and_continue_with_a_hit(server):
    key = fresh_key()
    responses = sdk(server, key).responses
    fields = {"model": "any", "instructions": SYSTEM, "input": "Hello"}
    first = responses.create(**fields, max_output_tokens=16, temperature=0, top_logprobs=2)
    assert responses.input_tokens.count(**fields).input_tokens == first.usage.input_tokens
    assert len(first.output[0].content[0].logprobs[0].top_logprobs) == 2
    assert responses.retrieve(first.id).output_text == first.output_text
    with responses.stream(**fields, previous_response_id=first.id, max_output_tokens=16) as stream:
        *_, ending = stream
    assert ending.response.usage.input_tokens_details.cached_tokens >= whole_blocks(first.usage.input_tokens)
    assert server.http.get(f"/v1/responses/{first.id}", headers=bearer(fresh_key())).status_code == 404


def test_messages_are_counted_cached_and_pinned_at_their_breakpoint(server):
    key = fresh_key()
    system = [{"type": "text", "text": SYSTEM, "cache_control": {"type": "ephemeral", "ttl": "1h"}}]
    counted = anthropic.sdk(server, key).messages.count_tokens(model="any", system=system, messages=user("Hello"))
    assert tenant_of(server, key) not in server.stats()["tenants"]
    response = anthropic.send(server, key, system=system)
    usage = response.json()["usage"]
    assert usage["input_tokens"] + usage["cache_creation_input_tokens"] == counted.input_tokens
    assert usage["cache_creation"]["ephemeral_1h_input_tokens"] > 800
    assert response.headers["x-preheat-cache-ttl"] == "3600"
    assert "x-preheat-skipped" not in response.headers
    wait_until(lambda: stats_of(server, key)["pins"]["active"])
    warm = anthropic.stream(server, key, system=system)
    assert warm.usage.cache_read_input_tokens == whole_blocks(counted.input_tokens)
    assert warm.content[0].text == response.json()["content"][0]["text"]


@pytest.mark.parametrize("limit", [4000, 32000])
def test_an_agents_limit_on_the_reply_may_be_more_than_the_context_has_room_for(server, limit):
    fields = {"system": SYSTEM, "max_tokens": limit, "temperature": 1, "seed": 0, "stop_sequences": list("aeio")}
    assert anthropic.create(server, **fields).stop_reason in ("stop_sequence", "end_turn")
    assert post(server, max_tokens=limit, temperature=1, seed=0, stop=list("aeio")).status_code == 200


def test_a_prompt_of_whole_blocks_that_hits_writes_nothing_and_its_echo_has_no_reply(server):
    key, fields = fresh_key(), {"prompt": "a" * 4 * BLOCK, "add_special_tokens": False, "max_tokens": 0, "echo": True}
    cold, warm = (server.http.post("/v1/completions", json=fields, headers=bearer(key)).json() for _ in range(2))
    written = [answer["usage"]["prompt_tokens_details"]["cache_write_tokens"] for answer in (cold, warm)]
    assert written == [4 * BLOCK, 0]
    assert warm["choices"][0]["text"] == fields["prompt"]


def test_explicit_mode_stores_up_to_the_last_breakpoint_and_without_one_nothing_hits(server):
    key, explicit = fresh_key(), {"prompt_cache_options": {"mode": "explicit"}}
    for _ in range(2):
        response = post(server, key, messages=chat("Hello"), **explicit)
        assert (cached(response.json()), response.headers["x-preheat-miss-reason"]) == (0, "not_written")
    assert stats_of(server, key)["tiers"]["ram"]["bytes"] == 0
    marked = chat(words(400, "private"), [{"type": "text", "text": SYSTEM, "prompt_cache_breakpoint": {}}])
    ask(server, key, messages=marked, **explicit)
    stored = wait_until(lambda: explain(server, key, messages=marked)["cached_tokens"])
    assert abs(stored - system_tokens(server, SYSTEM)) <= BLOCK


def test_in_memory_retention_holds_even_for_a_body_that_only_vllm_can_read(server):
    key = fresh_key()
    messages = [{"role": "narrator", "content": SYSTEM}]
    ask(server, key, messages=messages, prompt_cache_retention="in_memory")
    wait_until_stored(server, key, messages)
    durable = fresh_key()
    ask(server, durable, messages=messages)
    wait_until(lambda: stats_of(server, durable)["tiers"]["disk"]["bytes"])
    assert stats_of(server, key)["tiers"]["disk"]["bytes"] == 0


def test_preheat_warm_fills_the_cache(server, tmp_path):
    key, file = fresh_key(), tmp_path / "request.json"
    file.write_text(json.dumps({"messages": chat("Hello")}))
    result = run_client("warm", server.url, key, file)
    assert result.exit_code == 0, result.output
    assert cached(ask(server, key, messages=chat("Goodbye"))) > 800


def test_a_field_that_could_reach_the_module_is_refused_and_vllms_own_errors_pass(server):
    assert refusal(post(server, kv_transfer_params={"max_offload_tokens": 1}))["param"] == "kv_transfer_params"
    assert "maximum context length" in refusal(post(server, messages=user(words(5000, 0))))["message"]
    assert "tokens are 0 to" in refusal(server.http.post("/cache/explain", json={"prompt": [10**12]}))["message"]
    assert "prompt is too long" in anthropic.send(server, messages=user(words(5000, 0))).text


@pytest.fixture(scope="module")
def aftermath(team):
    """Kills the first replica's engine core in mid-answer, and the second's preheat, whose disk is then damaged."""
    first, second = team.first, team.second
    keys = {name: fresh_key() for name in ("core", "intact", "damaged")}
    messages = user(words(3000, "deaths"))
    cold = ask(first, keys["core"], messages=messages, **REPLY)
    wait_until_stored(first, keys["core"], messages)

    def store_on_disk(key):
        before = set(SnapshotFolder(team.second_folder).scan().snapshots)
        ask(second, key, messages=messages, **REPLY)
        wait_until_stored(second, key, messages)
        in_ram = stats_of(second, key)["tiers"]["ram"]["bytes"]
        wait_until(lambda: stats_of(second, key)["tiers"]["disk"]["bytes"] >= in_ram)
        wait_until(lambda: not second.stats()["tiers"]["disk"]["queued_bytes"])
        return set(SnapshotFolder(team.second_folder).scan().snapshots) - before

    store_on_disk(keys["intact"])
    to_damage = store_on_disk(keys["damaged"])
    traces = Traces(second)
    second.process.kill()
    for path in to_damage:
        with open(path, "r+b") as file:
            file.seek(file.seek(0, 2) // 2)
            file.write(bytes(256))

    old_vllm = psutil.Process(details(first)["pid"])
    old_processes = [old_vllm, *old_vllm.children(recursive=True)]
    with open_stream(first, max_tokens=4000, ignore_eos=True) as response:
        lines = response.iter_lines()
        next(lines)
        engine_core(first).kill()
        last_event = payloads(lines)[-1]
    restarted = team.stack.enter_context(serve("qwen3", team.second_folder, vllm_args=SMALL_CACHES))
    wait_until(lambda: details(first)["restarts"] and first.http.get("/health").status_code == 200, START_SECONDS)
    return SimpleNamespace(
        first=first,
        restarted=restarted,
        keys=keys,
        messages=messages,
        cold=cold,
        traces=traces,
        old_processes=old_processes,
        last_event=last_event,
    )


def test_vllm_is_restarted_after_kill_9_and_hits_with_the_same_tokens(aftermath):
    assert aftermath.last_event["error"]["code"] == "engine_lost"
    assert not any(map(is_running, aftermath.old_processes))
    response = post(aftermath.first, aftermath.keys["core"], messages=aftermath.messages, **REPLY)
    assert_whole_hit(response, aftermath.cold, "ram")


def test_kill_9_of_preheat_leaves_no_process_and_no_shared_memory(aftermath):
    assert aftermath.traces.files
    aftermath.traces.wait_until_gone()


def test_a_restarted_preheat_hits_from_its_disk_with_the_same_tokens(aftermath):
    response = post(aftermath.restarted, aftermath.keys["intact"], messages=aftermath.messages, **REPLY)
    assert_whole_hit(response, aftermath.cold, "disk")


def test_a_damaged_chunk_is_computed_again(aftermath):
    answer = ask(aftermath.restarted, aftermath.keys["damaged"], messages=aftermath.messages, **REPLY)
    assert cached(answer) < whole_blocks(prompt_tokens(answer))
    assert_same_reply(answer, aftermath.cold)
    assert aftermath.restarted.stats()["tiers"]["disk"]["faults"]["damaged"] > 0


def test_a_load_into_a_full_region_keeps_the_chunks_that_it_follows_on_from(aftermath):
    """The second prompt leaves some 20 blocks of the first on the GPU, and 60 as the oldest in the region."""
    server, key = aftermath.restarted, fresh_key()
    first, second = user(words(3800, "first")), user(words(3800, "second"))
    cold = ask(server, key, messages=first, **REPLY)
    wait_until_stored(server, key, first)
    ask(server, key, messages=second, **REPLY)
    wait_until_stored(server, key, second)
    warm = ask(server, key, messages=first, **REPLY)
    assert cached(warm) == whole_blocks(prompt_tokens(cold))
    assert_same_reply(warm, cold)


def test_sigterm_to_every_process_ends_a_stream_properly_with_no_restart(aftermath):
    """An older Python's `multiprocessing` unblocks the signal in vLLM, which then fails its requests."""
    server = aftermath.first
    traces = Traces(server)
    log_before = server.log
    with open_stream(server, max_tokens=1000, ignore_eos=True) as response:
        lines = response.iter_lines()
        next(lines)
        engine_core(server).terminate()
        time.sleep(0.1)  # a core that is the first to act ends its replies as if they were whole
        signal_every_process(server, signal.SIGTERM)
        *_, before_last, last = payloads(lines)
    if last == "[DONE]":
        assert before_last["choices"][0]["finish_reason"] == "length"
    else:
        assert last["error"]["code"] == "engine_lost"
    assert server.process.wait(60) == 0
    assert "Starting vLLM" not in server.log.removeprefix(log_before)
    traces.wait_until_gone()


def test_sigterm_leaves_no_process_and_no_shared_memory(aftermath):
    traces = Traces(aftermath.restarted)
    assert aftermath.restarted.stop() == 0
    traces.wait_until_gone()
