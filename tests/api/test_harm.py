"""Checks that an oversized, malformed or greedy request fails alone, and leaves the server to other clients."""

import json
import random
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from preheat.text.schema_limits import MAX_DEPTH, exceeded_limit
from tests.support.chat import CHAT, ENDLESS, ask, body, open_stream, post, refusal, user
from tests.support.harmful import references_to_a_stored_item, replayed_calls
from tests.support.models import tiny
from tests.support.schemas import json_schema_format, object_of_references, reference_chain
from tests.support.server import FAULTY, Server, bearer, wait_until
from tests.support.upstream import Upstream

# Random schemas are made of these keys and values.
SCHEMA_KEYS = [
    *("type", "properties", "items", "prefixItems", "required", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"),
    *("$defs", "pattern", "format", "minLength", "maxLength", "minItems", "maxItems", "minimum", "multipleOf"),
    *("additionalProperties", "a"),
]
ODD_VALUES = [
    *(None, True, False, -1, 0, 3, 1e300, 10**30),
    *("", "string", "array", "object", "uri", "(", "^a{2}$", "\0é", "#", "#/$defs/a", "#/items/0"),
    *({}, [], {"type": "string"}, {"$ref": "#"}),
]


@pytest.fixture(scope="module")
def team_server(tmp_path_factory):
    """Serves three tenants with different limits. It waits only two seconds for a client, and takes 16 MiB bodies."""
    config = tmp_path_factory.mktemp("team") / "preheat.toml"
    config.write_text(
        """
        tenants.free = { keys = "free" }
        tenants.limited = { keys = "limited", max_concurrent = 3 }
        tenants.single = { keys = "single", max_concurrent = 1 }
        """
    )
    program = [
        "-c",
        "import preheat.api.connection as c, preheat.cli; c.CLIENT_TIMEOUT_SECONDS = 2; preheat.cli.main()",
    ]
    with Server(tiny("qwen3"), "--device", "cpu", "--config", config, program=program) as server:
        server.http.headers["connection"] = "close"
        yield server


def connect(server):
    return socket.create_connection(("127.0.0.1", server.http.base_url.port), timeout=60)


def raw_endless_stream(key, **fields):
    """Returns the bytes of an HTTP request for an endless stream, for a client that never reads the answer."""
    content = json.dumps(body(stream=True, **fields, **ENDLESS))
    head = f"POST {CHAT} HTTP/1.1\r\nauthorization: Bearer {key}\r\ncontent-length: {len(content)}\r\n\r\n"
    return (head + content).encode()


def anchored_chain(length):
    """Returns a schema of nested arrays, in which each level refers to the next by its `$anchor`."""
    definitions = {
        f"d{level}": {"$anchor": f"a{level}", "items": {"$ref": f"#a{level + 1}"}} for level in range(length)
    }
    return {"$ref": "#a0", "$defs": definitions | {"last": {"$anchor": f"a{length}"}}}


def with_schema(schema):
    """Returns the fields of a chat body that hold its reply to this schema."""
    return {"response_format": json_schema_format(schema)}


@pytest.mark.parametrize(
    ("schema", "limit"),
    [
        (reference_chain(1000), "512 levels"),
        (reference_chain(1000, is_cycle=True), "512 levels"),
        (anchored_chain(3000), "512 levels"),
        ({"type": "string", "pattern": "[a-z]?" * 20_000}, "4,096 characters"),
    ],
    ids=["chain", "cycle", "anchors", "pattern"],
)
def test_a_schema_over_a_limit_is_refused_by_name(local_server, schema, limit):
    assert limit in refusal(post(local_server, **with_schema(schema)))["message"]
    explained = local_server.http.post("/cache/explain", json={"messages": user("Hello")} | with_schema(schema))
    assert limit in refusal(explained)["message"]
    assert local_server.http.get("/health").status_code == 200


def test_the_deepest_schema_that_is_allowed_compiles(tiny_server):
    length = MAX_DEPTH // 3 - 2
    assert exceeded_limit(reference_chain(length + 2))
    ask(tiny_server, **with_schema(reference_chain(length)))


def test_a_schema_may_be_wide_and_recursive():
    definitions = {f"d{number}": object_of_references(number, "shared") for number in range(2000)}
    definitions["dshared"] = object_of_references("shared")
    assert not exceeded_limit(object_of_references(*range(2000)) | {"$defs": definitions})


def test_a_failure_to_decode_one_reply_ends_only_that_reply(tmp_path):
    with Server(tiny("mistral"), "--device", "cpu", env={"FAULTS": str(tmp_path)}, program=[FAULTY]) as server:
        # A reply that is merely not UTF-8 is no failure.
        fields = {"prompt": [30, 40, 50], "max_tokens": 20, "temperature": 0}
        assert "\ufffd" in server.http.post("/v1/completions", json=fields).json()["choices"][0]["text"]
        (tmp_path / "garble").touch()
        assert "This reply" in refusal(post(server), 503)["message"]
        assert server.http.get("/health").status_code == 200
        ask(server)


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"messages": user(["a"] * 400_000)}, "300,000 strings"),
        ({"unknown": [[]] * 1_000_000}, "300,000 strings"),
        ({"unknown": [0] * 2_500_000}, "2,000,000 values"),
        ({"cache_salt": "a" * 8_000_000}, "4096 characters"),
        ({"user": "a" * 5000}, "4096 characters"),
        ({"tools": [{"type": "function", "function": {"name": f"f{index}"}} for index in range(3000)]}, "2048 items"),
        ({"n": 128, "top_logprobs": 20}, "limit of 512"),
        ({"messages": replayed_calls(40, arrays=10_000)}, "arguments together"),
    ],
    ids=["parts", "arrays", "numbers", "salt", "user", "tools", "logprobs", "arguments"],
)
def test_a_body_over_a_limit_is_refused_by_name(team_server, fields, limit):
    assert limit in refusal(post(team_server, "free", **fields))["message"]


def test_json_punctuation_inside_a_string_counts_towards_no_limit(team_server):
    ask(team_server, "free", unknown='[{"a", ' * 1_000_000)


def test_references_to_stored_items_are_limited_by_their_expanded_size(team_server):
    make_body = references_to_a_stored_item(team_server, "free")
    for count, reason in ((3000, "context length"), (9000, "limit of 16 MiB")):
        response = team_server.http.post("/v1/responses", json=make_body(count), headers=bearer("free"))
        assert reason in refusal(response)["message"]


def test_an_answer_with_many_choices_and_logprobs_arrives_complete(team_server):
    choices = ask(team_server, "free", n=25, top_logprobs=20, **ENDLESS | {"max_tokens": 20})["choices"]
    assert {len(entry["top_logprobs"]) for choice in choices for entry in choice["logprobs"]["content"]} == {20}
    assert len(choices) == 25


def test_choices_and_explaining_count_against_a_tenants_limit(team_server):
    with open_stream(team_server, "limited", n=3, **ENDLESS):
        explained = team_server.http.post("/cache/explain", json=body(), headers=bearer("limited"))
        assert [response.status_code for response in (explained, post(team_server, "limited"))] == [429, 429]
        ask(team_server, "free")
    wait_until(lambda: post(team_server, "limited", n=8).status_code == 200)


def test_a_dozen_explanations_at_once_are_held_to_the_tenants_limit(team_server):
    def explain_status(_):
        return team_server.http.post("/cache/explain", json=body(), headers=bearer("single")).status_code

    with open_stream(team_server, "single", **ENDLESS), ThreadPoolExecutor(12) as threads:
        assert list(threads.map(explain_status, range(12))) == [429] * 12


def test_a_flood_of_many_choices_fills_the_queue_and_leaves_room_for_another_tenant(team_server):
    request = raw_endless_stream("free", n=128, top_logprobs=4)
    earlier_refusals = team_server.log.count("status=429")
    with ExitStack() as connections:
        for _ in range(400):
            connections.enter_context(connect(team_server)).sendall(request)
        wait_until(lambda: team_server.log.count("status=429") - earlier_refusals >= 390)
        wait_until(lambda: post(team_server, "single").status_code == 200)
    wait_until(lambda: post(team_server, "free").status_code == 200)


def test_a_salt_is_not_kept_with_a_response_that_is_not_stored():
    """The store is smaller than these salts together, so it would have dropped the first response to keep them."""
    with Server(tiny("qwen3"), "--device", "cpu", "--response-store", "128KiB") as server:

        def respond(**fields):
            return server.http.post("/v1/responses", json={"input": "Hello", "max_output_tokens": 1} | fields)

        first_id = respond().json()["id"]
        assert "4096 characters" in refusal(respond(store=False, cache_salt="a" * 8_000_000))["message"]
        for number in range(60):
            respond(store=False, cache_salt=f"{number:4096}").raise_for_status()
        assert server.http.get(f"/v1/responses/{first_id}").status_code == 200


def test_a_router_refuses_too_many_parts_and_relays_as_many_as_are_allowed():
    with Upstream() as first, Upstream() as second, Server(first.url, second.url) as router:
        assert "300,000 strings" in refusal(post(router, messages=user(["a"] * 400_000)))["message"]
        assert first.received + second.received == []
        ask(router, messages=user(["a"] * 270_000))
        [relayed] = first.received + second.received
        assert relayed.body["messages"] == user(["a"] * 270_000)


def test_large_headers_get_431_and_ordinary_ones_pass(team_server):
    ordinary = team_server.http.get("/health", headers={"cookie": "a" * 60_000})
    too_large = team_server.http.get("/health", headers={"cookie": "a" * 2_000_000})
    assert ordinary.status_code == 200
    assert "64 KiB" in refusal(too_large, 431)["message"]


@pytest.mark.parametrize("sent", [b"", b"GET /health HTTP/1.1\r\nhost: a", b"GET /health HTTP/1.1\r\n\r\nGET /"])
def test_a_connection_that_brings_no_request_is_closed(team_server, sent):
    with connect(team_server) as connection:
        connection.sendall(sent)
        received = connection.makefile("rb").read()
    complete_requests = sent.count(b"\r\n\r\n")
    assert received.count(b"HTTP/1.1 ") == complete_requests


def test_a_stream_that_is_never_read_is_ended(team_server):
    earlier_hang_ups = team_server.log.count("status=499")
    with connect(team_server) as connection:
        connection.sendall(raw_endless_stream("limited", n=25, top_logprobs=20))
        wait_until(lambda: team_server.log.count("status=499") > earlier_hang_ups)
        wait_until(lambda: post(team_server, "limited").status_code == 200)


def random_schema(rng, depth=0):
    """Returns a schema, or something like one: any keyword may have any kind of value."""
    if depth > 3 or rng.random() < 0.25:
        return rng.choice(ODD_VALUES)
    if rng.random() < 0.2:
        return [random_schema(rng, depth + 1) for _ in range(rng.randrange(3))]
    return {key: random_schema(rng, depth + 1) for key in rng.sample(SCHEMA_KEYS, rng.randrange(4))}


@pytest.mark.slow
def test_any_schema_gets_an_answer_or_a_400(local_server):
    rng = random.Random(0)
    statuses = Counter()
    for _ in range(150):
        schema = {key: random_schema(rng, 1) for key in rng.sample(SCHEMA_KEYS, 2)}
        function = {"name": "f", "parameters": schema, "strict": rng.random() < 0.3}
        tools = {
            "tools": [{"type": "function", "function": function}],
            "tool_choice": rng.choice(["auto", "required"]),
        }
        response = post(local_server, max_tokens=20, **rng.choice([with_schema(schema), tools]))
        assert response.status_code in (200, 400), (schema, response.text)
        statuses[response.status_code] += 1
    assert min(statuses[200], statuses[400]) > 15
