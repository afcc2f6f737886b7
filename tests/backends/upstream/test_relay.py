"""These tests check what reaches an upstream and what comes back from it, also when it fails."""

import asyncio
import itertools
import json
import random
import threading

import pytest

from preheat.utils.sse import split_events
from tests.support.chat import CHAT, ask, body, open_stream, payloads, post, sdk, user
from tests.support.llama import free_port
from tests.support.server import Server, bearer, wait_until
from tests.support.upstream import DONE, FINISH, RESET, TEXT, USAGE, Upstream, event


class Pool:
    """A pool is a preheat server together with the stand-in upstreams behind it."""

    def __init__(self, server, *upstreams):
        self.server = server
        self.upstreams = upstreams

    def answer(self, *answers):
        """Makes the upstreams give these answers in order, whichever of them is asked, and then repeat the last."""
        remaining = itertools.chain(answers, itertools.repeat(answers[-1]))
        for upstream in self.upstreams:
            upstream.answer = lambda _: next(remaining)

    @property
    def received(self):
        """Lists the requests that reached any of the upstreams."""
        return [request for upstream in self.upstreams for request in upstream.received]

    def is_healthy(self):
        replicas = self.server.stats()["models"]["upstream"]["replicas"].values()
        return not any(replica["fault"] for replica in replicas)


@pytest.fixture(scope="module")
def shared_pool():
    """Runs one server with two upstreams for the whole module."""
    with (
        Upstream() as first,
        Upstream() as second,
        Server(first.url, second.url, env={"PREHEAT_UPSTREAM_KEY": "ours"}) as server,
    ):
        yield Pool(server, first, second)


@pytest.fixture
def pool(shared_pool):
    """Gives the shared pool once it has recovered from the previous test's failures."""
    for upstream in shared_pool.upstreams:
        upstream.reset()
    wait_until(shared_pool.is_healthy)
    return shared_pool


@pytest.mark.parametrize("route", ["chat/completions", "completions", "responses", "embeddings"])
def test_bodies_pass_unchanged_both_ways_and_the_clients_private_headers_do_not(pool, route):
    image = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    sent = body(model="real-name", messages=user([image]), tools=[{"z": 1, "a": None}], n=2, novel={"é": 0.1})
    headers = bearer("client-key") | {"Cookie": "c=d", "X-Secret": "1", "traceparent": "t", "tracestate": b"\xe9"}
    for _ in range(2):  # a cookie from the first answer would come back with the second request
        response = pool.server.http.post(f"/v1/{route}", json=sent, headers=headers)
    assert response.content == json.dumps({"choices": [{"finish_reason": "stop"}], "usage": USAGE}, indent=1).encode()
    assert "set-cookie" not in response.headers
    relayed = pool.received[-1]
    assert bool(relayed.body.pop("cache_salt", None)) == (route != "embeddings")
    assert relayed.path == f"/v1/{route}"
    assert json.dumps(relayed.body) == json.dumps(sent)  # as text, so that the order of the keys counts
    assert relayed.headers["authorization"] == "Bearer ours"
    assert relayed.headers["traceparent"] == "t"
    assert not {"cookie", "x-secret", "tracestate"} & relayed.headers.keys()


@pytest.mark.parametrize(
    "path", ["/v1/files", "/v1/responses/..%2F..%2Fslots", "/v1/responses/resp_1/cancel", "/slots"]
)
def test_routes_that_preheat_does_not_serve_never_reach_the_upstream(pool, path):
    assert pool.server.http.post(path, json={}).status_code in (404, 405)
    assert pool.received == []


def test_each_event_and_comment_is_passed_on_at_once(pool):
    gates = [threading.Event() for _ in range(2)]
    pool.answer([b": hold on\r\n\r\n", gates[0], TEXT[:9], TEXT[9:], gates[1], FINISH + event(usage=USAGE), DONE])
    cached_before = pool.server.stats()["cached_tokens"]
    with open_stream(pool.server) as response:
        chunks = (chunk for chunk in response.iter_raw() if b"keep-alive" not in chunk)
        for gate, expected in zip(gates, [b": hold on\r\n\r\n", TEXT], strict=True):
            assert next(chunks) == expected
            gate.set()
        assert b"".join(chunks) == FINISH + event(usage=USAGE) + DONE
    assert pool.server.stats()["cached_tokens"] == cached_before + 4


@pytest.mark.parametrize("ending", [[RESET], [], [DONE], [FINISH[:-10]]], ids=["reset", "silent", "done", "cut off"])
def test_a_stream_that_ends_early_gets_an_error_and_is_not_retried(pool, ending):
    text_arrived = threading.Event()
    pool.answer([TEXT, text_arrived, *ending])
    with open_stream(pool.server) as response:
        lines = response.iter_lines()
        next(line for line in lines if line.startswith("data:"))
        text_arrived.set()
        [last] = payloads(lines)
    assert last["error"]["code"] == "upstream_failed"
    assert len(pool.received) == 1


def test_a_stream_in_which_only_some_choices_finish_gets_an_error(pool):
    pool.answer([FINISH, DONE])
    with open_stream(pool.server, n=2) as response:
        assert payloads(response.iter_lines())[-1]["error"]["code"] == "upstream_failed"


def test_a_stream_that_ends_with_the_upstreams_own_error_gets_no_second_one(pool):
    pool.answer([TEXT, event(error={"message": "its own"})])
    with open_stream(pool.server) as response:
        assert payloads(response.iter_lines())[1:] == [{"error": {"message": "its own"}}]


@pytest.mark.parametrize("failure", [[RESET], [], (500, {}), (429, {})], ids=["reset", "empty", "500", "429"])
def test_a_failure_before_the_first_byte_goes_to_another_replica(pool, failure):
    pool.answer(failure, [TEXT, FINISH, DONE])
    with open_stream(pool.server) as response:
        assert response.read() == TEXT + FINISH + DONE
    assert [len(upstream.received) for upstream in pool.upstreams] == [1, 1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("upstream_status", "client_status", "tries"), [(400, 400, 1), (503, 503, 2), (401, 502, 2)])
def test_an_upstreams_error_passes_unless_it_is_about_preheats_key(pool, stream, upstream_status, client_status, tries):
    pool.answer((upstream_status, {"error": {"message": "its own"}}))
    response = post(pool.server, stream=stream)
    assert response.status_code == client_status
    assert len(pool.received) == tries
    assert ("its own" in response.text) == (upstream_status == client_status)


def test_a_hang_up_reaches_the_upstream(pool):
    ended = threading.Event()

    def endless_stream():
        try:
            while True:
                yield TEXT
        finally:
            ended.set()

    for upstream in pool.upstreams:
        upstream.answer = lambda _: endless_stream()
    with open_stream(pool.server) as response:
        next(response.iter_lines())
    assert ended.wait(60)


@pytest.mark.parametrize(
    "ending", [FINISH + event(usage=USAGE) + DONE, event(type="response.completed", response={"usage": USAGE})]
)
def test_usage_is_counted_before_the_last_event_at_which_clients_hang_up(pool, ending):
    may_close = threading.Event()
    before = pool.server.stats()
    pool.answer([TEXT, ending, may_close])
    with open_stream(pool.server) as response:
        next(line for line in response.iter_lines() if "[DONE]" in line or "response.completed" in line)
    after = pool.server.stats()
    may_close.set()
    assert after["requests"] == before["requests"] + 1
    assert after["cached_tokens"] == before["cached_tokens"] + 4


def test_what_an_upstream_does_not_report_is_counted_as_unknown(pool):
    without_cached_tokens = {"prompt_tokens": 90, "prompt_tokens_details": None}
    pool.answer((200, {"usage": USAGE}), (200, {"usage": without_cached_tokens}), (200, {}))
    for _ in range(3):
        ask(pool.server, "counted")
    [tenant] = [tenant for tenant in pool.server.stats()["tenants"].values() if tenant["prompt_tokens"] == 100]
    assert tenant["cached_tokens"] == 4
    assert tenant["hit_rate"] == 0.4
    assert tenant["unknown"] == {"requests": 2, "prompt_tokens": 90}


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_id_is_bound_to_its_tenant_and_replica_until_a_purge(pool, stream):
    http = pool.server.http
    response_id = f"resp_{stream}"
    stored = {"object": "response", "id": response_id}
    if stream:
        first_answer = [b"event: response.completed\n" + event(type="response.completed", response=stored)]
    else:
        first_answer = (200, stored)
    pool.answer(first_answer, (200, {}))
    assert "error" not in http.post("/v1/responses", json={"input": "a", "stream": stream}, headers=bearer("a")).text

    def follow_up_statuses(key):
        """Continues the stored response five times, fetches it and deletes it, and returns the distinct statuses."""
        responses = []
        for number in range(5):
            fields = {"input": str(number), "previous_response_id": response_id}
            responses.append(http.post("/v1/responses", json=fields, headers=bearer(key)))
        for method in ("GET", "DELETE"):
            responses.append(http.request(method, f"/v1/responses/{response_id}", headers=bearer(key)))
        return {response.status_code for response in responses}

    assert follow_up_statuses("b") == {404}
    assert follow_up_statuses("a") == {200}
    assert sorted(len(upstream.received) for upstream in pool.upstreams) == [0, 8]
    http.delete("/cache")
    assert follow_up_statuses("a") == {404}


def test_salts_differ_by_namespace_and_server_secret_and_survive_a_restart(tmp_path):
    def salts_sent(cache_dir):
        """Starts a server, and returns the salts that it sends for three different namespaces."""
        with Server(upstream.url, "--cache-dir", cache_dir) as server:
            for key, cache_salt in [("a", None), ("b", None), ("a", "narrow")]:
                ask(server, key, cache_salt=cache_salt)
        return [request.body["cache_salt"] for request in upstream.received[-3:]]

    with Upstream() as upstream:
        first = salts_sent(tmp_path)
        after_restart = salts_sent(tmp_path)
        with_another_secret = salts_sent(tmp_path / "other")
    assert first == after_restart
    assert len({*first, *with_another_secret}) == 6
    assert (tmp_path / "preheat.key").stat().st_mode & 0o077 == 0


def test_each_kind_of_upstream_gets_its_own_salt_field_and_model_name(tmp_path):
    with Upstream("sglang") as sglang, Upstream("library", ["x", "y"]) as ollama:
        (tmp_path / "preheat.toml").write_text(
            f'[models.big]\nsource = "{sglang.url}"\n[models.y]\nsource = "{ollama.url.removesuffix("/v1")}"\n'
            f'[models.hosted]\nsource = "{ollama.url}"\nupstream_kind = "openai"\nupstream_model = "x"\n'
        )
        with Server("--config", tmp_path / "preheat.toml") as server:
            assert [model.id for model in sdk(server).models.list()] == ["big", "y", "hosted"]
            for model in ("big", "y", "hosted"):
                ask(server, model=model, cache_salt="mine")
            isolation = [model["isolation"] for model in server.stats()["models"].values()]
    bodies = [request.body for request in sglang.received + ollama.received]
    assert [relayed["model"] for relayed in bodies] == ["real-name", "y", "x"]
    added_fields = [relayed.keys() - body().keys() for relayed in bodies]
    assert added_fields == [{"cache_salt"}, set(), {"prompt_cache_key"}]
    assert isolation == ["delegated", "absent", "absent"]


def test_an_upstream_that_is_down_or_silent_is_a_clear_error_until_it_is_back():
    port = free_port()
    gate = threading.Event()
    with Server(f"http://127.0.0.1:{port}/v1", "--upstream-timeout", "0.3s") as server:
        assert server.http.get("/health").status_code == 503
        assert post(server).status_code == 502
        with Upstream(port=port) as upstream:
            ask(server)
            assert "cache_salt" in upstream.received[0].body
            assert server.http.get("/health").status_code == 200
            assert [model.id for model in sdk(server).models.list()] == ["real-name"]
            upstream.answer = lambda _: [gate]
            response = server.http.post(CHAT, json=body(stream=True))
            gate.set()
            assert response.status_code == 502
            assert "timed out" in response.text


def test_events_split_the_same_however_the_bytes_arrive():
    rng = random.Random(0)
    events = [b"data: a\n\n", b": b\r\n\r\n", b"event: c\r\ndata: d\r\n\r\n", b"data: e\n\n"]

    async def split(pieces):
        async def chunks():
            for piece in pieces:
                yield piece

        return [whole_event async for whole_event in split_events(chunks())]

    stream = b"".join(events) + b"data: cut"
    for _ in range(300):
        cuts = sorted(rng.choices(range(len(stream)), k=rng.randrange(12)))
        pieces = [stream[start:end] for start, end in itertools.pairwise([0, *cuts, len(stream)])]
        assert asyncio.run(split(pieces)) == events


@pytest.mark.parametrize(
    ("route", "fields"),
    [
        ("chat/completions", {"kv_transfer_params": {"do_remote_prefill": True}}),
        ("completions", {"vllm_xargs": {"kv_transfer_params": {"prompt_token_ids": [1]}}}),
        ("responses", {"request_id": "resp_1"}),
    ],
)
def test_a_field_that_would_cross_tenants_is_refused(pool, route, fields):
    response = pool.server.http.post(f"/v1/{route}", json=fields)
    assert response.status_code == 400
    assert response.json()["error"]["param"] in str(fields)
    assert pool.received == []


@pytest.mark.parametrize(("prompt", "is_complete"), [(["a", "b"], False), ([[1], [2]], False), ([1, 2], True)])
def test_a_stream_is_complete_only_when_each_prompt_has_finished(pool, prompt, is_complete):
    pool.answer([TEXT, FINISH])
    response = pool.server.http.post("/v1/completions", json={"prompt": prompt, "stream": True})
    assert ("upstream_failed" not in response.text) == is_complete


@pytest.mark.slow
def test_an_upstream_is_salted_once_it_lists_its_models_and_times_out_on_an_unread_body():
    with Upstream(models=None) as upstream, Server(upstream.url, "--upstream-timeout", "1s") as server:
        upstream.models = ["real-name"]
        ask(server)
        assert upstream.received[-1].body["cache_salt"]
        upstream.is_reading.clear()
        response = post(server, messages=user("a" * 12_000_000))
        upstream.is_reading.set()
        assert response.status_code == 502
        assert "timed out" in response.text


def test_ollamas_responses_do_not_count_as_misses():
    with Upstream(owner="library") as upstream, Server(upstream.url) as server:
        upstream.answer = lambda _: (200, {"usage": {"input_tokens": 9, "input_tokens_details": {"cached_tokens": 0}}})
        server.http.post("/v1/responses", json={"input": "Hello"}).raise_for_status()
        assert server.stats()["unknown"] == {"requests": 1, "prompt_tokens": 9}
