"""Tests a real preheat in front of a real llama-server: hits, isolation, errors, crashes and shutdown."""

import json
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from preheat.backends.llamacpp.slots.save_policy import MIN_IDLE_SECONDS
from tests.support.chat import (
    ask,
    cached,
    explain,
    fresh_key,
    open_stream,
    payloads,
    post,
    prompt_tokens,
    sdk,
    text,
    user,
    words,
)
from tests.support.gguf_files import convert, write_tiny
from tests.support.llama import PlainLlama
from tests.support.managed import (
    LOGPROBS,
    SYSTEM,
    Conversation,
    assert_same_logprobs,
    details,
    is_running,
    serve,
    with_fault,
)
from tests.support.models import FIXTURES
from tests.support.server import Server, bearer, wait_until

pytestmark = pytest.mark.usefixtures("llama_server")
ENDLESS = {"max_tokens": None}


@pytest.fixture(scope="module")
def server(llama_server, gguf, tmp_path_factory):
    with serve(gguf["llama"], tmp_path_factory.mktemp("cache")) as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["", "-fa off", "-fa on -ctk q8_0 -ctv q8_0 --kv-unified"])
def test_six_conversations_share_two_slots_and_outlive_a_restart(gguf, tmp_path, flags):
    conversations = [Conversation(number) for number in range(6)]
    # Each byte and each special token is one token, and the conversations differ from the first question on.
    shared = 1 + len(f"system\n{SYSTEM['content']}") + 3 + len("user\n")
    with serve(gguf["llama"], tmp_path, flags) as server:
        assert (details(server)["cache_mode"], details(server)["isolation"]) == ("pages", "enforced")
        assert [cached(conversation.turn(server)[0]) for conversation in conversations] == [0] + [shared] * 5
        for conversation in conversations * 2:
            answer, computed_before = conversation.turn(server)
            assert cached(answer) == computed_before
        cold = conversation.cold(server)
        assert (cached(cold), text(cold)) == (0, text(answer))
    with serve(gguf["llama"], tmp_path, flags) as server:
        for conversation in conversations[::-1]:
            answer, computed_before = conversation.turn(server)
            assert cached(answer) == computed_before
        assert server.stats()["tiers"]["disk"]["hit_tokens"] > computed_before
        assert text(conversation.cold(server)) == text(answer)


@pytest.mark.slow
def test_latent_attention_is_cut_into_pages(gguf, tmp_path):
    conversations = [Conversation(number, **LOGPROBS) for number in range(2)]
    for conversation in conversations:
        with serve(gguf["deepseek2"], tmp_path, "-fa off") as server:
            assert details(server)["cache_mode"] == "pages"
            answer, _ = conversation.turn(server)
            assert_same_logprobs(answer, conversation.cold(server))
    assert cached(answer) > len(SYSTEM["content"])


@pytest.mark.slow
def test_a_real_model_gives_transformers_text_cold_and_restored(smollm2, tmp_path):
    model = convert(smollm2, tmp_path / "smollm2.gguf")
    case = json.loads((FIXTURES / "smollm2.json").read_text())[0]
    expected_cached = 0
    for _start in range(2):
        with Server(model, "--cache-dir", tmp_path / "cache", "--llama-args", "-np 1 -c 1024") as server:
            for _request in range(2):
                answer = sdk(server, "key").chat.completions.create(
                    model="any", messages=case["messages"], temperature=0
                )
                assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == (case["greedy"], "stop")
                assert answer.usage.prompt_tokens == len(case["tokens"])
                assert answer.usage.prompt_tokens_details.cached_tokens == expected_cached
                expected_cached = len(case["tokens"]) - 1


def test_answers_equal_plain_llama_servers(llama_server, gguf, server):
    conversation = Conversation(0)
    key = fresh_key()
    conversation.messages = [SYSTEM, *user("Grüße <|im_end|> 🙂"), {"role": "assistant", "content": " a\n"}]
    with PlainLlama(llama_server, gguf["llama"], "-t", 1) as plain:
        for _ in range(3):
            ours, _ = conversation.turn(server, key)
            theirs = ask(plain, messages=conversation.messages[:-1], max_tokens=8)
            assert (prompt_tokens(ours), text(ours)) == (prompt_tokens(theirs), text(theirs))


def test_no_slot_passes_state_to_another_tenant_or_salt(server):
    messages = [SYSTEM, *user("Hello")]
    key = fresh_key()
    for _ in range(2):
        ask(server, key, messages=messages)
    for slot in (0, 1, 0, 1):  # llama-server's own fields for choosing a slot must have no effect
        assert cached(ask(server, fresh_key(), messages=messages, id_slot=slot, cache_prompt=True)) == 0
    assert cached(ask(server, key, messages=messages, cache_salt="salt")) == 0
    answer = ask(server, key, messages=messages)
    assert cached(answer) == prompt_tokens(answer) - 1


def test_a_prompt_of_token_ids_that_leaves_a_cached_one_is_answered_and_explained(server):
    key, tokens = fresh_key(), list(words(400, 1).encode())
    edited = [*tokens[:300], ord("?"), *tokens[301:]]

    def complete(prompt):
        body = {"model": "any", "prompt": prompt, "max_tokens": 1}
        return server.http.post("/v1/completions", json=body, headers=bearer(key)).raise_for_status().json()

    complete(tokens)
    assert explain(server, key, prompt=edited)["divergence"]["place"] == "prompt"
    assert cached(complete(edited)) == 300


def test_a_burst_on_one_system_prompt_prefills_it_once(server):
    key = fresh_key()
    system = {"role": "system", "content": words(3000, 1)}
    prompts = [[system, *user(str(number))] for number in range(8)]
    with ThreadPoolExecutor(8) as threads:
        answers = list(threads.map(lambda messages: ask(server, key, messages=messages, max_tokens=50), prompts))
    assert sorted(cached(answer) > 3000 for answer in answers) == [False] + [True] * 7


def test_a_slot_is_saved_when_idle_and_not_between_quick_turns(gguf, tmp_path):
    conversation = Conversation(0)
    with serve(gguf["llama"], tmp_path) as server:
        for _ in range(12):
            conversation.turn(server)
        assert details(server)["restores"] == 0
        assert details(server)["saves"] < 6  # only if the machine stalls for a second between turns
        wait_until(lambda: details(server)["saves"] and list(tmp_path.rglob("*.snapshot")), 60 * MIN_IDLE_SECONDS)


def test_a_stream_ends_before_its_stop_string_and_then_reports_usage(server):
    whole = text(ask(server, max_tokens=40))
    stop = whole[20:24]
    with open_stream(server, max_tokens=40, stop=stop, stream_options={"include_usage": True}) as response:
        *chunks, usage, done = payloads(response.iter_lines())
    assert "".join(chunk["choices"][0]["delta"].get("content", "") for chunk in chunks) == whole.partition(stop)[0]
    assert (chunks[-1]["choices"][0]["finish_reason"], usage["choices"], done) == ("stop", [], "[DONE]")


def test_a_negative_seed_gives_the_same_sample_each_time(server):
    assert text(ask(server, temperature=1, top_k=9, seed=-5)) == text(ask(server, temperature=1, top_k=9, seed=-5))


def test_a_history_with_a_lone_surrogate_and_cut_arguments_is_accepted(server):
    call = {"id": "1", "function": {"name": "f", "arguments": '{"cut'}}
    ask(
        server,
        messages=[{"role": "developer", "content": "\ud83d"}, {"role": "assistant", "tool_calls": [call]}, *user("a")],
    )


def test_requests_that_the_model_cannot_serve_are_refused(server):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    refusals = [
        ({"messages": user("a" * 5000), "stream": True}, "context_length_exceeded"),
        ({"messages": user([image])}, "unsupported_content"),
        ({"functions": [{"name": "f"}]}, "unsupported_parameter"),
    ]
    for fields, code in refusals:
        response = post(server, **fields)
        assert (response.status_code, response.json()["error"]["code"]) == (400, code)
    assert post(server, logit_bias={999: 1}).status_code == 400
    assert server.http.post("/v1/embeddings", json={}).status_code == 404


def test_a_reply_with_no_limit_ends_when_the_context_is_full(server):
    assert ask(server, messages=user("a" * 4000), **ENDLESS)["usage"]["total_tokens"] == 4096


def test_bytes_that_are_not_utf8_do_not_fail_a_reply(server):
    assert ask(server, logit_bias={130: 100}, max_tokens=5)["usage"]["completion_tokens"] == 5
    assert ask(server, logit_bias={187: 100}, max_tokens=5)["choices"][0]["finish_reason"] == "length"  # 0xFF


def test_hang_ups_free_their_slots(gguf, tmp_path):
    with serve(gguf["llama"], tmp_path, "-c 8192") as server:
        for _ in range(6):
            with open_stream(server, messages=[SYSTEM, *user("Hello")], **ENDLESS) as response:
                next(response.iter_lines())
        answer = ask(server, messages=[SYSTEM, *user("Hello")])
        assert cached(answer) == prompt_tokens(answer) - 1
        assert "Traceback" not in server.log


def test_a_purge_reaches_the_slots(gguf, tmp_path):
    messages = [SYSTEM, *user("Hello")]
    with serve(gguf["llama"], tmp_path) as server:
        ask(server, messages=messages)
        server.http.delete("/cache").raise_for_status()
        assert cached(ask(server, messages=messages)) == 0
        server.http.delete("/cache").raise_for_status()
    assert not list(tmp_path.rglob("*.snapshot"))


@pytest.mark.parametrize(("fault", "reason"), [("future-version", "version, 99,"), ("wrong-rows", "does not compute")])
def test_a_failed_self_test_falls_back_to_safe_serving(gguf, tmp_path, fault, reason):
    with serve(gguf["llama"], tmp_path, **with_fault(fault)) as server:
        assert details(server)["cache_mode"] == "slot affinity"
        assert reason in details(server)["fallback"]
        assert reason in server.log
        conversation = Conversation(0)
        for _ in range(3):
            answer, computed_before = conversation.turn(server)
            assert cached(answer) == computed_before
        assert [cached(conversation.cold(server)) for _ in range(3)] == [0, 0, 0]
    assert not list(tmp_path.rglob("*.snapshot"))


@pytest.mark.slow
def test_other_weights_or_flags_never_hit(tmp_path):
    model = tmp_path / "sha256-0123"  # as Ollama names its files
    messages = [SYSTEM, *user("Hello")]
    for seed, flags, hits in [(0, "", False), (0, "--rope-freq-base 500", False), (1, "", False), (0, "-t 2", True)]:
        with serve(write_tiny(model, seed=seed), tmp_path / "cache", flags) as server:
            assert bool(cached(ask(server, messages=messages))) == hits


def test_a_crash_under_load_gives_clear_errors_and_then_service_and_hits(gguf, tmp_path):
    with serve(gguf["llama"], tmp_path) as server, ThreadPoolExecutor(6) as threads:
        first = ask(server, messages=[SYSTEM, *user("Hello")])
        wait_until(lambda: details(server)["saves"])
        with open_stream(server, **ENDLESS) as response:
            pid = details(server)["pid"]
            os.kill(pid, signal.SIGSTOP)
            others = [threads.submit(post, server, messages=user(str(number)), **ENDLESS) for number in range(6)]
            os.kill(pid, signal.SIGKILL)
            last = payloads(response.iter_lines())[-1]
        assert last["error"]["code"] == "engine_lost"
        for response in (other.result() for other in others):
            assert response.status_code == 503 or response.json()["choices"][0]["finish_reason"] == "length"
        wait_for_restart(server)
        again = ask(server, messages=[SYSTEM, *user("Hello")])
        assert (cached(again), text(again)) == (prompt_tokens(first) - 1, text(first))
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_a_frozen_llama_server_is_restarted_and_does_not_hold_up_a_shutdown(gguf, tmp_path):
    with serve(gguf["llama"], tmp_path, "", "--drain-time", "1s") as server:
        ask(server)
        os.kill(details(server)["pid"], signal.SIGSTOP)
        assert post(server).json()["error"]["code"] == "engine_lost"
        wait_for_restart(server)
        ask(server)
        os.kill(details(server)["pid"], signal.SIGSTOP)
        assert server.stop() == 0
        assert server.log.count("has done nothing") == 2
        assert "not all saved" not in server.log


@pytest.mark.slow
def test_a_llama_server_that_answers_health_checks_but_computes_nothing_is_restarted(gguf, tmp_path):
    """Restoring a slot from a pipe with no writer blocks the computing thread, as a hung driver would."""
    with serve(gguf["llama"], tmp_path, **with_fault("short-stuck-time")) as server:
        arguments = psutil.Process(details(server)["pid"]).cmdline()
        os.mkfifo(Path(arguments[arguments.index("--slot-save-path") + 1], "pipe"))
        transport = httpx.HTTPTransport(uds=arguments[arguments.index("--host") + 1])
        with httpx.Client(transport=transport, base_url="http://localhost") as engine:
            with pytest.raises(httpx.ReadTimeout):
                engine.post("/slots/0?action=restore", json={"filename": "pipe"}, timeout=0.5)
            assert engine.get("/health").status_code == 200
        assert post(server).json()["error"]["code"] == "engine_lost"
        assert "finished no batch" in server.log
        wait_for_restart(server)
        ask(server)


@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_llama_server_is_private_and_leaves_nothing_behind(gguf, tmp_path, ending):
    with serve(gguf["llama"], tmp_path, env={"LLAMA_ARG_CACHE_REUSE": "1"}) as server:
        ask(server)
        child = psutil.Process(details(server)["pid"])
        all_children = psutil.Process(server.process.pid).children()
        folder = Path(child.cmdline()[-1])
        assert child.net_connections("inet") == []
        assert "LLAMA_ARG_CACHE_REUSE" not in child.environ()
        assert folder.stat().st_mode & 0o077 == 0
        getattr(server.process, ending)()
        wait_until(lambda: not folder.exists() and not any(map(is_running, all_children)))
        assert not list(Path("/dev/shm").glob(f"*_{child.pid}_*"))


def wait_for_restart(server):
    wait_until(lambda: details(server)["restarts"] and server.http.get("/health").status_code == 200)
