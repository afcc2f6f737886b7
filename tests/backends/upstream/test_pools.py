"""Pools of real servers."""

import random
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from preheat.api.protocol import CHAT
from preheat.backends.relay import RawRequest
from preheat.backends.upstream.prefixes import prefix_keys
from preheat.backends.upstream.prompt_history import parts_of
from preheat.backends.upstream.router import Router
from tests.support.chat import ask, cached, open_stream, payloads, post, sdk, text, user
from tests.support.llama import PlainLlama
from tests.support.models import tiny
from tests.support.server import Server, wait_until
from tests.support.upstream import Upstream

SYSTEM = {"role": "system", "content": "The quick brown fox jumps over the lazy dog. " * 30}


def replicas(server):
    return list(next(iter(server.stats()["models"].values()))["replicas"].values())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of the completions route
def test_a_real_llama_server_works_as_an_upstream(llama_server, gguf):
    with PlainLlama(llama_server, gguf["llama"], "-t", 1, "-a", "its-name") as plain, Server(plain.url) as server:
        client, messages = sdk(server), [SYSTEM, *user("Hello")]
        assert [model.id for model in client.models.list()] == ["its-name"]
        whole = ask(server, messages=messages, max_tokens=9)
        options = {"model": "any", "temperature": 0, "max_tokens": 9}
        chunks = list(
            client.chat.completions.create(
                messages=messages, stream=True, stream_options={"include_usage": True}, **options
            )
        )
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks if chunk.choices) == text(whole)
        assert client.completions.create(prompt="Hello", **options).usage.completion_tokens == 9
        events = list(
            client.responses.create(model="any", input="Hello", max_output_tokens=3, temperature=0, stream=True)
        )
        assert events[-1].type in ("response.completed", "response.incomplete")

        stats = server.stats()
        reported = chunks[-1].usage.prompt_tokens_details.cached_tokens
        assert stats["requests"] == 4
        assert stats["cached_tokens"] >= reported == whole["usage"]["prompt_tokens"] - 1
        assert (stats["models"]["upstream"]["isolation"], replicas(server)[0]["kind"]) == ("absent", "llama.cpp")


def test_killing_a_replica_under_load_fails_over_or_says_so(llama_server, gguf):
    with ExitStack() as stack:
        plains = [stack.enter_context(PlainLlama(llama_server, gguf["llama"], "-t", 1)) for _ in range(2)]
        server = stack.enter_context(Server(*(plain.url for plain in plains)))
        threads = stack.enter_context(ThreadPoolExecutor(4))
        with open_stream(server, max_tokens=4000) as response:
            victim = plains[[replica["in_flight"] for replica in replicas(server)].index(1)]
            others = [threads.submit(post, server, messages=user(str(n)), max_tokens=50) for n in range(12)]
            victim.process.kill()
            assert payloads(response.iter_lines())[-1]["error"]["code"] == "upstream_failed"
        assert {other.result().json()["usage"]["completion_tokens"] for other in others} == {50}
        assert server.http.get("/health").status_code == 200
        stack.enter_context(PlainLlama(llama_server, gguf["llama"], "-t", 1, port=victim.port))
        wait_until(lambda: not any(replica["fault"] for replica in replicas(server)))


@pytest.mark.parametrize("tokenizer", ["", f"tokenizer = '{tiny('qwen3')}'"], ids=["by messages", "by tokens"])
def test_in_front_of_preheat_replicas_turns_hit_and_tenants_stay_apart(tmp_path, tokenizer):
    with Server(tiny("qwen3"), "--device", "cpu") as a, Server(tiny("qwen3"), "--device", "cpu") as b:
        (tmp_path / "preheat.toml").write_text(f"[models.pool]\nsource = ['{a.url}/v1', '{b.url}/v1']\n{tokenizer}")
        with Server("--config", tmp_path / "preheat.toml") as router:
            conversations = [[SYSTEM, *user(f"{n} {'§' * 40}")] for n in range(8)]
            firsts = [ask(router, "key", messages=messages)["usage"]["prompt_tokens"] for messages in conversations]
            for messages, first in zip(conversations[::-1], firsts[::-1], strict=True):
                messages += [{"role": "assistant", "content": "Yes."}, *user("Why?")]
                assert cached(ask(router, "key", messages=messages)) >= first
            assert cached(ask(router, "another key", messages=messages)) == 0
            assert router.stats()["models"]["pool"]["isolation"] == "delegated"
            assert min(replica["requests"] for replica in replicas(router)) >= 6


@pytest.mark.parametrize("clients", [1, 16])
@pytest.mark.parametrize("order", ["round by round", "one after another"])
def test_four_replicas_keep_conversations_and_share_them_evenly(clients, order):
    turns = [(number, turn) for number in range(48) for turn in range(4)]
    batches = [[[t] for t in turns if t[1] == turn] for turn in range(4)]
    if order == "one after another":
        batches = [[turns[at : at + 4] for at in range(0, len(turns), 4)]]

    def talk(own):
        for number, turn in own:
            ask(
                server,
                "key",
                messages=[SYSTEM, *(user(f"{number}.{n}")[0] for n in range(turn + 1))],
                turn=[number, turn],
            )

    with ExitStack() as stack:
        upstreams = [stack.enter_context(Upstream()) for _ in range(4)]
        server = stack.enter_context(Server(*(upstream.url for upstream in upstreams)))
        with ThreadPoolExecutor(clients) as threads:
            for batch in batches:
                list(threads.map(talk, batch))
    where = {tuple(request.body["turn"]): upstream for upstream in upstreams for request in upstream.received}
    stayed = [where[number, turn] is where[number, turn - 1] for number, turn in turns if turn]
    assert sum(stayed) >= 0.95 * len(stayed)
    assert max(Counter(where.values()).values()) <= 1.5 * len(turns) / 4


class Replica:
    in_flight = 0


def keys(*contents):
    messages = [{"role": "user", "content": content} for content in contents]
    request = RawRequest("POST", CHAT.route, {"messages": messages}, {}, CHAT.relay)
    return prefix_keys(b"salt", parts_of(request))


def route(router, pool, own):
    router.record(own, "tenant", replica := router.choose(own, "tenant", pool))
    return replica


def test_one_long_conversation_stays_until_its_replica_is_swamped():
    pool = [Replica() for _ in range(4)]
    router = Router(pool)
    [home] = {route(router, pool, keys(*"x" * turn)) for turn in range(1, 200)}
    home.in_flight = 9
    moved = route(router, pool, keys(*"x" * 200))
    home.in_flight = 0
    assert route(router, pool, keys(*"x" * 201)) is moved is not home


def test_questions_on_many_documents_find_their_documents():
    chance, pool = random.Random(0), [Replica() for _ in range(4)]
    router, places = Router(pool), set()
    for question in range(2000):
        document = chance.randrange(40)
        places.add((document, route(router, pool, keys(f"{document} " * 2000 + str(question)))))
    assert len(places) < 2 * 40
