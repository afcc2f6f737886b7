"""These tests put preheat in front of pools of running servers: llama-server, preheat itself, and stand-ins."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.chat import ask, cached, open_stream, payloads, post, sdk, text, user
from tests.support.llama import PlainLlama
from tests.support.models import tiny
from tests.support.server import Server, wait_until
from tests.support.upstream import Upstream

SYSTEM = {"role": "system", "content": "The quick brown fox jumps over the lazy dog. " * 30}


def replica_stats(server):
    """Returns the entry in /cache/stats of each replica of the server's only model."""
    [model] = server.stats()["models"].values()
    return list(model["replicas"].values())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the completions route is deprecated
def test_a_real_llama_server_works_as_an_upstream(llama_server, gguf):
    with PlainLlama(llama_server, gguf["llama"], "-t", 1, "-a", "its-name") as llama, Server(llama.url) as server:
        client = sdk(server)
        assert [model.id for model in client.models.list()] == ["its-name"]

        messages = [SYSTEM, *user("Hello")]
        whole = ask(server, messages=messages, max_tokens=9)
        options = {"model": "any", "temperature": 0, "max_tokens": 9}
        stream = client.chat.completions.create(
            messages=messages, stream=True, stream_options={"include_usage": True}, **options
        )
        chunks = list(stream)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices) == text(whole)

        assert client.completions.create(prompt="Hello", **options).usage.completion_tokens == 9

        stream = client.responses.create(model="any", input="Hello", max_output_tokens=3, temperature=0, stream=True)
        assert list(stream)[-1].type in ("response.completed", "response.incomplete")

        stats = server.stats()
        reported_cached_tokens = chunks[-1].usage.prompt_tokens_details.cached_tokens
        assert stats["requests"] == 4
        assert stats["cached_tokens"] >= reported_cached_tokens == whole["usage"]["prompt_tokens"] - 1
        assert stats["models"]["upstream"]["isolation"] == "absent"
        assert replica_stats(server)[0]["kind"] == "llama.cpp"


def test_killing_a_replica_fails_its_started_stream_and_moves_the_other_requests(llama_server, gguf):
    with ExitStack() as stack:
        llamas = [stack.enter_context(PlainLlama(llama_server, gguf["llama"], "-t", 1)) for _ in range(2)]
        server = stack.enter_context(Server(*(llama.url for llama in llamas)))
        threads = stack.enter_context(ThreadPoolExecutor(4))
        with open_stream(server, max_tokens=4000) as response:
            in_flight = [replica["in_flight"] for replica in replica_stats(server)]
            killed = llamas[in_flight.index(1)]
            others = [threads.submit(post, server, messages=user(str(number)), max_tokens=50) for number in range(12)]
            killed.process.kill()
            assert payloads(response.iter_lines())[-1]["error"]["code"] == "upstream_failed"
        assert {other.result().json()["usage"]["completion_tokens"] for other in others} == {50}
        assert server.http.get("/health").status_code == 200

        stack.enter_context(PlainLlama(llama_server, gguf["llama"], "-t", 1, port=killed.port))
        wait_until(lambda: not any(replica["fault"] for replica in replica_stats(server)))


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["", f"tokenizer = '{tiny('qwen3')}'"], ids=["by messages", "by tokens"])
def test_in_front_of_preheat_replicas_turns_hit_and_tenants_stay_apart(tmp_path, tokenizer):
    with Server(tiny("qwen3"), "--device", "cpu") as first, Server(tiny("qwen3"), "--device", "cpu") as second:
        config = tmp_path / "preheat.toml"
        config.write_text(f"[models.pool]\nsource = ['{first.url}/v1', '{second.url}/v1']\n{tokenizer}")
        with Server("--config", config) as router:
            first_turns = []
            for number in range(8):
                messages = [SYSTEM, *user(f"{number} {'§' * 40}")]
                first_turns.append((messages, ask(router, "key", messages=messages)["usage"]["prompt_tokens"]))
            # In the reverse order, a router that only alternated would send each turn to the wrong replica.
            for messages, first_turn_tokens in reversed(first_turns):
                second_turn = [*messages, {"role": "assistant", "content": "Yes."}, *user("Why?")]
                assert cached(ask(router, "key", messages=second_turn)) >= first_turn_tokens
            assert cached(ask(router, "another key", messages=second_turn)) == 0
            assert router.stats()["models"]["pool"]["isolation"] == "delegated"
            assert min(replica["requests"] for replica in replica_stats(router)) >= 6


@pytest.mark.parametrize("clients", [1, 16])
@pytest.mark.parametrize("order", ["round by round", "one after another"])
@pytest.mark.slow
def test_four_replicas_keep_conversations_and_share_them_evenly(clients, order):
    conversations = range(48)
    turns = range(4)

    def send_turn(conversation, turn):
        """Sends one turn, labelled with a field that the upstream will record."""
        questions = [{"role": "user", "content": f"{conversation}.{number}"} for number in range(turn + 1)]
        ask(server, "key", messages=[SYSTEM, *questions], turn=[conversation, turn])

    def send_conversation(conversation):
        for turn in turns:
            send_turn(conversation, turn)

    with ExitStack() as stack:
        upstreams = [stack.enter_context(Upstream()) for _ in range(4)]
        server = stack.enter_context(Server(*(upstream.url for upstream in upstreams)))
        with ThreadPoolExecutor(clients) as threads:
            if order == "one after another":
                list(threads.map(send_conversation, conversations))
            else:
                for turn in turns:
                    list(threads.map(send_turn, conversations, [turn] * len(conversations)))

    served_by = {tuple(request.body["turn"]): upstream for upstream in upstreams for request in upstream.received}
    stayed = [
        served_by[conversation, turn] is served_by[conversation, turn - 1]
        for conversation in conversations
        for turn in turns[1:]
    ]
    assert sum(stayed) >= 0.95 * len(stayed)
    even_share = len(conversations) * len(turns) / len(upstreams)
    assert max(Counter(served_by.values()).values()) <= 1.5 * even_share
