"""Tests a hybrid model on a real vLLM, whose engine core is then made to hang."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.real_vllm.servers import BLOCK, engine_core, serve, system_tokens, wait_until_stored
from tests.support.chat import ask, cached, fresh_key, post, prompt_tokens, refusal, text, user, words
from tests.support.cpu_vllm import LFM2_FLAGS
from tests.support.managed import LOGPROBS, assert_same_logprobs, is_running
from tests.support.server import wait_until

SYSTEM = {"role": "system", "content": words(1000, "system")}
REPLY = {"max_tokens": 8, "ignore_eos": True} | LOGPROBS
WITH_SHORT_STUCK_TIME = (
    "from preheat.backends.managed import supervisor; supervisor.STUCK_SECONDS = 30; "
    "from preheat.cli import main; main()"
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Serves with so few blocks that one long prompt pushes all others out of vLLM's own memory."""
    flags = f"{LFM2_FLAGS} --max-model-len 1600 --num-gpu-blocks-override 120"
    program = ["-c", WITH_SHORT_STUCK_TIME]
    with serve("lfm2", tmp_path_factory.mktemp("cache"), vllm_args=flags, program=program) as server:
        yield server


def opening(question):
    return [SYSTEM, *user(words(200, question))]


def assert_hit_from_the_tiers(server, key, messages, at_least):
    """Checks the hit after vLLM's own memory has been flushed, against the answer that a new tenant gets."""
    for seed in range(2):
        ask(server, fresh_key(), messages=user(words(1580, seed)), max_tokens=1)
    response = post(server, key, messages=messages, **REPLY)
    warm, cold = response.json(), ask(server, fresh_key(), messages=messages, **REPLY)
    assert cached(warm) >= at_least
    assert response.headers["x-preheat-cache-tier"] == "ram"
    assert cached(cold) == 0
    assert text(warm) == text(cold)
    assert_same_logprobs(warm, cold)


def test_the_next_turn_hits(server):
    key, messages = fresh_key(), opening("first")
    first = ask(server, key, messages=messages, **REPLY)
    wait_until_stored(server, key, messages)
    messages += [{"role": "assistant", "content": text(first)}, *user("And then?")]
    assert_hit_from_the_tiers(server, key, messages, prompt_tokens(first) - BLOCK)


def test_a_new_conversation_hits_its_system_prompt_and_the_first_claims_no_hit(server):
    key = fresh_key()
    response = post(server, key, messages=opening("one"))
    assert (cached(response.json()), response.headers["x-preheat-cached-tokens"]) == (0, "0")
    assert response.headers["x-preheat-miss-reason"] == "first_seen"
    wait_until_stored(server, key, opening("one"))
    assert_hit_from_the_tiers(server, key, opening("two"), system_tokens(server, SYSTEM["content"]) - BLOCK)


def test_conversations_that_arrive_together_compute_their_system_prompt_once(server):
    key = fresh_key()
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda seed: ask(server, key, messages=opening(seed)), range(4)))
    first, *others = sorted(map(cached, answers))
    assert first == 0
    assert min(others) >= system_tokens(server, SYSTEM["content"]) - BLOCK


def test_an_engine_core_that_hangs_behind_a_live_http_server_is_ended(server):
    core = engine_core(server)
    core.suspend()
    assert refusal(post(server), 503)["code"] == "engine_lost"
    assert "finished no batch" in server.log
    wait_until(lambda: not is_running(core))
    wait_until(lambda: server.log.count("Starting vLLM") == 2)
