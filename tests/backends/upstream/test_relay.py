"""What reaches an upstream and what comes back, faults included."""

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


@pytest.fixture(scope="module")
def running():
    with Upstream() as a, Upstream() as b, Server(a.url, b.url, env={"PREHEAT_UPSTREAM_KEY": "ours"}) as server:
        yield server, a, b


class Pool:
    def __init__(self, server, *upstreams):
        self.server, self.upstreams = server, upstreams

    def answer(self, *answers):
        """The replicas give these in turn, whichever is asked, and then the last one again."""
        turns = itertools.chain(answers, itertools.repeat(answers[-1]))
        for upstream in self.upstreams:
            upstream.answer = lambda _: next(turns)

    @property
    def received(self):
        return [request for upstream in self.upstreams for request in upstream.received]


@pytest.fixture
def pool(running):
    server, *upstreams = running
    for upstream in upstreams:
        upstream.reset()
    wait_until(lambda: not any(r["fault"] for r in server.stats()["models"]["upstream"]["replicas"].values()))
    return Pool(server, *upstreams)


@pytest.mark.parametrize("route", ["chat/completions", "completions", "responses", "embeddings"])
def test_bodies_pass_unchanged_both_ways_and_the_clients_headers_stay_here(pool, route):
    image = {"type": "image_url", "image_url": {"url": "https://example.com/a.png"}}
    sent = body(model="real-name", messages=user([image]), tools=[{"z": 1, "a": None}], n=2, novel={"é": 0.1})
    headers = bearer("client-key") | {"Cookie": "c=d", "X-Secret": "1", "traceparent": "t", "tracestate": b"\xe9"}
    for _ in range(2):
        response = pool.server.http.post(f"/v1/{route}", json=sent, headers=headers)
    assert response.content == json.dumps({"choices": [{"finish_reason": "stop"}], "usage": USAGE}, indent=1).encode()
    assert "set-cookie" not in response.headers
    got = pool.received[-1]
    assert bool(got.body.pop("cache_salt", None)) == (route != "embeddings")
    assert (got.path, json.dumps(got.body)) == (f"/v1/{route}", json.dumps(sent))
    assert (got.headers["authorization"], got.headers["traceparent"]) == ("Bearer ours", "t")
    assert not {"cookie", "x-secret", "tracestate"} & got.headers.keys()


@pytest.mark.parametrize(
    "path", ["/v1/files", "/v1/responses/..%2F..%2Fslots", "/v1/responses/resp_1/cancel", "/slots"]
)
def test_other_routes_never_reach_it(pool, path):
    assert pool.server.http.post(path, json={}).status_code in (404, 405)
    assert pool.received == []


def test_each_event_and_comment_is_passed_on_at_once(pool):
    gates = [threading.Event() for _ in range(2)]
    pool.answer([b": hold on\r\n\r\n", gates[0], TEXT[:9], TEXT[9:], gates[1], FINISH + event(usage=USAGE), DONE])
    before = pool.server.stats()["cached_tokens"]
    with open_stream(pool.server) as response:
        chunks = (chunk for chunk in response.iter_raw() if b"keep-alive" not in chunk)
        for gate, expected in zip(gates, [b": hold on\r\n\r\n", TEXT], strict=True):
            assert next(chunks) == expected
            gate.set()
        assert b"".join(chunks) == FINISH + event(usage=USAGE) + DONE
    assert pool.server.stats()["cached_tokens"] == before + 4


@pytest.mark.parametrize("ending", [[RESET], [], [DONE], [FINISH[:-10]]], ids=["reset", "silent", "done", "cut off"])
def test_a_stream_that_ends_early_gets_an_error_and_is_not_retried(pool, ending):
    seen = threading.Event()
    pool.answer([TEXT, seen, *ending])
    with open_stream(pool.server) as response:
        lines = response.iter_lines()
        next(line for line in lines if line.startswith("data:"))
        seen.set()
        [last] = payloads(lines)
    assert last["error"]["code"] == "upstream_failed"
    assert len(pool.received) == 1


def test_a_stream_needs_a_finish_for_each_choice_or_the_upstreams_own_error(pool):
    pool.answer([FINISH, DONE], [TEXT, event(error={"message": "its own"})])
    with open_stream(pool.server, n=2) as response:
        assert payloads(response.iter_lines())[-1]["error"]["code"] == "upstream_failed"
    with open_stream(pool.server) as response:
        assert payloads(response.iter_lines())[1:] == [{"error": {"message": "its own"}}]


@pytest.mark.parametrize("failure", [[RESET], [], (500, {}), (429, {})], ids=["reset", "empty", "500", "429"])
def test_a_failure_before_the_first_byte_goes_to_another_replica(pool, failure):
    pool.answer(failure, [TEXT, FINISH, DONE])
    with open_stream(pool.server) as response:
        assert response.read() == TEXT + FINISH + DONE
    assert [len(upstream.received) for upstream in pool.upstreams] == [1, 1]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("status", "ours", "tries"), [(400, 400, 1), (503, 503, 2), (401, 502, 2)])
def test_an_upstreams_error_passes_unless_it_is_about_our_key(pool, stream, status, ours, tries):
    pool.answer((status, {"error": {"message": "its own"}}))
    response = post(pool.server, stream=stream)
    assert (response.status_code, len(pool.received)) == (ours, tries)
    assert ("its own" in response.text) == (status == ours)


def test_a_hang_up_reaches_the_upstream(pool):
    ended = threading.Event()

    def endless():
        try:
            while True:
                yield TEXT
        finally:
            ended.set()

    for upstream in pool.upstreams:
        upstream.answer = lambda _: endless()
    with open_stream(pool.server) as response:
        next(response.iter_lines())
    assert ended.wait(60)


@pytest.mark.parametrize(
    "last", [FINISH + event(usage=USAGE) + DONE, event(type="response.completed", response={"usage": USAGE})]
)
def test_usage_counts_by_the_last_event_at_which_clients_hang_up(pool, last):
    closing, before = threading.Event(), pool.server.stats()
    pool.answer([TEXT, last, closing])
    with open_stream(pool.server) as response:
        next(line for line in response.iter_lines() if "[DONE]" in line or "response.completed" in line)
    after = pool.server.stats()
    closing.set()
    assert [after[name] - before[name] for name in ("requests", "cached_tokens")] == [1, 4]


def test_what_an_upstream_does_not_report_is_counted_as_unknown(pool):
    pool.answer(
        (200, {"usage": USAGE}), (200, {"usage": {"prompt_tokens": 90, "prompt_tokens_details": None}}), (200, {})
    )
    for _ in range(3):
        ask(pool.server, "counted")
    stats = [own for own in pool.server.stats()["tenants"].values() if own["prompt_tokens"] == 100]
    assert [(own["cached_tokens"], own["hit_rate"], own["unknown"]) for own in stats] == [
        (4, 0.4, {"requests": 2, "prompt_tokens": 90})
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_a_response_id_is_bound_to_its_tenant_and_replica(pool, stream):
    http, made = pool.server.http, {"object": "response", "id": f"resp_{stream}"}
    pool.answer(
        [b"event: response.completed\n" + event(type="response.completed", response=made)] if stream else (200, made),
        (200, {}),
    )
    assert "error" not in http.post("/v1/responses", json={"input": "a", "stream": stream}, headers=bearer("a")).text

    def follow_ups(key):
        later = [
            http.post("/v1/responses", json={"input": str(n), "previous_response_id": made["id"]}, headers=bearer(key))
            for n in range(5)
        ]
        later += [
            http.request(method, f"/v1/responses/{made['id']}", headers=bearer(key)) for method in ("GET", "DELETE")
        ]
        return {response.status_code for response in later}

    assert (follow_ups("b"), follow_ups("a")) == ({404}, {200})
    assert sorted(len(upstream.received) for upstream in pool.upstreams) == [0, 8]
    http.delete("/cache")
    assert follow_ups("a") == {404}


def test_salts_differ_by_namespace_and_key_and_survive_a_restart(tmp_path):
    def salts(folder):
        with Server(upstream.url, "--cache-dir", folder) as server:
            for key, salt in [("a", None), ("b", None), ("a", "narrow")]:
                ask(server, key, cache_salt=salt)
        return [request.body["cache_salt"] for request in upstream.received[-3:]]

    with Upstream() as upstream:
        first, again, elsewhere = salts(tmp_path), salts(tmp_path), salts(tmp_path / "other")
    assert first == again
    assert len({*first, *elsewhere}) == 6
    assert (tmp_path / "preheat.key").stat().st_mode & 0o077 == 0


def test_each_kind_gets_the_field_that_it_takes_and_names_can_be_configured(tmp_path):
    with Upstream("sglang") as sglang, Upstream("library", ["x", "y"]) as ollama:
        (tmp_path / "preheat.toml").write_text(
            f'[models.big]\nsource = "{sglang.url}"\n[models.y]\nsource = "{ollama.url.removesuffix("/v1")}"\n'
            f'[models.hosted]\nsource = "{ollama.url}"\nupstream_kind = "openai"\nupstream_model = "x"\n'
        )
        with Server("--config", tmp_path / "preheat.toml") as server:
            assert [model.id for model in sdk(server).models.list()] == ["big", "y", "hosted"]
            for model in ("big", "y", "hosted"):
                ask(server, model=model, cache_salt="mine")
            isolation = [own["isolation"] for own in server.stats()["models"].values()]
    got = [request.body for request in sglang.received + ollama.received]
    assert [(own["model"], own.keys() - body().keys()) for own in got] == [
        ("real-name", {"cache_salt"}),
        ("y", set()),
        ("x", {"prompt_cache_key"}),
    ]
    assert isolation == ["delegated", "absent", "absent"]


def test_an_upstream_that_is_down_or_silent_is_a_clear_error_until_it_is_back():
    port, gate = free_port(), threading.Event()
    with Server(f"http://127.0.0.1:{port}/v1", "--upstream-timeout", "0.3s") as server:
        assert (server.http.get("/health").status_code, post(server).status_code) == (503, 502)
        with Upstream(port=port) as upstream:
            ask(server)
            assert "cache_salt" in upstream.received[0].body
            assert server.http.get("/health").status_code == 200
            assert [model.id for model in sdk(server).models.list()] == ["real-name"]
            upstream.answer = lambda _: [gate]
            response = server.http.post(CHAT, json=body(stream=True))
            gate.set()
            assert (response.status_code, "timed out" in response.text) == (502, True)


def test_events_split_the_same_however_the_bytes_arrive():
    chance, events = random.Random(0), [b"data: a\n\n", b": b\r\n\r\n", b"event: c\r\ndata: d\r\n\r\n", b"data: e\n\n"]

    async def split(pieces):
        async def chunks():
            for piece in pieces:
                yield piece

        return [own async for own in split_events(chunks())]

    whole = b"".join(events) + b"data: cut"
    for _ in range(300):
        cuts = sorted(chance.choices(range(len(whole)), k=chance.randrange(12)))
        assert asyncio.run(split([whole[a:b] for a, b in itertools.pairwise([0, *cuts, len(whole)])])) == events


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
    assert (response.status_code, response.json()["error"]["param"] in str(fields), pool.received) == (400, True, [])


@pytest.mark.parametrize(("prompt", "is_whole"), [(["a", "b"], False), ([[1], [2]], False), ([1, 2], True)])
def test_a_stream_is_whole_only_when_each_prompt_has_finished(pool, prompt, is_whole):
    pool.answer([TEXT, FINISH])
    response = pool.server.http.post("/v1/completions", json={"prompt": prompt, "stream": True})
    assert ("upstream_failed" not in response.text) == is_whole


def test_an_upstream_is_salted_once_it_lists_its_models_and_times_out_on_an_unread_body():
    with Upstream(models=None) as upstream, Server(upstream.url, "--upstream-timeout", "1s") as server:
        upstream.models = ["real-name"]
        ask(server)
        assert upstream.received[-1].body["cache_salt"]
        upstream.is_reading.clear()
        response = post(server, messages=user("a" * 12_000_000))
        upstream.is_reading.set()
        assert (response.status_code, "timed out" in response.text) == (502, True)


def test_ollamas_responses_do_not_count_as_misses():
    with Upstream(owner="library") as upstream, Server(upstream.url) as server:
        upstream.answer = lambda _: (200, {"usage": {"input_tokens": 9, "input_tokens_details": {"cached_tokens": 0}}})
        server.http.post("/v1/responses", json={"input": "Hello"}).raise_for_status()
        assert server.stats()["unknown"] == {"requests": 1, "prompt_tokens": 9}
